"""Estimates how far a step in each weight moves a model's output, early in training."""

import math
from collections.abc import Container, Hashable, Sequence
from typing import NamedTuple

from modspec.analysis.circuit import PlannedWeight, Step
from modspec.analysis.report import Report
from modspec.analysis.typical import TypicalPass

TRAINED = 4.0
"""The total length of the steps taken so far: 13 at the default rate, all in one direction."""
MOST_IMBALANCE = 1e4
"""Past this, a run of ten thousand steps would not do what one step is planned to."""
MOST_EXPONENT = 1 / 4
"""Sums of n terms go as n, as √n or not at all, so this is halfway to the slowest drift.

It is also a factor of 2, one step of a sweep's grid, over a sixteenfold growth.
"""


class Site(NamedTuple):
    """All the copies of a weight that is written once."""

    weight: PlannedWeight
    share: float
    movement: float
    relative_step: float
    """What a step changes a copy by, over its planned norm, on average. Under 1 counts as 1."""

    @property
    def imbalance(self) -> float:
        """The factor, 1 or more, by which its movement is away from its share."""
        ratio = self.movement / self.share
        return max(ratio, 1 / ratio) if ratio else math.inf


class Movements:
    def __init__(self, report: Report, stuck: Container[PlannedWeight] = ()) -> None:
        self.report = report
        self.steps = report.circuit.steps(report.whole)
        self.typical = TypicalPass(report.whole.inputs, TRAINED, stuck).run(self.steps)
        self.reach = self.typical.reach(self.steps, report.whole.outputs)

    def leverage(self, weight: PlannedWeight) -> float:
        """How far the output moves for each unit of its own norm that the weight does."""
        return sum(self._leverage(weight, use) for use in weight.uses)

    def _leverage(self, weight: PlannedWeight, use: Step) -> float:
        onward = self.reach.get(use.output)
        fed = self.typical.size(use.inputs[0]) if weight.weight.role == "multiplies" else 1.0
        return fed * onward.total if onward else 0.0

    def sites(self) -> dict[Hashable, Site]:
        return {key: self._site(copies) for key, copies in self.report.sites().items()}

    def _site(self, copies: Sequence[PlannedWeight]) -> Site:
        relative = sum(w.scale / w.norm for w in copies if not w.is_bias) / len(copies)
        movement = sum(w.scale * self.leverage(w) for w in copies)
        return Site(copies[0], sum(w.share for w in copies), movement, max(relative, 1.0))

    def output_size(self) -> float:
        """Once the last weights have turned to face their inputs. Any size under 1 counts as 1."""
        turned = (
            weight.start * self._leverage(weight, use)
            for weight in self.report.weights
            for use in weight.uses
            if not weight.is_bias and use.output in self.reach and not self.reach[use.output].origin
        )
        return max(1.0, *turned, sum(map(self.typical.size, self.report.whole.outputs)))


def roughly(number: float, digits: int = 1) -> str:
    return f"{float(f'{number:.{digits}g}'):g}"
