"""Chooses the sizes to probe when the user names none."""

import contextlib
from collections.abc import Mapping
from fractions import Fraction

from modspec import ir
from modspec.diagnostics import SpecError
from modspec.files import SpecFile

_RUNGS, _FEWEST_RUNGS = 4, 3
_DOUBLINGS = range(-3, 5)
# About a second a step on one core: a GPT of width 256 and depth 4, or 32 narrow blocks.
_MOST_WEIGHTS, _MOST_PARTS = 4_000_000, 3_000


def ladders(
    file: SpecFile, overrides: Mapping[str, str], fixed: Mapping[str, str]
) -> dict[str, list[str]]:
    """Values for each param that sets a count, and for `width` or else for each size."""
    report = file.check(overrides)
    free = [name for name in report.transfers if name not in fixed]
    found = {}
    for name in free:
        rungs = _rungs(file, overrides, report.model, name)
        sets_count = len({model.body.unrolled_parts for model in rungs.values()}) > 1
        is_wanted = sets_count or name == "width" or "width" not in report.transfers
        if is_wanted and len(rungs) >= _FEWEST_RUNGS:
            affordable = [value for value, model in rungs.items() if _is_affordable(model)]
            found[name] = list(rungs)[: max(len(affordable), _FEWEST_RUNGS)][-_RUNGS:]
    return found


def _rungs(
    file: SpecFile, overrides: Mapping[str, str], model: ir.Model, name: str
) -> dict[str, ir.Model]:
    """The doublings and halvings of a param that fit and take the same data, smallest first."""
    value, rungs = Fraction(dict(model.params)[name]), {}
    for doublings in _DOUBLINGS:
        rung = value * Fraction(2) ** doublings
        text = str(max(round(rung), 1) if value.denominator == 1 else rung)
        with contextlib.suppress(SpecError):
            other = file.elaborate({**overrides, name: text})
            if (other.inputs, other.body.output) == (model.inputs, model.body.output):
                rungs[text] = other
    return rungs


def _is_affordable(model: ir.Model) -> bool:
    return model.weight_count <= _MOST_WEIGHTS and model.body.unrolled_parts <= _MOST_PARTS
