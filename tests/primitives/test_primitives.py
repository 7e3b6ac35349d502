"""Each primitive's code against a hand-written version, and its constants against autograd."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd.functional import jacobian, jvp

from modspec import ir
from modspec.primitives import PRIMITIVES
from modspec.primitives.base import Atom, Operand
from oracles import example_input, example_inputs, interpret_model, own_norm, primitive
from support import check, net

SEQUENCE, IMAGE = "float[3, 8]", "image[4, 4, 6]"
QKV = "(Identity, Linear(8), Linear(8))"
ELEMENTWISE = [
    "ReLU",
    "Abs",
    "SiLU",
    "Tanh",
    "Sigmoid",
    "GELU",
    "GELU(tanh = true)",
    "Softcap(2)",
    "Sin",
    "LeakyReLU(0.2)",
    "ELU",
    "Mish",
]
# The stages before the primitive, the call under test, and the model's input.
BONDS = [
    *(("Identity", call, SEQUENCE) for call in ELEMENTWISE),
    *(("Identity", call, SEQUENCE) for call in ("SquaredReLU", "Softmax", "Flatten", "Mean")),
    *(("Identity", call, SEQUENCE) for call in ("Heads(4)", "Rope", "Rope(base = 3)")),
    *(("Identity", call, SEQUENCE) for call in ("RMSNorm(eps = 0.01)", "LayerNorm(eps = 1)")),
    ("Identity", "Dropout(0.1)", SEQUENCE),
    ("Identity", 'Custom("torch.sin", lipschitz = 1, curvature = 3)', SEQUENCE),
    *(("Identity", call, IMAGE) for call in ("RMSNorm(eps = 0.5)", "Softmax", "Flatten", "Mean")),
    *(("Identity", call, IMAGE) for call in ("AvgPool(2)", "MaxPool(2, 1)", "Patches((2, 3))")),
    *(
        ("Identity", f"Upsample({given})", IMAGE)
        for given in ("(2, 3)", "2, true", "2, true, true")
    ),
    *(("Identity", f"{kind}Pool(3, 2, padding = 1)", IMAGE) for kind in ("Avg", "Max")),
    ("Identity", "Rope(3, interleaved = true, clockwise = true)", SEQUENCE),
    ("Identity", "AvgPool(3, stride = 2)", "image[2, 7]"),
    ("Identity", "Transpose", SEQUENCE),
    ("Identity", "Unflatten(2, 3)", "float[12]"),
    ("Heads(4)", "MergeHeads", SEQUENCE),
    ("(Identity, Linear(8))", "Multiply", "float[8]"),
    ("(Identity, Linear(2), Linear(5))", "Concat", SEQUENCE),
    ("(Identity, Conv2d(2, 1))", "Concat", IMAGE),
    *((QKV, f"Attend({given})", SEQUENCE) for given in ("", "true", "scale = 2", "window = 2")),
    ("(Heads(4), Linear(4) >> Heads(2), Linear(6) >> Heads(2))", "Attend(true, 1, 2)", SEQUENCE),
    ("(Heads(2), Heads(2), Heads(2), (Identity, Tanh) >> Dot >> Linear(2))", "Attend", SEQUENCE),
    *(("Identity", call, SEQUENCE) for call in ("Select(-2)", "Slice(1, 4)", "Chunk(1, 2)")),
    ("Identity", "Chunk(0, 4)", IMAGE),
    ("Identity", "Exp", "float[1]"),
    ("Identity", "Unpatches((1, 2), rows = 3)", SEQUENCE),
    ("(Mean, Identity)", "Append", SEQUENCE),
    ("(Mean, Identity)", "Expand", SEQUENCE),
    ("(Linear(1), Heads(2))", "Expand", SEQUENCE),
    *(("(Identity, Linear(8))", "Dot", input) for input in (SEQUENCE, "float[8]")),
    ("(Identity, Linear(8))", 'Custom("torch.sub", (1, 1))', SEQUENCE),
]
# Their worst cases need long sequences, or many positions and channels at once.
LOOSE = [
    ("Identity", "LogSoftmax", SEQUENCE),
    (QKV, "Attend(dropout = 0.5)", SEQUENCE),
    ("Identity", "Exp", SEQUENCE),
    ("Identity", "GroupNorm(2, eps = 0.5)", IMAGE),
    ("Identity", "BatchNorm(eps = 0.5)", IMAGE),
    ("(Identity, Linear(8))", "Scan", SEQUENCE),
    (
        "(Identity, Mean >> Linear(1) >> Broadcast(Identity, to = x) >> (Identity, Tanh) >> Dot)",
        "Mix",
        "float[1, 8]",
    ),
]
WITH_OWN_TESTS = [
    ("Identity", "GRU(5)", SEQUENCE),
    ("Identity", "GRU(8, bias = false)", SEQUENCE),
    ("Identity", "BatchNorm", SEQUENCE),
    ("(Identity, Linear(8))", "Dot(across_batch = true)", "float[8]"),
]
ATOMS = [
    ("Identity", "Linear(5)", SEQUENCE),
    ("Identity", "Linear(12, bias = true)", "float[8]"),
    ("Identity", "Linear(6, heads = 2, init = 0.5)", "float[8]"),
    ("Identity", "Embed(7, 4)", "index[3]"),
    ("Identity", "Embed(7, 4, bias = true, init = 0)", "index[]"),
    ("Identity", "Parameter(4)", "index[3]"),
    ("Identity", "Parameter(4, count = 2, init = 0.5)", SEQUENCE),
    ("Identity", "Gain(init = 3)", SEQUENCE),
    ("Identity", "Positions(5, 4)", "index[3]"),
    ("Identity", "Positions(5, 4, init = 0.5)", SEQUENCE),
    *(("Identity", call, input) for call in ("Bias", "Gain(0.5)") for input in (SEQUENCE, IMAGE)),
    ("Identity", "Conv1d(4, 2, padding = 1)", SEQUENCE),
    ("Identity", "Conv1d(4, 2, causal = true)", SEQUENCE),
    ("Identity", "Conv1d(4, 3, stride = 2, per_tap = true)", "image[2, 7]"),
    ("Identity", "Conv2d(6, (3, 5), padding = (1, 2), bias = true)", IMAGE),
    ("Identity", "Conv2d(6, 2, stride = (1, 2), groups = 2, dilation = 2)", IMAGE),
    ("Identity", "ConvTranspose2d(6, 2, stride = 2, bias = true)", IMAGE),
    ("Identity", "ConvTranspose2d(3, 3, stride = 2, padding = 1, extra = 1)", IMAGE),
    ("Identity", "Conv2d(6, (1, 2), groups = 2, per_tap = true)", IMAGE),
]


def for_each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: f"{case[1]}-{case[2]}")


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
    cases = BONDS + LOOSE + ATOMS + WITH_OWN_TESTS
    assert {node_of(case).primitive.name for case in cases} == PRIMITIVES.keys() - {"Step"}


@for_each(
    [
        *BONDS,
        *LOOSE,
        *ATOMS,
        *WITH_OWN_TESTS,
        ("Identity", "RMSNorm", SEQUENCE),
        ("Identity", "LayerNorm", IMAGE),
    ]
)
def test_generated_code_computes_the_definition(case, load):
    report, model = check(source_of(case)), load(source_of(case)).Net().double().eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter)
    inputs = example_inputs(report.model)
    (expected,) = interpret_model(report.model, inputs, model.state_dict())
    torch.testing.assert_close(model(*inputs), expected)
    axes = report.model.body.output[0].axes
    assert expected.shape[1:] == tuple(len(expected) if a == "examples" else a for a in axes)


def definition(node):
    return lambda *inputs: primitive(node.primitive, node.input[0], *inputs)


def worst_derivative(node, sizes, *which):
    """The largest derivative in the inputs `which` that gradient ascent finds, and output size."""

    def spiky(tensor):
        return torch.randn(16, *tensor.axes, dtype=torch.float64).pow(3).requires_grad_()

    def derivative(function, index, direction):
        def along(*inputs):
            tangents = [torch.zeros_like(x) for x in inputs]
            tangents[index] = resized(direction, node.input[index], 1)
            return jvp(function, inputs, tuple(tangents), create_graph=True)[1]

        return along

    points, directions = list(map(spiky, node.input)), [spiky(node.input[i]) for i in which]
    function = definition(node)
    for index, direction in zip(which, directions, strict=True):
        function = derivative(function, index, direction)
    optimizer = torch.optim.Adam([*points, *directions], lr=0.4, maximize=True)
    worst = largest = 0
    for _ in range(25 if len(which) == 1 else 12):
        inputs = [resized(*each) for each in zip(points, node.input, sizes, strict=True)]
        found = size(function(*inputs), node.output[0])
        worst = max(worst, found.max().item())
        largest = max(largest, size(definition(node)(*inputs), node.output[0]).max().item())
        if not found.requires_grad:  # A linear bond's second derivative.
            break
        optimizer.zero_grad()
        found.sum().backward()
        optimizer.step()
    return worst, largest


@for_each(BONDS + LOOSE)
def test_no_search_beats_the_true_constants(case):
    node = node_of(case)
    count = node.primitive.operand_count(node.input)
    closest = [0] * count
    for scale in (1e-3, 0.5, 1.5):
        sizes = [scale * (1 + i / 4) for i in range(len(node.input))]
        true = node.primitive.certified(list(map(Operand, node.input, sizes)))
        for i, claimed in enumerate(true.sensitivities):
            slope, largest = worst_derivative(node, sizes, i)
            assert slope <= claimed * (1 + 1e-9)
            assert largest <= true.size * (1 + 1e-9)
            closest[i] = max(closest[i], slope / claimed)
            for j in range(i, count) if true.curvature is not None and scale == 0.5 else ():
                bend, _ = worst_derivative(node, sizes, i, j)
                assert bend <= (true.curvature[i][j] if true.curvature else 0) + 1e-9
    assert case in LOOSE or min(closest) > 0.6, "a constant is far from tight"


@for_each(BONDS[: len(ELEMENTWISE)])
def test_elementwise_constants_are_the_largest_derivatives_rounded_up(case):
    node = node_of(case)
    x = torch.linspace(-6, 6, 120_001, dtype=torch.float64, requires_grad=True)
    (slopes,) = torch.autograd.grad(definition(node)(x).sum(), x, create_graph=True)
    assert -1e-12 < node.primitive.slope - slopes.abs().max().item() < 1e-5
    if node.primitive.curvature is not None:
        (bends,) = torch.autograd.grad(slopes.sum(), x)
        assert -1e-12 < node.primitive.curvature - bends.abs().max().item() < 1e-5


def test_rms_norm_constants_in_float32():
    node = node_of(("Identity", "RMSNorm", "float[8]"))

    def stretch(x):
        return torch.linalg.matrix_norm(jacobian(lambda x: F.rms_norm(x, (8,)), x), 2).item()

    inputs = [Operand(node.input[0], 1.0)]
    assert node.primitive.certified(inputs).sensitivities == pytest.approx(
        [stretch(torch.zeros(8))]
    )
    assert node.primitive.nominal(inputs).sensitivities == pytest.approx([stretch(torch.ones(8))])


def test_dropout_in_training_reaches_its_true_constant(load):
    case = ("Identity", "Dropout(0.2)", "float[1000]")
    node, outputs = node_of(case), load(source_of(case)).Net()(torch.ones(1, 1000))
    assert outputs.unique().tolist() == [
        0,
        node.primitive.certified([Operand(node.input[0], 1)]).size,
    ]
    assert (outputs == 0).float().mean().item() == pytest.approx(0.2, abs=0.05)


@for_each(ATOMS)
def test_atoms_start_at_their_norm_and_are_1_lipschitz_in_each_weight(case, load):
    node, model = node_of(case), load(source_of(case)).Net().double()
    assert isinstance(node.primitive, Atom)
    weights = dict(model.it.state_dict())
    for report_weight in check(source_of(case)).weights[:-1]:
        name, role = report_weight.weight.name, report_weight.weight.role
        given = 0 if role == "adds" else node.primitive.init
        start = 1 if given is None else given
        assert own_norm(report_weight, weights[name]) == pytest.approx(start, abs=1e-5)

        def effect(weight, x, name=name):
            only = {key: weight if key == name else 0 * value for key, value in weights.items()}
            output = primitive(node.primitive, node.input[0], x, **only)
            return size(output - x if node.primitive.name == "Bias" else output, node.output[0])

        # Alternate between the worst weight of norm 1 and the worst input of size 1.
        x, weight = example_input(node.input[0], batch=1), torch.randn_like(weights[name])
        planned = next(w for w in model.weight_plan if w.key == report_weight.key)
        for _ in range(8):
            weight = planned.norm.dualize(jacobian(lambda w, x=x: effect(w, x).sum(), weight))
            weight = weight * planned.radius
            if x.is_floating_point():
                x = jacobian(lambda x, weight=weight: effect(weight, x).sum(), x) + 1e-9 * x
                x = x / x.square().mean(node.input[0].channel_axis, keepdim=True).sqrt()
        assert own_norm(report_weight, weight) == pytest.approx(1)
        assert 0.7 < effect(weight, x).item() <= 1 + 1e-9
