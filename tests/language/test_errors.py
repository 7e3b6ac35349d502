"""A bad spec gets an error with its place, its cause and a fix, and never a traceback."""

import pytest
import torch

import fuzzing
from modspec import SpecError
from modspec.python_names import ATTRIBUTES
from modspec.runtime.nn.model import NormedModel
from support import check, errors, net

DOUBLING = "module M0 = Linear(8)\n" + "".join(
    f"module M{i + 1} = M{i} >> M{i}\n" for i in range(40)
)
TWICE = "module Twice(f) = f >> f"
TIME, IMAGE = "float[?time, 8]", "image[3, 4, 4]"

# The spec, with « where the error starts; its code; and words of its message or help.
CASES = [
    (net("Linear(2) «Linear(2)"), "syntax", "join stages with `>>`"),
    (net("Linear(2) «>>"), "syntax", "found the end of the file"),
    (net("Linear(«2"), "syntax", "close the open bracket"),
    (net("Linear(2)«)"), "syntax", "remove `)`"),
    (net("ReLU + a«: Linear(8)"), "syntax", "needs brackets"),
    (net("Linear(2) «@ ReLU"), "syntax", "`b @ a` is `a >> b`"),
    (net("nn«.ReLU()"), "syntax", "no prefix"),
    (net("«−Linear(2)"), "syntax", "minus sign"),
    ("param «model = 3", "syntax", "is a keyword"),
    ("«models Net = Linear(2)", "syntax", "expected a declaration"),
    ("param a «3", "syntax", "expected `=`"),
    ("«input x: float[8]", "missing", "no model"),
    ("model «Net = Linear(2)", "missing", "no input"),
    (net("Linear(2)") + "model «Other = ReLU", "duplicate", "one model"),
    (net("Linear(2)", before="param a = 1 param «a = 2"), "duplicate", "named twice"),
    (net("a: Linear(2) >> «a: Linear(2)"), "duplicate", "one key"),
    (net("Linear(2, mass = 1, «mass = 2)"), "duplicate", "named twice"),
    (net("Linear(2, bias = «True)"), "unknown-name", "did you mean `true`"),
    (net("Linear(2)", before="module Unused = «Relu"), "unknown-name", "`ReLU`"),
    (net("Linear(2)", before="param a = «b param b = 1"), "unknown-name", "earlier params"),
    (net("Linear(2)", "«flaot[8]"), "unknown-name", "did you mean `float`"),
    (net("A", before="module A = Linear(2) >> «A"), "recursion", "in terms of itself"),
    (net("«Linear"), "arguments", "needs its `out`"),
    (net("Linear(2, «mas = 1)"), "arguments", "did you mean `mass`"),
    (net("ReLU(«1)"), "arguments", "too many"),
    (net("Linear(2, out = «3)"), "arguments", "given twice"),
    (net("Linear(bias = true, «3)"), "arguments", "without a name"),
    (net("Linear(8, «4)"), "wrong-value", "write `Linear(4)`"),
    (net("Linear(«5 / 2)"), "wrong-value", "not 2.5"),
    (net("Linear(«true)"), "wrong-value", "whole number"),
    (net("Repeat(«-1, Linear(8))"), "wrong-value", "whole number from 0"),
    (net("Linear(2) >> «3"), "wrong-value", "must be a module"),
    (net("Linear(2) + «true"), "wrong-value", "add a number or another module"),
    (net("2 / «Linear(2)"), "wrong-value", "must be a number"),
    (net("«Linear(2) ** 2"), "wrong-value", "must be a number"),
    (net("«Residual(Linear(8), 1/2)"), "wrong-value", "`Residual(rate, branch)`"),
    (net("«Linear(2) / 0"), "arithmetic", "division by zero"),
    (net("Linear(«(-1) ** 0.5)"), "arithmetic", "fractional power"),
    (net("Linear(2) >> «if true then ReLU else Abs"), "syntax", "brackets around `if"),
    (net("if true then Linear(2«)"), "syntax", "expected an operator or `else`"),
    (net("«in: Linear(2)"), "syntax", "`in` is a keyword"),
    ("use «blocks", "syntax", "double quotes"),
    ('use «"blocks.py"', "use", "not a .mod file"),
    ('use «"blocks.mod"', "use", "cannot read"),
    (net("if «1 then Linear(2) else ReLU"), "wrong-value", "compare it"),
    (net("Linear(2, bound = «0)"), "wrong-value", "above 0"),
    (net("Linear(2, init = «2)"), "wrong-value", "from 0 to 1"),
    (net("Conv2d(2, «(1, 2, 3))", IMAGE), "wrong-value", "not (1, 2, 3)"),
    (net('Custom(«"os.system(1)", 1)'), "wrong-value", "package.function"),
    (net('Custom(«"os.class", 1)'), "wrong-value", "package.function"),
    (net("Linear(2)", before="let a = «Linear(2)"), "unused-value", "`a` is never used"),
    (net("a >> Bias", before="let a = «b let b = Bias"), "unknown-name", "before it has been"),
    (net("s >> «s", before="shared s = Linear(4)"), "sharing", "cannot take both"),
    (net("s >> Bias", before="shared s = «ReLU"), "sharing", "no weights"),
    (net("Unembed(«Embed(3, 8))"), "sharing", "needs a shared `Embed`"),
    (net("«Unembed(t)", before="shared t = Embed(3, 4)"), "shape", "as its table, 4"),
    (net("s >> «s: Bias", before="shared s = Linear(4)"), "duplicate", "labelled `s`"),
    (net("Bias >> Mean(mask = «x)", TIME), "shape", "is not a mask"),
    (net("Bias >> «Mean(mask = m)", TIME) + "input m: mask[?t]", "shape", "`mask[?time]`"),
    (net("«Linear(1) * Linear(8)"), "shape", "two tensors of one shape"),
    (net("«Linear(3, heads = 2)"), "shape", "3 rows evenly"),
    (net("«Conv2d(2, 5)", IMAGE), "shape", "window of 5"),
    (net("«Conv2d(2, 1, groups = 2)", IMAGE), "shape", "2 groups"),
    (net("«Patches(3) >> Bias", IMAGE), "shape", "whole patches"),
    (net("Linear(2) >> «Step"), "not-lipschitz", "no Lipschitz constant"),
    (net("Linear(2) >> «ReLU(mass = 1)"), "massless", "no weights that learn"),
    (net("Linear(1) + «Linear(8)"), "shape", "cannot add float[1] and float[8]"),
    (net("«Residual(1/2, Linear(4))"), "shape", "cannot add float[8] and float[4]"),
    (net("«Linear(2)", "index[4]"), "shape", "`Embed` first"),
    (net("«Linear(2)", "image[3, 4, 4]"), "shape", "`Flatten`"),
    (net("«Embed(2, 2)"), "shape", "`index[…]`"),
    (net("«2 * Identity >> Embed(2, 2)", "index[4]"), "shape", "cannot be scaled"),
    (net("(ReLU, ReLU) >> «Linear(2)"), "shape", "takes one tensor"),
    (net("Linear(8) >> «Attend", TIME), "shape", "tuple of 3"),
    (net("(Linear(4), ReLU, ReLU) >> «Attend", TIME), "shape", "q and k of one width"),
    (net("Linear(3) >> «Rope", TIME), "shape", "even number"),
    (net("Linear(4) >> «Heads(2)"), "shape", "time axis"),
    (net("Linear(4) >> «MergeHeads", TIME), "shape", "in heads"),
    (net("«Flatten >> Linear(2)", TIME), "shape", "known length"),
    (net("Linear(2)", "«float[?width]"), "shape", "known length"),
    *((net(f"«{w}: Linear(2)"), "reserved-name", w) for w in ("class", "forward", "training")),
    ("input x: float[8] model «torch = Linear(2)", "reserved-name", "`torch`"),
    (net("Linear(2)", before="module M(«mass) = ReLU"), "reserved-name", "every call"),
    (net("«Linear(8) >> Repeat(9999, 2 * Identity)"), "extreme-scale", "scale of 0"),
    (net("0 * «Linear(2)"), "no-effect", "sensitivity 0"),
    (net("«Linear(2) / 1e18 / 1e18"), "extreme-scale", "1e+36"),
    ("input x: float[8] model «Net = Linear(2, mass = 0)", "nothing-learns", "mass above 0"),
    ("input x: float[8] model «Net = ReLU", "nothing-learns", "add an atom"),
    (net("Linear(«9 ** 9 ** 9)"), "too-large", "out of range"),
    (net("Linear(«1e999999999)"), "too-large", "out of range"),
    (net("«Repeat(1000, Repeat(1000, Linear(8)))"), "too-large", "unrolled"),
    (net("Repeat(9, «(Identity, Identity))"), "too-large", "tuple"),
    (net("«" + "Repeat(1, " * 17 + "Bias" + ")" * 17), "too-large", "repeats"),
]  # fmt: skip


