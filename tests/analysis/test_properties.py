"""What must hold of every accepted spec, tried on random ones."""

import pytest
import torch

import modspec
from oracles import example_inputs, modular_norm
from random_specs import Writer, accepted, random_spec
from reading import Reading
from support import EXAMPLES, set_gradients, step_taken

SEEDS = range(40)


def bracketed(stages, random):
    if len(stages) == 1:
        return stages[0]
    cut = random.randrange(1, len(stages))
    return f"({bracketed(stages[:cut], random)} >> {bracketed(stages[cut:], random)})"


@pytest.mark.parametrize("seed", SEEDS)
def test_regrouping_a_series_changes_nothing(seed, load):
    writer, flat = Writer(seed), None
    while not flat:
        writer.declarations = []
        stages = writer.stages(5, 1)
        flat = accepted(source := writer.source("float[?time, 6]", "", " >> ".join(stages)))
    other_source = writer.source("float[?time, 6]", "", bracketed(stages, writer.random))
    other = accepted(other_source)

    assert other.model.body.mass == pytest.approx(flat.model.body.mass)
    assert other.sensitivity == pytest.approx(flat.sensitivity)
    assert list(map(str, other.assumptions)) == list(map(str, flat.assumptions))
    assert {w.key: w.scale for w in other.weights} == pytest.approx(
        {w.key: w.scale for w in flat.weights}
    )
    if seed < 10:
        model, other_model = load(source).Net().double(), load(other_source).Net().double()
        other_model.load_state_dict(model.state_dict())
        inputs = example_inputs(flat.model)
        torch.testing.assert_close(other_model.eval()(*inputs), model.eval()(*inputs))


@pytest.mark.parametrize("seed", SEEDS)
def test_forward_pass_is_what_the_text_says(seed, load):
    source, report = random_spec(seed)
    model = load(source).Net().double()
    weights = model.state_dict() | {
        key: p.detach() + 0.1 * torch.randn_like(p) for key, p in model.named_parameters()
    }
    model.load_state_dict(weights)
    assert {key: tuple(value.shape) for key, value in weights.items()} == {
        w.key: w.weight.shape for w in report.weights
    } | report.buffers()
    assert {key for key, p in model.named_parameters() if p.requires_grad} == {
        w.key for w in report.weights if w.scale
    }
    inputs = example_inputs(report.model)
    spans = (slice(0, 3), slice(1, 5)) if inputs[1:] else (slice(None),) * 2
    for mask, span in zip(inputs[1].fill_(False) if inputs[1:] else (), spans, strict=False):
        mask[span] = True
    # Padding must change nothing, so the oracle is given each example without it.
    for example, output, span in zip(inputs[0], model.eval()(*inputs), spans, strict=True):
        (expected,) = Reading(source, weights)(example[None, span])
        real = output[span] if output.dim() > 1 else output
        torch.testing.assert_close(real, expected[0], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", ["gpt", "moe", "vit", "resnet", "unet", "recurrent"])
def test_an_example_is_what_its_text_says(name):
    source = (path := EXAMPLES / f"{name}.mod").read_text("utf-8")
    package = modspec.load(path)
    model = getattr(package, package.__all__[0])().double().eval()
    inputs = example_inputs(accepted(source).model, time=8)
    (expected,) = Reading(source, model.state_dict())(*inputs)
    torch.testing.assert_close(model(*inputs), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_step_has_modular_norm_lr_and_never_more(seed, load):
    source, report = random_spec(seed)
    package = load(source)
    model = package.Net()
    options = {
        "base": ["momentum", "adam"][seed % 2],
        "update": ["dualize", "normalize"][seed // 2 % 2],
        "nesterov": seed % 3 > 0,
    }
    optimizer = package.NetOptimizer(model, lr=0.5, weight_decay=0, **options)
    for step in range(3):
        set_gradients(model, seed=step, factor=100.0**step)
        taken = step_taken(model, optimizer)
        assert 0.495 <= modular_norm(report, taken) <= 0.5001
        assert model.modular_norm(taken).item() == pytest.approx(modular_norm(report, taken))


@pytest.mark.parametrize("seed", SEEDS)
def test_scales_times_sensitivities_are_the_mass_shares(seed, load):
    """In a linear model of width 1, autograd gives the sum over paths exactly."""
    random = Writer(seed).random

    def part(depth):
        if not depth:
            return f"Linear(1, mass = {random.choice([1, 2, 0.5])})"
        a, b = part(depth - 1), part(depth - 1)
        return random.choice([f"({a} >> {b})", f"({a} / 3 + {b} / 2)", f"Residual(0.3, {a})"])

    source = f"input x: float[1]\nmodel Net = 3 * {part(4)}"
    report, model = accepted(source), load(source).Net().double()
    for parameter in model.parameters():
        torch.nn.init.ones_(parameter)
    # A zero at each weight's output, whose gradient is that weight's reach.
    taps = {}
    for key, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear):
            taps[f"{key}.weight"] = tap = torch.zeros((), dtype=torch.float64, requires_grad=True)
            layer.register_forward_hook(lambda _, __, output, tap=tap: output + tap)
    x = torch.ones(1, 1, dtype=torch.float64, requires_grad=True)
    model(x).sum().backward()

    assert report.sensitivity == pytest.approx(x.grad.item())
    assert sum(w.share for w in report.weights) == pytest.approx(1)
    for w in report.weights:
        assert w.scale * taps[w.key].grad.item() == pytest.approx(w.share)
