"""The specs whose meaning is fixed."""

import json

import pytest

from modspec.commands.cli import main
from support import SPECS

EXPECTED = json.loads((SPECS / "expected.json").read_text())


@pytest.mark.parametrize("name", EXPECTED)
def test_numbers(name, capsys):
    assert main(["explain", str(SPECS / name), "--json"]) == 0
    found, expected = json.loads(capsys.readouterr().out), EXPECTED[name]
    assert found["verdict"] == "conditional"
    assert found["mass"] == pytest.approx(expected["mass"])
    assert found["sensitivity"] == pytest.approx(expected["sensitivity"])
    scales = {key: weight["scale"] for key, weight in found["weights"].items()}
    assert scales == pytest.approx(expected["scales"], abs=1e-9)


@pytest.mark.parametrize("path", sorted((SPECS / "rejected").iterdir()), ids=lambda p: p.stem)
def test_rejected_on_the_marked_line(path, capsys):
    assert main(["check", str(path), "--json"]) == 1
    found = json.loads(capsys.readouterr().out)
    lines = path.read_text().splitlines()
    assert found.keys() == {"verdict", "assumptions", "diagnostics"}
    assert found["verdict"] == "rejected"
    assert ["# error" in lines[each["line"] - 1] for each in found["diagnostics"]] == [True]
