"""Withdraws the assumptions that the estimate shows to be false, and says what holds instead."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from modspec import ir
from modspec.analysis.check.verdict import declared_assumption
from modspec.analysis.growth.movement import Movements, roughly
from modspec.analysis.report import Assumption, Report
from modspec.diagnostics import Span

# The estimate itself can be out by a factor of 2, and a rate that is out by 2 costs little.
MARGIN = 4.0


class _Refutation(NamedTuple):
    assumed: str
    span: Span
    excess: float
    found: str


def without_false_assumptions(movements: Movements) -> Report:
    report = movements.report
    ordered = sorted([*_small_inputs(movements), *_wrong_sensitivities(movements)])
    worst = {(each.assumed, each.span): each for each in ordered if each.excess > MARGIN}
    kept = [
        assumption._replace(spans=spans)
        for assumption in report.assumptions
        if (spans := tuple(s for s in assumption.spans if (assumption.text, s) not in worst))
    ]
    unmet = [Assumption(each.found, (each.span,), False) for each in worst.values()]
    return replace(report, assumptions=tuple(kept), unmet=tuple(unmet))


def _small_inputs(movements: Movements) -> Iterator[_Refutation]:
    for step in movements.steps:
        if step.bond and (least := step.bond.least_normalized):
            (x,) = step.inputs
            size = movements.typical.size(x)
            if (excess := x.size / max(size, least)) > MARGIN:
                found = (
                    f"the input of `{step.bond.name}` is planned at size {roughly(x.size, 2)}, "
                    f"and has about {roughly(size)}"
                )
                for assumed in step.bond.assumptions([x.operand]):
                    yield _Refutation(assumed, step.span, excess, found)


def _wrong_sensitivities(movements: Movements) -> Iterator[_Refutation]:
    report = movements.report
    for part in report.declared:
        node, region = part.node, part.region
        assert isinstance(node, ir.WithSensitivity)
        reach = movements.typical.reach(report.circuit.steps(region), region.outputs)
        gain = max((reach[x].total for x in region.inputs if x in reach), default=0.0)
        found = f"a part with `sensitivity = {node.sensitivity:g}` has about {roughly(gain)}"
        excess = gain / node.sensitivity if node.sensitivity else gain and float("inf")
        yield _Refutation(declared_assumption(node), node.span, excess, found)
