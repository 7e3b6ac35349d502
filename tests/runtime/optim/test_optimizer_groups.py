"""Labels, added weights, loaded weights, and the norms for logging."""

import pytest
import torch
from torch import nn

from oracles import linear_norm, own_norm
from support import (
    MIXED,
    assert_identical,
    check,
    net,
    saved_and_loaded,
    set_gradients,
    snapshot,
    step_taken,
    train,
    with_spectrum,
)


def rates_taken(source, model, optimizer):
    """Step, and return each weight's move as a multiple of its planned scale."""
    set_gradients(model)
    taken = step_taken(model, optimizer)
    return {w.key: own_norm(w, taken[w.key]) / w.scale for w in check(source).weights if w.scale}


@pytest.mark.parametrize("rate", [float, torch.tensor])
def test_rates_by_label_follow_a_scheduler(rate, mixed):
    model = mixed.Net()
    by_label = {"blocks": {"lr": 0.2}, "blocks.*.up": {"lr": 0.1}, "head.bias": {"momentum": 0}}
    optimizer = mixed.NetOptimizer(model, rate(0.4), by_label=by_label)
    torch.optim.lr_scheduler.ConstantLR(optimizer, 0.5)
    expected = {"embed.weight": 0.2, "head.weight": 0.2, "head.bias": 0.2}
    for block in "01":
        expected |= {f"blocks.{block}.up.weight": 0.05, f"blocks.{block}.down.weight": 0.1}
    assert rates_taken(MIXED, model, optimizer) == pytest.approx(expected, rel=1e-3)


def test_decay_by_label(mixed):
    model = mixed.Net()
    optimizer = mixed.NetOptimizer(model, by_label={"down": {"weight_decay": 0.5}})
    set_gradients(model, factor=0)
    moved = {key for key, step in step_taken(model, optimizer).items() if step.any()}
    assert moved == {"blocks.0.down.weight", "blocks.1.down.weight"}


@pytest.mark.parametrize(
    ("by_label", "message"),
    [
        ({"hea": {"lr": 1}}, "`hea` picks no weight"),
        ({"frozen": {"lr": 1}}, "`frozen` picks no weight that learns"),
        ({"head": {"rate": 1}}, "`rate`, given for `head`, is not a setting"),
        ({"head": {"lr": -1}}, "lr must be at least 0"),
    ],
)
def test_wrong_labels_are_named(by_label, message, mixed):
    with pytest.raises(ValueError, match=message):
        mixed.NetOptimizer(mixed.Net(), by_label=by_label)


def with_a_head(package):
    extra = {"dense": nn.Linear(5, 9), "conv": nn.Conv1d(3, 4, 2), "table": nn.Embedding(6, 4)}
    model = nn.ModuleDict({"body": package.Net(), **extra})
    model.temperature = nn.Parameter(torch.tensor(1.0))
    optimizer = package.NetOptimizer(model, 0.5)
    others = [p for name, p in model.named_parameters() if not name.startswith("body")]
    optimizer.add_param_group({"params": others})
    return model, optimizer


@pytest.mark.filterwarnings("error")
def test_added_weights_step_in_norms_chosen_from_their_shapes(either_tuning):
    model, optimizer = with_a_head(either_tuning)
    set_gradients(model)
    taken = step_taken(model, optimizer)
    norms = [linear_norm(taken[key].flatten(1)) for key in ("dense.weight", "conv.weight")]
    norms += taken["table.weight"].square().mean(1).sqrt().tolist()
    norms += [taken[key].square().mean().sqrt().item() for key in ("dense.bias", "temperature")]
    assert norms == pytest.approx([0.05] * 10, rel=1e-3)


def test_added_weights_resume_exactly(mixed):
    model, optimizer = with_a_head(mixed)
    train(model, optimizer, range(3))
    weights, state = saved_and_loaded((model.state_dict(), optimizer.state_dict()))
    train(model, optimizer, range(3, 6))
    resumed, resumed_optimizer = with_a_head(mixed)
    resumed.load_state_dict(weights)
    resumed_optimizer.load_state_dict(state)
    train(resumed, resumed_optimizer, range(3, 6))
    assert_identical(snapshot(resumed), snapshot(model))
    with pytest.raises(ValueError, match="2 parameter groups, and the optimizer 1"):
        mixed.NetOptimizer(model).load_state_dict(state)


