"""Each error code as a user sees it, and the fix that it suggests, applied.

After changing a message, run with UPDATE_SNAPSHOTS=1 and read the difference.
"""

import os
import re

import pytest

from modspec.commands.cli import main
from support import ROOT, check, errors

SNAPSHOTS = ROOT / "tests" / "snapshots"
INPUT = "input x: float[8]\n"

# For each code: a spec, and for each fix that its help offers, the words and the edit.
CASES = {
    "syntax": (
        "model Net = ReLU @ Linear(2)",
        [("`a >> b`", "ReLU @ Linear(2)", "Linear(2) >> ReLU")],
    ),
    "missing": (
        "# Nothing yet.",
        [("model Net = Linear(10)", "# Nothing yet.", "model Net = Linear(10)")],
    ),
    "padding": (
        (
            "input s: float[?t, 2] input keep: mask[?t]\n"
            "model Net = (Bias, s >> Conv1d(2, 3, mask = keep))"
        ),
        [("a `padding` that keeps the length", "3, mask", "3, padding = 1, mask")],
    ),
    "duplicate": ("model Net = a: Linear(8) >> a: Linear(2)", [("rename", ">> a:", ">> b:")]),
    "unknown-name": ("model Net = Linear(8) >> Relu", [("`ReLU`", "Relu", "ReLU")]),
    "reserved-name": ("model Net = class: Linear(2)", [("`class_layer`", "class", "class_layer")]),
    "recursion": (
        "module A = Linear(8) >> A\nmodel Net = A",
        [("`Repeat`", "Linear(8) >> A", "Repeat(2, Linear(8))")],
    ),
    "arguments": ("model Net = Linear(2, mas = 3)", [("`mass`", "mas ", "mass ")]),
    "wrong-value": ("model Net = Linear(8, 4)", [("`Linear(4)`", "Linear(8, 4)", "Linear(4)")]),
    "arithmetic": ("param n = 0\nmodel Net = Linear(2) / n", [("non-zero", "n = 0", "n = 2")]),
    "too-large": ("model Net = Linear(9 ** 9 ** 9)", [("keep numbers", "9 ** 9 ** 9", "9 ** 2")]),
    "shape": (
        "module Narrow(n) = Residual(1/2, Linear(n))\nmodel Net = Narrow(4)",
        [("shapes equal", "(4)", "(8)")],
    ),
    "massless": ("model Net = Linear(2) >> ReLU(mass = 1)", [("remove `mass`", "(mass = 1)", "")]),
    "sharing": (
        "shared s = Linear(4)\nmodel Net = s >> s",
        [("same channels", "= s", "= Linear(4) >> s")],
    ),
    "unused-value": (
        "let memory = Linear(8)\nmodel Net = Bias",
        [("name it", "= Bias", "= memory >> Bias"), ("remove it", "let memory = Linear(8)", "")],
    ),
    "unused-input": (
        "input y: float[8]\nmodel Net = Bias",
        [("`y >> …`", "= Bias", "= y >> Bias"), ("remove it", "input y: float[8]", "")],
    ),
    "use": ('use "library"\nmodel Net = Bias', [(".mod file", 'library"', 'library.mod"')]),
    "drift": (
        "param depth = 4\nmodule Block = Linear(8) >> ReLU\nmodel Net = Repeat(depth, Block)",
        [("`Residual(1 / n, branch)`", ", Block)", ", Residual(1 / depth, Block))")],
    ),
    "no-gradient": (
        "model Net = Linear(8, init = 0) >> ReLU >> Linear(2)",
        [("remove `init = 0`", ", init = 0", "")],
    ),
    "unbalanced": (
        "module Block = Linear(8) >> ReLU\nmodel Net = Repeat(40, Block)",
        [("`Repeat(n, Residual(1 / n, …))`", ", Block)", ", Residual(1 / 40, Block))")],
    ),
    "not-lipschitz": ("model Net = Linear(2) >> Step", [("`Sigmoid`", "Step", "Sigmoid")]),
    "no-effect": (
        "model Net = 0 * Linear(8) + Bias",
        [("no zero factor", "0 * ", ""), ("`mass = 0`", "(8)", "(8, mass = 0)")],
    ),
    "extreme-scale": (
        "model Net = Linear(2) / 1e18 / 1e18",
        [("nearer to 1", " / 1e18 / 1e18", " / 2")],
    ),
    "nothing-learns": (
        "model Net = Linear(2, mass = 0)",
        [("mass above 0", "mass = 0", "mass = 1")],
    ),
    "encoding": ("model Net = Bias  # café", [("UTF-8", "café", "cafÃ©")]),
}


@pytest.fixture
def checked(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "library.mod").touch()

    def run(source):
        # In Latin-1, "Ã©" is the bytes of UTF-8's "é".
        (tmp_path / "net.mod").write_text(f"{INPUT}{source}\n", encoding="latin-1")
        return main(["check", "net.mod"]), capsys.readouterr().err

    return run


@pytest.mark.parametrize("code", CASES)
def test_snapshot_and_fixes(code, checked):
    source, fixes = CASES[code]
    _, printed = checked(source)
    assert re.findall(r"^\w+\[([a-z-]+)\]", printed, re.MULTILINE) == [code]
    shown, snapshot = f"{INPUT}{source}\n\n{'-' * 40}\n\n{printed}", SNAPSHOTS / f"{code}.txt"
    if os.environ.get("UPDATE_SNAPSHOTS"):
        snapshot.write_text(shown, encoding="utf-8")
    assert shown == snapshot.read_text(encoding="utf-8")
    for words, old, new in fixes:
        assert words in printed.partition("= help:")[2]
        assert checked(source.replace(old, new)) == (0, "")


def test_every_code_has_a_case():
    source = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "modspec").rglob("*.py"))
    assert set(re.findall(r'\b(?:error|Diagnostic)\(\s*"([a-z-]+)"', source)) == CASES.keys()


@pytest.mark.parametrize(
    ("source", "lines"),
    [
        ("param a = 1 +\nparam b = 2\nmodule M = (ReLU\nmodel Net = nn.Linear(2)", [3, 4, 5]),
        ("module A = Relu\nmodule B = Gelu\nmodel Net = Linear(n)", [2, 3, 4]),
        ("model Net = Linear(0)\n>> Linear(2, 2)\n>> Linear(1 / 0)", [2, 3, 4]),
        ("model Net = (Heads(2),\nAttend,\nLinear(2))", [2, 3]),
        ("model Net = 0 * Linear(8)\n+ 0 * Linear(8) + Bias", [2, 3]),
    ],
    ids=["syntax", "names", "values", "shapes", "scales"],
)
def test_independent_errors_come_in_one_run(source, lines):
    assert [error.span.line for error in errors(INPUT + source)] == lines


def test_a_suggested_spelling_replaces_exactly_what_is_marked():
    source = "input x: flaot[8] param width = 4 model Net = Linaer(widht, bais = True) >> gelu"
    for _ in range(6):
        error = errors(source)[-1]
        word = re.fullmatch(r"did you mean `(\w+)`\?", error.help)[1]
        source = source[: error.span.column - 1] + word + source[error.span.end_column - 1 :]
    assert len(check(source).weights) == 2