@pytest.mark.parametrize(("marked", "code", "words"), CASES, ids=[case[2] for case in CASES])
def test_error(marked, code, words):
    before = marked.partition("«")[0].split("\n")
    (found,) = errors(marked.replace("«", ""))
    assert found.code == code
    assert (found.span.line, found.span.column) == (len(before), len(before[-1]) + 1)
    assert words in f"{found.message} {found.help}"


@pytest.mark.parametrize(
    "source",
    [
        net("M40", before=DOUBLING),
        net("Twice(" * 40 + "Linear(8)" + ")" * 40, before=TWICE),
        net("-" * 5000 + "Linear(8)"),
        net("a: " * 5000 + "Linear(8)"),
        net("Linear(8)") + "#" * 200_000,
    ],
    ids=["doubling modules", "doubling arguments", "signs", "labels", "length"],
)
def test_oversized_specs_are_refused(source):
    assert [each.code for each in errors(source)] == ["too-large"]


def test_long_specs_are_not(load):
    terms = " + ".join(["Linear(8) / 300"] * 300)
    source = net("(" * 3000 + "ReLU" + ")" * 3000 + " >> Tanh" * 1500 + f" >> {terms}")
    assert load(source).Net()(torch.randn(2, 8)).shape == (2, 8)


def test_an_error_shows_the_line_the_cause_and_a_fix():
    with pytest.raises(SpecError) as raised:
        check("input x: float[8]\nmodel Net =\n\tIdentity\n  + Linear(2)")
    assert str(raised.value).splitlines() == [
        "error[shape]: cannot add float[8] and float[2]",
        " --> <spec>:4:5",
        "  |",
        "3 |  Identity",
        "  |  -------- the first term",
        "4 |   + Linear(2)",
        "  |     ^^^^^^^^^",
        "  = help: make both shapes equal, or write `Broadcast(…)` around the smaller",
    ]


def test_an_error_inside_a_module_names_the_calls():
    (found,) = errors(net("B", before="module A(n) = Linear(n)\nmodule B = A(0)"))
    assert [(span.line, text) for span, text in found.notes] == [
        (2, "inside this call of `A`"),
        (4, "inside this call of `B`"),
    ]


def test_reserved_labels_cover_every_attribute_of_a_model():
    attributes = set(dir(NormedModel())) - {"smart_apply"}  # `transformers` adds that one.
    assert {name for name in attributes if not name.startswith("_")} <= ATTRIBUTES


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_mutated_specs_are_diagnosed_or_run():
    outcomes = [fuzzing.survives(fuzzing.mutant(seed)) for seed in range(500)]
    assert outcomes.count("ran") > 10
