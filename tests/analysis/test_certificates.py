"""The certified numbers, against hand calculations and against a search."""

import json
import os

import pytest
import torch

import modspec
from modspec import ir
from modspec.analysis.bounds.certificate import certify
from modspec.analysis.bounds.sharpness import loss_smoothness
from modspec.commands.cli import main
from modspec.loading import import_package
from modspec.primitives import PRIMITIVES
from modspec.primitives.elementwise import GELU
from modspec.verification.audit import audit
from modspec.verification.execution import Executor, new_model, random_inputs
from random_specs import random_spec
from support import EXAMPLES, check, net

RANDOM_SPECS = int(os.environ.get("MODSPEC_RANDOM_SPECS", "60"))
BOUNDS = ["", "", ", mass = 2", ", mass = 0", ", bound = 0.5", ", bound = 2", ", sensitivity = 1.5"]


@pytest.fixture
def explained(spec_file, capsys):
    def explain(source, *options):
        assert main(["explain", str(spec_file(source)), "--json", *options]) == 0
        return json.loads(capsys.readouterr().out)

    return explain


def searched(source, **effort):
    report = check(source) if isinstance(source, str) else source
    findings = audit(report, import_package(report), **{"iterations": 15, "restarts": 1} | effort)
    return [finding for finding in findings if finding.claim.kind == "certified"]


def random_report(seed):
    return random_spec(
        seed, routed=False, depth=seed % 4 > 0, smooth=seed % 3 > 0, modifiers=BOUNDS
    )[1]


@pytest.mark.parametrize("seed", range(RANDOM_SPECS))
def test_no_search_beats_a_certified_bound(seed):
    findings = searched(random_report(seed), iterations=5, length=3)
    assert len(findings) >= 2
    assert not [(f.claim.quantity, f.worst, f.claim.value) for f in findings if f.breaks_claim]


def test_the_random_specs_cover_every_primitive():
    nodes = (node for seed in range(60) for node in random_report(seed).model.body.walk())
    used = {node.primitive.name for node in nodes if isinstance(node, ir.Apply)}
    assert used == PRIMITIVES.keys() - {"Step", "Mix"} | {"Unembed", "Offset"}


@pytest.mark.parametrize(
    "body",
    [
        "Linear(5) >> Linear(12) >> Linear(3)",
        "Linear(4, bound = 2) >> Linear(9, bound = 0.5, mass = 3) >> -2 * Linear(2)",
        "Repeat(3, Residual(1/3, Linear(8)))",
    ],
)
def test_on_linear_chains_the_search_comes_within_5_percent(body):
    for claim, worst in searched(net(body), iterations=25, restarts=2):
        assert 0.95 * claim.value <= worst <= claim.value + 1e-6, claim.quantity


@pytest.mark.parametrize(("constant", "quantity"), [("slope", "input"), ("curvature", "gamma")])
def test_a_planted_wrong_constant_is_caught(constant, quantity, monkeypatch):
    monkeypatch.setattr(GELU, constant, {"slope": 1.0, "curvature": 0.4}[constant])
    broken = [
        f.claim.quantity for f in searched(net("Linear(2) >> GELU"), restarts=3) if f.breaks_claim
    ]
    assert quantity in broken


def test_bounds_by_hand(explained):
    found = explained(net("Linear(8, bound = 2, bias = true) >> GELU >> Linear(2, bound = 3)"))
    g, first, last = 1.128905, 1 / 3 / 1.128905, 1 / 3
    expected = {"size": 12, "input": 6 * g, "weights": 3 * g * 2 * first + last * 4}
    assert found["bounds"] == pytest.approx(expected)


def test_sharpness_follows_the_rules_for_series_and_parallel(explained):
    def series(first, second):
        (m1, u1, a1, b1, c1), (m2, u2, a2, b2, c2) = first, second
        p1, p2 = m1 / (m1 + m2), m2 / (m1 + m2)
        alpha = p1**2 * a1 / u2 + p2**2 * a2 + 2 * p1 * p2 * b2 / u2 + p1**2 * c2 / u2**2
        beta = p1 * b1 + u1 * p2 * b2 + u1 * p1 * c2 / u2
        return m1 + m2, u1 * u2, alpha, beta, u2 * c1 + u1**2 * c2

    gelu = series((1, 1, 0, 1, 0), (0, 1.128905, 0, 0, 0.797885))
    left = series(gelu, (3, 1, 0, 1, 0))
    both = (left[2] * 0.8**2, left[3] * 0.8 + 0.2, left[4])
    found = explained(net("a: (b: (Linear(8) >> GELU >> Linear(8, mass = 3)), Linear(2))"))
    assert tuple(found["parts"]["a.b"]["sharpness"].values()) == pytest.approx(left[2:])
    assert tuple(found["parts"]["a"]["sharpness"].values()) == pytest.approx(both)


