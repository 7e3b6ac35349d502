"""The teaching examples: their specs are accepted, and their classifiers are accurate."""

import re
import runpy
from pathlib import Path

import pytest

from support import EXAMPLES, check

TEACHING = EXAMPLES / "teaching"


@pytest.mark.parametrize("spec", sorted(TEACHING.glob("*.mod")), ids=lambda spec: spec.name)
def test_the_spec_is_accepted_without_warnings(spec):
    assert not check(spec.read_text(encoding="utf-8")).warnings


@pytest.mark.parametrize(
    ("script", "percentages"),
    [("boundaries", {"Circle": 97, "XOR": 97, "Spiral": 98}), ("digits", {"Digits": 97})],
)
def test_held_out_points_are_classified(script, percentages, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(TEACHING)
    runpy.run_path(str(TEACHING / f"{script}.py"))
    printed = dict(re.findall(r"(\w+): ([\d.]+)% held out", capsys.readouterr().out))
    for name, least in percentages.items():
        assert float(printed[name]) > least
    assert Path(f"{script}.png").exists()
