"""Rolls the weights of repeats back up, so that plans and tables are as short as the spec."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from modspec.analysis.circuit import PlannedWeight, pattern


@dataclass(frozen=True)
class Family:
    """The copies of one weight, over a block of repeat indices."""

    pattern: str
    indices: tuple[range, ...]
    members: tuple[PlannedWeight, ...]

    @property
    def scales(self) -> list[float]:
        return _rolled([member.scale for member in self.members])

    @property
    def starts(self) -> list[float]:
        return _rolled([member.start for member in self.members])

    @property
    def arguments(self) -> dict[str, list[float]]:
        """Those of the runtime's `Weight` that differ from its defaults."""
        bound, planned = self.members[0].bound, _rolled([member.norm for member in self.members])
        arguments = {
            "scale": self.scales,
            "bound": [bound] if bound else [],
            "start": self.starts if self.starts != [1] else [],
            "planned": planned if planned != self.starts else [],
        }
        return {name: values for name, values in arguments.items() if values}

    @property
    def differing(self) -> dict[str, list[float]]:
        """The arguments that have a value for each copy."""
        return {name: values for name, values in self.arguments.items() if len(values) > 1}

    @property
    def title(self) -> str:
        spans = (f"{{{r[0]}..{r[-1]}}}" if len(r) > 1 else r[0] for r in self.indices)
        return self.pattern.format(*spans)


def _rolled(values: list[float]) -> list[float]:
    """One value if the copies agree but for rounding, and else each one's."""
    agree = math.isclose(min(values), max(values), rel_tol=1e-10)
    return [float(f"{value:.10g}") for value in (values[:1] if agree else values)]


def families(weights: Sequence[PlannedWeight]) -> list[Family]:
    alike = defaultdict(list)
    for each in weights:
        alike[pattern(each.path, "{}"), each.weight, each.bound].append(each)
    return [family for (key, *_), members in alike.items() for family in _blocks(key, members)]


def _blocks(key: str, members: list[PlannedWeight]) -> list[Family]:
    indices = [tuple(step for step in each.path if isinstance(step, int)) for each in members]
    ranges = tuple(range(min(axis), max(axis) + 1) for axis in zip(*indices, strict=True))
    if math.prod(map(len, ranges)) == len(members):
        return [Family(key, ranges, tuple(members))]
    # Copies of another shape have left holes: split on the outermost index that varies.
    axis = next(axis for axis, values in enumerate(ranges) if len(values) > 1)
    groups = itertools.groupby(zip(indices, members, strict=True), lambda pair: pair[0][axis])
    return [family for _, pairs in groups for family in _blocks(key, [each for _, each in pairs])]
