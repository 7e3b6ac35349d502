"""The growth estimate: its verdicts, its warnings and their fixes, and its typical constants."""

import json

import pytest
import torch

from modspec.analysis.typical import TypicalPass
from modspec.commands.cli import main
from modspec.files import SpecFile
from modspec.loading import import_package
from modspec.verification.execution import Executor, new_model, random_inputs
from support import EXAMPLES, SPECS, check, net

SIZES = "param width = 32\nparam depth = 4\nmodule Mlp = Linear(width) >> ReLU >> Linear(width)\n"
ORDINARY = [*sorted((SPECS / "ordinary").iterdir()), *sorted(EXAMPLES.rglob("*.mod"))]


def between_ends(body):
    return net(f"Linear(width)\n>> {body}\n>> Linear(10)", before=SIZES)


@pytest.mark.parametrize("spec", ORDINARY, ids=lambda spec: spec.name)
def test_the_ordinary_specs_and_the_examples_transfer(spec):
    report = SpecFile(spec).check({})
    assert report.transfers["width"]
    drifting = {param for param, holds in report.transfers.items() if not holds}
    assert drifting == ({"stages"} if spec.name == "resnet.mod" else set())
    assert len(report.warnings) == len(drifting)


@pytest.mark.parametrize(
    "block",
    [
        "Identity + Mlp",
        "Identity + Mlp / depth ** 0.5",
        "Identity + (RMSNorm >> Mlp + Mlp)",
        "Identity + (RMSNorm >> Mlp) + (RMSNorm >> Mlp)",
        "(Identity + (RMSNorm >> Mlp)) + (RMSNorm >> Mlp)",
        "Identity + (RMSNorm >> Mlp >> RMSNorm >> Gain)",
        "Identity + Mlp >> LayerNorm >> Gain >> Bias",
        "Identity + Mlp >> ReLU",
        "Linear(width) >> 2 ** 0.5 * ReLU",
        "Linear(width) >> ReLU >> RMSNorm",
    ],
)
def test_usual_blocks_transfer_as_written(block):
    report = check(between_ends(f"Repeat(depth, {block})"))
    assert report.transfers == {"width": True, "depth": True}
    assert not report.warnings


