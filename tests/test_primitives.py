"""Each primitive's code against a hand-written version, and its constants against autograd."""

import pytest
import torch
import torch.nn.functional as F

from modspec import ir
from modspec.primitives import PRIMITIVES
from modspec.primitives.base import Bond
from modspec.runtime import functional
from oracles import example_input, interpret
from support import check, net

QKV = "(Identity, Linear(8), Linear(8))"
# The stages before the primitive, the call under test, and the model's input.
CASES = [
    *(("Identity", name, "float[3, 8]") for name in ("ReLU", "Abs", "SiLU", "Tanh", "Sigmoid")),
    ("Identity", "GELU", "float[8]"),
    ("Identity", "GELU(tanh = true)", "float[8]"),
    ("Identity", "RMSNorm", "float[3, 8]"),
    ("Identity", "RMSNorm(eps = 0.5)", "image[3, 2, 2]"),
    ("Identity", "Flatten", "image[3, 2, 2]"),
    ("Identity", "Flatten", "float[3, 4]"),
    ("Identity", "Heads(4)", "float[3, 8]"),
    ("Heads(4)", "MergeHeads", "float[3, 8]"),
    ("Identity", "Rope", "float[3, 8]"),
    ("Identity", "Rope(base = 3)", "float[3, 8]"),
    (QKV, "Attend", "float[3, 8]"),
    (QKV, "Attend(causal = true)", "float[3, 8]"),
    (QKV, "Attend(scale = 4)", "float[3, 8]"),
    ("Identity", "Linear(5)", "float[3, 8]"),
    ("Identity", "Linear(12, bias = true)", "float[8]"),
    ("Identity", "Embed(7, 4)", "index[3]"),
    ("Identity", "Embed(7, 4, bias = true)", "index[]"),
    ("Identity", "Bias", "float[3, 8]"),
    ("Identity", "Bias", "image[3, 2, 2]"),
]
every_case = pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case[1]}-{case[2]}")


def source_of(case):
    before, call, input = case
    return net(f"{before} >> it: {call} >> Bias", input)


def node_of(case):
    node = check(source_of(case)).model.body.parts[-2].body
    assert isinstance(node, ir.Apply)
    return node


def size(x, tensor_type):
    """Each example's largest RMS over channels."""
    rms = (x.square().mean(1 if tensor_type.kind == "image" else -1) + 1e-300).sqrt()
    return rms.reshape(len(x), -1).amax(1)


def resized(x, tensor_type, target):
    return x * (target / size(x, tensor_type)).view(-1, *[1] * (x.dim() - 1))


def test_every_primitive_has_a_case():
    assert {node_of(case).primitive.name for case in CASES} == PRIMITIVES.keys()


@every_case
def test_generated_code_computes_the_definition(case, load):
    report, model = check(source_of(case)), load(source_of(case)).Net().double()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter)
    x = example_input(report.model.input)
    (expected,) = interpret(report.model.body, (x,), model.state_dict())
    torch.testing.assert_close(model(x), expected)
    assert expected.shape[1:] == report.model.body.output[0].axes


def function_of(node, load, case):
    if not isinstance(node.primitive, Bond):
        return load(source_of(case)).Net().double().it
    names = [f"x{i}" for i in range(len(node.input))]
    code = f"lambda {', '.join(names)}: {node.primitive.emit(node.input, names)}"
    return eval(code, {"F": F, "torch": torch, **vars(functional)})


def worst_gain(function, node, which, sizes):
    """The largest stretch of input `which` that gradient ascent finds, and the largest size."""
    shapes = [(24, *tensor.axes) for tensor in node.input]
    points = [torch.randn(shape, dtype=torch.float64).pow(3).requires_grad_() for shape in shapes]
    direction = torch.randn(shapes[which], dtype=torch.float64).pow(3).requires_grad_()
    optimizer = torch.optim.Adam([*points, direction], lr=0.3, maximize=True)
    gain = largest = 0
    for _ in range(40):
        inputs = [resized(*each) for each in zip(points, node.input, sizes, strict=True)]
        tangents = [torch.zeros_like(x) for x in inputs]
        tangents[which] = resized(direction, node.input[which], 1)
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            output, change = torch.autograd.functional.jvp(
                function, tuple(inputs), tuple(tangents), create_graph=True
            )
        gains = size(change, node.output[0])
        gain = max(gain, gains.max().item())
        largest = max(largest, size(output, node.output[0]).max().item())
        optimizer.zero_grad()
        gains.sum().backward()
        optimizer.step()
    return gain, largest


@pytest.mark.parametrize("case", [c for c in CASES if "index" not in c[2]], ids=lambda c: c[1])
def test_no_search_beats_the_true_constants(case, load):
    node = node_of(case)
    function = function_of(node, load, case)
    best = dict.fromkeys(range(len(node.input)), 0)
    for scale in (1e-6, 1, 2):
        sizes = [scale * (1 + i / 4) for i in range(len(node.input))]
        true = node.primitive.true(node.input, sizes)
        for which, claimed in enumerate(true.sensitivities):
            gain, largest = worst_gain(function, node, which, sizes)
            if case[1] != "RMSNorm":  # Its constant is for float32's eps, and this is float64.
                assert gain <= claimed * (1 + 1e-6)
                assert largest <= true.size * (1 + 1e-6)
            best[which] = max(best[which], gain / claimed)
    assert min(best.values()) > 0.7, "a constant is far from tight"


@pytest.mark.parametrize("case", CASES[:7], ids=lambda case: case[1])
def test_elementwise_slopes_are_the_steepest_rounded_up(case, load):
    node = node_of(case)
    x = torch.linspace(-6, 6, 120_001, dtype=torch.float64, requires_grad=True)
    (slopes,) = torch.autograd.grad(function_of(node, load, case)(x).sum(), x)
    assert 0 <= node.primitive.slope - slopes.abs().max().item() < 1e-5


def test_rms_norm_constants_in_float32():
    node = node_of(("Identity", "RMSNorm", "float[8]"))

    def stretch(x):
        jacobian = torch.autograd.functional.jacobian(lambda x: F.rms_norm(x, (8,)), x)
        return torch.linalg.matrix_norm(jacobian, 2).item()

    (true,) = node.primitive.true(node.input, [1.0]).sensitivities
    (nominal,) = node.primitive.nominal(node.input, [1.0]).sensitivities
    assert stretch(torch.zeros(8)) == pytest.approx(true, rel=1e-4)
    assert stretch(torch.ones(8)) == pytest.approx(nominal, rel=1e-4)


@pytest.mark.parametrize("case", CASES[-6:], ids=lambda case: case[1])
def test_atoms_start_at_norm_1_and_are_1_lipschitz_in_each_weight(case, load):
    node, model = node_of(case), load(source_of(case)).Net().double()
    x = example_input(node.input[0], batch=500)
    x = resized(x, node.input[0], 1) if x.is_floating_point() else x
    for weight in node.weights:
        planned = next(w for w in model.weight_plan if w.key == f"it.{weight.name}")
        value = getattr(model.it, weight.name).detach()
        start = planned.norm.measure(value).item() / planned.radius
        assert start == pytest.approx(1 if weight.bilinear else 0, abs=1e-5)

        direction = planned.norm.dualize(torch.randn_like(value)) * planned.radius
        _, change = torch.autograd.functional.jvp(
            lambda w, name=weight.name: torch.func.functional_call(model.it, {name: w}, x),
            value,
            direction,
        )
        assert 0.95 < size(change, node.output[0]).max() <= 1 + 1e-9
