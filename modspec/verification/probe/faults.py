"""Fits how each reading grows with each param, and names those that break the plan."""

import math
import statistics
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from modspec.analysis.growth.assumptions import MARGIN
from modspec.analysis.growth.movement import MOST_EXPONENT, MOST_IMBALANCE
from modspec.training.sizes import Trainable
from modspec.verification.probe.readings import Reading

Measurements = Mapping[Trainable, Sequence[Sequence[Reading]]]
"""At each size, each seed's readings."""

_STANDARD_ERRORS = 2
# A constant factor in a step's effect is no fault unless it is vast: the rate absorbs it.
_MARGINS = {"sensitivity": MARGIN, "movement": MOST_IMBALANCE, "descent": MOST_IMBALANCE}
# Readings are cut off here, so that their logarithms are finite.
_NOISE = 1e-30


class Fit(NamedTuple):
    """A reading goes as a param to the power `exponent`."""

    exponent: float
    error: float
    limit: float = MOST_EXPONENT
    """The steepest that is no drift."""


class Series(NamedTuple):
    """One reading, across the sizes."""

    readings: dict[Trainable, Reading]
    """Geometric means over the seeds."""
    fits: dict[str, Fit]

    @property
    def first(self) -> Reading:
        return next(iter(self.readings.values()))


class Fault(NamedTuple):
    series: Series
    problem: str


def all_series(measurements: Measurements) -> list[Series]:
    found = defaultdict[Hashable, dict[Trainable, list[Reading]]](dict)
    for size, seeds in measurements.items():
        for reading in (each for seed in seeds for each in seed):
            found[reading.quantity, reading.key].setdefault(size, []).append(reading)
    params = dict.fromkeys(name for size in measurements for name in size.varied)
    return [
        Series(
            {size: _mean(seeds) for size, seeds in across.items()},
            {name: fit for name in params if (fit := _lasting_fit(across, name))},
        )
        for across in found.values()
    ]


def _mean(seeds: Sequence[Reading]) -> Reading:
    values = [each.measured for each in seeds]
    is_usual = all(0 < value < math.inf for value in values)
    return seeds[0]._replace(
        measured=statistics.geometric_mean(values) if is_usual else sum(values) / len(values)
    )


def _level(reading: Reading) -> float:
    """The logarithm of what should stay the same from size to size."""
    measured, planned = reading.measured, max(reading.planned, _NOISE)
    match reading.quantity:
        case "sensitivity":
            return math.log(max(measured, _NOISE) / planned)
        # Growth that stays below these is only a small model catching up.
        case "untrained size":
            return math.log(max(measured, 1.0))
        case "movement":
            return math.log(max(measured, planned / MARGIN))
        # Further down, rounding would pass for scatter between seeds, and hide the trend.
        case "descent":
            return math.log(max(measured, planned / MOST_IMBALANCE**2))
    return math.log(max(measured, _NOISE))


def _lasting_fit(across: Mapping[Trainable, Sequence[Reading]], param: str) -> Fit | None:
    """The flatter of the fits with and without the smallest value, since a drift does not stop."""
    values = [value for size in across if (value := size.varied.get(param, 0)) > 0]
    smallest = min(values, default=0)
    larger = {size: each for size, each in across.items() if size.varied.get(param) != smallest}
    whole, later = _fit(across, param), _fit(larger, param)
    if whole and not later:
        # Two values cannot tell a drift from a settling, so ask for a factor of 2 or all of √n.
        doublings = math.log2(max(values) / smallest)
        return whole._replace(limit=max(MOST_EXPONENT, min(1 / 2, 1 / doublings)))
    return whole and later and min(whole, later, key=lambda fit: abs(fit.exponent))


def _fit(across: Mapping[Trainable, Sequence[Reading]], param: str) -> Fit | None:
    """Least squares on logarithms, among sizes that differ in nothing else."""
    groups = defaultdict[Hashable, list[tuple[float, float]]](list)
    scatter, freedom = 0.0, 0
    for size, seeds in across.items():
        if (value := size.varied.get(param, 0)) > 0 and all(
            math.isfinite(r.measured) for r in seeds
        ):
            levels = list(map(_level, seeds))
            others = tuple(item for item in size.varied.items() if item[0] != param)
            groups[others] += [(math.log(value), level) for level in levels]
            scatter += statistics.pvariance(levels) * len(levels)
            freedom += len(levels) - 1
    spread = product = 0.0
    for points in groups.values():
        centre = statistics.fmean(x for x, _ in points)
        spread += sum((x - centre) ** 2 for x, _ in points)
        product += sum((x - centre) * y for x, y in points)
    if spread < _NOISE:
        return None
    return Fit(product / spread, math.sqrt(scatter / max(freedom, 1) / spread))


def faults(series: Sequence[Series]) -> Iterator[Fault]:
    """Wrong declarations come first: they cause faults in the parts before them."""
    for each in sorted(series, key=lambda each: each.first.quantity != "sensitivity"):
        if problem := _problem(each):
            yield Fault(each, problem)


def _drifting_params(series: Series) -> list[str]:
    """Those over which it drifts by more than the seeds' scatter could explain.

    A narrow model turns more of a step aside, so growth is judged on all of the movement. A wide
    one's last layer drops more of what is turned aside, so fading is judged on the descent.
    """
    first = series.first
    signs = [1] * (first.quantity not in ("size", "descent"))
    signs += [-1] * (first.quantity != "size" and not first.may_be_low)
    return [
        param
        for param, (power, error, limit) in series.fits.items()
        if any(sign * power - _STANDARD_ERRORS * error > limit for sign in signs)
    ]


def _problem(series: Series) -> str | None:
    readings, quantity = series.readings.values(), series.first.quantity
    if not all(math.isfinite(each.measured) for each in readings):
        return "is not finite"
    if quantity == "descent" and not any(each.measured or each.may_be_low for each in readings):
        return "is absent"
    if params := _drifting_params(series):
        power = series.fits[params[0]].exponent
        return f"{'grows' if power > 0 else 'fades'} as {params[0]}^{power:.2f}"
    if margin := _MARGINS.get(quantity):
        for each in readings:
            against = f"{each.measured:.3g}, against {each.planned:.3g} in the check"
            if each.measured > margin * each.planned:
                return f"is {against}"
            if each.measured * margin < each.planned and not each.may_be_low:
                return f"is only {against}"
    return None