def test_a_kink_is_named(explained):
    sharpness = explained(net("Linear(8)\n>> Tanh\n>> Abs"))["sharpness"]
    assert sharpness["certified"] is None
    assert [(each["primitive"], each["line"]) for each in sharpness["not_smooth"]] == [("Abs", 5)]


@pytest.mark.parametrize("loss", ["squared_error", "cross_entropy"])
def test_steepest_descent_gains_what_the_smoothness_promises(loss, load):
    source = net("Repeat(2, Linear(4) >> Tanh, bound = 1)")
    report, model = check(source), load(source).Net().double()
    smoothness = float(loss_smoothness(report, certify(report).bounds)[loss])
    model.load_state_dict({key: 0.7 * value for key, value in model.state_dict().items()})
    x, classes = torch.randn(16, 8).double().sign(), torch.randint(4, (16,))

    def error():
        if loss == "cross_entropy":
            return torch.nn.functional.cross_entropy(model(x), classes)
        return (model(x) - x[:, :4]).square().mean() / 2

    (before := error()).backward()
    gradients = [p.grad for p in model.parameters()]
    slope, direction = model.dual_norm(gradients), model.dualize(gradients)
    model.load_state_dict(
        {k: w - slope / smoothness * direction[k] for k, w in model.state_dict().items()}
    )
    assert before - error() >= slope**2 / (2 * smoothness) > 0


@pytest.mark.parametrize(
    ("body", "verdict"),
    [
        ("Linear(8, bound = 1) >> GELU >> RMSNorm(eps = 1)", "certified"),
        ("Linear(8, bound = 1, heads = 4) >> Tanh / 2 >> Heads(2)", "certified"),
        ("Linear(8, bound = 1, heads = 2) >> Heads(4)", "conditional"),
        ("Linear(8, bound = 1.1)", "conditional"),
        ("Linear(8, bound = 1, bias = true)", "conditional"),
        ("Linear(8, bound = 1, sensitivity = 1)", "conditional"),
        ("Linear(8, bound = 1) >> RMSNorm", "conditional"),
        ("Linear(8, bound = 1) >> Linear(8, mass = 0)", "conditional"),
    ],
)
def test_certified_means_that_no_assumption_is_left(body, verdict, explained):
    found = explained(net(body, "float[?time, 8]"))
    assert found["verdict"] == verdict
    assert verdict == "conditional" or found["bounds"]["weights"] <= 1


def test_the_loosest_part_is_named(explained):
    found = explained(net("Linear(16, bound = 3)\n>> Heads(16)\n>> MergeHeads", "float[2, 8]"))
    assert found["loosest"]["input"] == {"primitive": "Heads", "line": 4, "file": None, "factor": 4}


def test_bounds_too_large_or_small_for_a_float_still_print(spec_file, capsys):
    for bound, expected in ((10, "1e+400"), (0.1, "1e-400")):
        spec = str(spec_file(net(f"Repeat(400, Linear(8), bound = {bound})")))
        assert main(["explain", spec, "--bounds"]) == main(["explain", spec, "--json"]) == 0
        text, document = capsys.readouterr().out.split("{\n", 1)
        assert expected in text
        assert json.loads("{" + document, parse_float=str)["bounds"]["size"] == expected


def test_the_lipschitz_gpts_bounds_do_not_grow(explained):
    source = (EXAMPLES / "lipschitz_gpt.mod").read_text()
    small = explained(source, "-Dwidth=64", "-Ddepth=2")
    for width, depth in ((2048, 2), (64, 3), (256, 12), (2048, 48)):
        large = explained(source, f"-Dwidth={width}", f"-Ddepth={depth}")
        assert small["verdict"] == large["verdict"] == "certified"
        assert all(large["bounds"][k] <= bound * (1 + 1e-9) for k, bound in small["bounds"].items())


def test_audit_tests_declarations(spec_file, capsys):
    def broken(body):
        status = main(["audit", str(spec_file(net(body))), "--json", "--restarts=1"])
        claims = json.loads(capsys.readouterr().out)["claims"]
        found = {(c["subject"], c["quantity"]) for c in claims if c["broken"] and "declared" in c}
        assert status == bool(found)
        return found

    assert not broken('Linear(8, sensitivity = 1) >> Custom("torch.sin", 1)')
    assert broken("Linear(8) >> GELU(sensitivity = 1)") == {("`sensitivity`", "input")}
    assert broken('Linear(8) >> Custom("torch.exp", 1, offset = 9)') == {("`torch.exp`", "input")}
    assert main(["audit", str(spec_file(net("Linear(2) >> GELU(sensitivity = 1)")))]) == 1
    assert "BROKEN" in capsys.readouterr().out


def test_the_audit_runs_the_generated_models_own_code():
    report = check((EXAMPLES / "seq2seq.mod").read_text(), width=16)
    package = modspec.load(EXAMPLES / "seq2seq.mod", width=16)
    model, inputs = new_model(report, package), random_inputs(report, 2)
    values = Executor(report, package, model).run(report.whole, inputs)
    torch.testing.assert_close(values[report.whole.outputs[0]], model(*inputs.values()))