def test_a_refused_group_leaves_the_optimizer_as_it_was(mixed):
    model = mixed.Net()
    optimizer = mixed.NetOptimizer(model)
    for group, message in [
        ({"params": model.head.weight}, "more than one parameter group"),
        ({"params": torch.ones(3, dtype=torch.complex64)}, "real floating-point"),
        ({"params": torch.ones(3), "scale": 0}, "scale must be above 0"),
    ]:
        with pytest.raises(ValueError, match=message):
            optimizer.add_param_group(group)
    assert rates_taken(MIXED, model, optimizer)["head.bias"] == pytest.approx(0.3)


def test_an_unfrozen_weight_of_mass_0_is_refused_until_it_is_added(mixed):
    model = mixed.Net()
    optimizer = mixed.NetOptimizer(model)
    train(model, optimizer, range(1))
    model.frozen.requires_grad_(True)
    with pytest.raises(RuntimeError, match=r"`frozen.weight` has been unfrozen, but its mass is 0"):
        train(model, optimizer, range(1))
    optimizer.add_param_group({"params": model.frozen.parameters(), "scale": 0.5})
    assert linear_norm(step_taken(model, optimizer)["frozen.weight"]) == pytest.approx(0.15, 1e-3)


def test_the_logged_norms_are_the_weights_and_the_updates(mixed):
    model = mixed.Net()
    optimizer = mixed.NetOptimizer(model)
    train(model, optimizer, range(30))
    model.head.weight.grad.zero_()
    for _ in range(10):
        taken = step_taken(model, optimizer)
    random_state, logged = torch.get_rng_state(), optimizer.norms()
    assert_identical(torch.get_rng_state(), random_state)
    for weight in (each for each in check(MIXED).weights if each.scale):
        exact = own_norm(weight, model.get_parameter(weight.key))
        assert 0.95 * exact <= logged[weight.key].weight <= 1.0001 * exact
        assert logged[weight.key].update == pytest.approx(own_norm(weight, taken[weight.key]), 0.05)
    assert logged["head.weight"].update < logged["head.bias"].update / 4


PRETRAINED = net(
    "table: Embed(40, 40) >> (base: Linear(40)) + (new: Linear(40, init = 0)) >> gain: Gain"
    " >> head: Linear(40, bias = true)",
    "index[?time]",
)


@torch.no_grad()
def pretrained(model):
    """Trained matrices have a few large singular values. These have RMS 32 and 4."""
    values = 1 / torch.arange(1.0, 41)
    for matrix, size in ((model.base.weight, 32), (model.head.weight, 4)):
        matrix.copy_(with_spectrum(40, 40, size * values / values.square().mean().sqrt()))
    model.table.weight /= 8
    model.gain.weight /= 2
    return model


def test_pretrained_weights_step_in_proportion_to_their_norms(load):
    package = load(PRETRAINED)
    model = package.Net()
    optimizer = package.NetOptimizer(model, 1)
    pretrained(model)  # Loading may come after the optimizer is built.
    planned = {weight.key: weight.norm for weight in check(PRETRAINED).weights}
    head = 4 / planned["head.weight"]
    expected = {
        "table.weight": 1 / 8 / 16 / 16,
        "base.weight": 1,
        "new.weight": (1 / 2 / planned["gain.weight"] + head) / 2 / 3 / 16,
        "gain.weight": 1 / 2 / planned["gain.weight"] / 16,
        "head.weight": head / 16,
        "head.bias": 1 / 8 / 16,
    }
    assert rates_taken(PRETRAINED, model, optimizer) == pytest.approx(expected, rel=0.02)


def test_fine_tuning_resumes_exactly(load):
    package = load(PRETRAINED)
    model = pretrained(package.Net())
    optimizer = package.NetOptimizer(model)
    train(model, optimizer, range(3))
    weights, state = saved_and_loaded((model.state_dict(), optimizer.state_dict()))
    train(model, optimizer, range(3, 6))
    resumed = package.Net()
    resumed_optimizer = package.NetOptimizer(resumed)
    resumed_optimizer.load_state_dict(state)
    resumed.load_state_dict(weights)
    train(resumed, resumed_optimizer, range(3, 6))
    assert_identical(snapshot(resumed), snapshot(model))


@pytest.mark.parametrize("deviation", [0.002, 0.02, 1])
def test_weights_started_at_random_in_another_way_keep_the_planned_steps(deviation, load):
    package = load(PRETRAINED)
    model = package.Net()
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=deviation)
    rates = rates_taken(PRETRAINED, model, package.NetOptimizer(model, 1))
    assert rates == pytest.approx(dict.fromkeys(rates, 1), rel=0.02)