@pytest.mark.parametrize(
    ("name", "param", "line", "words", "old", "new"),
    [
        ("dead", "width", 7, "never get a gradient", "width, init = 0", "width"),
        ("growing_output", "width", 8, "output grows in proportion to width", "width * ", "4 * "),
        ("halving", "depth", 9, "times less", "1 / 2", "1 / depth"),
        ("softmax", "width", 7, "in proportion to 1 / width", "Softmax", "ReLU"),
        ("vanishing", "depth", 8, "times less", "Linear(width) >> ReLU)",
         "Residual(1 / depth, Linear(width) >> ReLU))"),
    ],
)  # fmt: skip
def test_each_drifting_spec_is_caught_at_its_line(name, param, line, words, old, new, capsys):
    spec = SPECS / "drifting" / f"{name}.mod"
    assert main(["check", str(spec), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert [each for each, holds in found["transfers"].items() if not holds] == [param]
    (warning,) = found["diagnostics"]
    assert (warning["severity"], warning["line"]) == ("warning", line)
    assert words in warning["message"]
    mended = check(spec.read_text().replace(old, new))
    assert all(mended.transfers.values())
    assert not mended.warnings


@pytest.mark.parametrize(
    ("body", "advice", "old", "new"),
    [
        ("Linear(width, mass = depth)", "`mass` that does not depend", "mass = depth", "mass = 4"),
        ("Repeat(depth, Identity + Mlp, mass = depth)", "`mass` that", "s = depth", "s = 4"),
        ("Linear(width, sensitivity = width)", "remove `sensitivity`", ", sensitivity = width", ""),
        ("Identity / width", "factor that does not depend", "/ width", "/ 4"),
        ("Repeat(depth, Identity + Mlp) / depth", "factor that does not", "/ depth", "/ 4"),
        ("Linear(width, init = 1 / width, mass = 0)", "remove `init`", "init = 1 / width, ", ""),
        ("Repeat(depth, Linear(width) >> Sigmoid)", "`Residual(1 / n, branch)`",
         "Linear(width) >> Sigmoid", "Residual(1 / depth, Linear(width) >> Sigmoid)"),
    ],
)  # fmt: skip
def test_the_cause_is_blamed_and_its_fix_works(body, advice, old, new):
    source = between_ends(f"Repeat(depth, Identity + Mlp, mass = 1)\n>> {body}")
    (warning,) = check(source).warnings
    assert source.splitlines()[warning.span.line - 1] == f">> {body}"
    assert advice in warning.help
    assert not check(source.replace(old, new)).warnings


def test_a_u_net_with_whole_skips_is_told_how_the_example_differs():
    source = (EXAMPLES / "unet.mod").read_text().replace(" / levels ** 0.5", "")
    (warning,) = check(source.replace(" >> RMSNorm", "")).warnings
    assert "`levels`" in warning.message
    assert "divide any skip" in warning.help


def test_steps_that_outgrow_their_weights_drift():
    (warning,) = check(net("Linear(width) >> Tanh >> Linear(2) / width", before=SIZES)).warnings
    assert "for its norm, in proportion to width" in warning.message


def test_only_sizes_and_counts_are_estimated():
    before = "param eps = 0.001 param on = true param rate = 1 / 2 param heads = 2 param n = 8"
    source = net("Linear(n) >> Heads(heads) >> rate * RMSNorm(eps)", "float[3, 8]", before)
    assert check(source).transfers == {"n": True}


@pytest.mark.parametrize("depth", [0, 1, 3, 500])
def test_the_verdict_is_the_same_from_any_depth(depth):
    assert check((SPECS / "ordinary/prenorm.mod").read_text(), depth=depth).transfers["depth"]
    vanishing = (SPECS / "drifting/vanishing.mod").read_text()
    assert check(vanishing, depth=depth).transfers == {"width": True, "depth": False}


@pytest.mark.parametrize(
    "body",
    [
        "a: Linear(8) >> b: Linear(2, init = 0)",
        "a: Linear(8, init = 0) >> GELU >> b: Linear(2)",
        "a: Linear(8, init = 0) >> ReLU >> b: Linear(2, bias = true)",
        "a: Linear(8, init = 0) >> b: Linear(2, init = 0)",
        "a: Linear(8, init = 0) >> Sigmoid >> b: Linear(2, init = 0)",
        "(a: Linear(8, init = 0)) * (b: Linear(8, init = 0)) + (c: Linear(8))",
        "Identity + (a: Linear(8, init = 0)) >> b: Linear(2, init = 0)",
        "a: Linear(8) >> b: Linear(8, init = 0, mass = 0) >> c: Bias",
        "a: Linear(1) >> Softmax >> b: Linear(2)",
    ],
)
def test_weights_without_a_gradient_are_those_that_training_never_moves(body, load):
    package = load(net(body))
    model, moved = package.Net(), set()
    optimizer = package.NetOptimizer(model)
    for _ in range(5):
        optimizer.zero_grad()
        output = model(torch.randn(16, 8))
        (output - torch.randn_like(output)).square().sum().backward()
        moved |= {k for k, p in model.named_parameters() if p.requires_grad and p.grad.any()}
        optimizer.step()
    stuck = {key for key, p in model.named_parameters() if p.requires_grad} - moved
    warned = "".join(w.message for w in check(net(body)).warnings if w.code == "no-gradient")
    assert {key for key, _ in model.named_parameters() if f"`{key}`" in warned} == stuck


@pytest.mark.parametrize(
    ("body", "assumed", "found"),
    [
        ("Linear(8, init = 0.01, mass = 0) >> RMSNorm >> Bias", "RMSNorm", "has about 0.01"),
        ("Loud(sensitivity = 1)", "sensitivity", "`sensitivity = 1` has about 10"),
    ],
)
def test_an_assumption_that_is_seen_to_be_false_is_not_listed(body, assumed, found):
    report = check(net(body, before="module Loud = 10 * Linear(8, bound = 1)"))
    assert not [each for each in report.assumptions if assumed in each.text]
    assert [found in each.text for each in report.unmet] == [True]
    assert report.verdict == "conditional"


@pytest.mark.parametrize(
    "body",
    [
        *(f"{factor} * Linear(512) >> {bond}" for factor in (0.1, 1, 5) for bond in (
            "ReLU", "GELU", "SiLU", "Tanh", "Sigmoid", "Softcap(2)", "SquaredReLU", "RMSNorm",
        )),
        "Linear(512) >> Softmax",
        "Linear(64)",
        "Linear(512) >> ReLU >> ReLU",
        "Linear(512) >> ReLU >> LayerNorm",
        "Linear(512) * Linear(512)",
        "Identity + Linear(256)",
        "Linear(256) >> Identity + Gain",
        "Unflatten(4, 4) >> Conv2d(16, 3)",
        "Unflatten(4, 4) >> Conv2d(16, 3, per_tap = true)",
    ],
)  # fmt: skip
def test_typical_sizes_are_those_of_the_untrained_model(body):
    report = check(net(body, "float[256]"))
    package, (output,) = import_package(report), report.whole.outputs
    executor = Executor(report, package, new_model(report, package))
    measured = executor.run(report.whole, random_inputs(report, 200))[output].square().mean().sqrt()
    typical = TypicalPass(report.whole.inputs).run(report.circuit.steps(report.whole))
    assert typical.size(output) == pytest.approx(measured.item(), rel=0.05)
