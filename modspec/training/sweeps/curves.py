"""Loss against learning rate, and what the curves say about which rate to use."""

import math
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Curve:
    """One optimizer at one size."""

    label: str
    weight_count: int
    losses: dict[float, float]
    """By rising rate, the mean over seeds. It is infinite if any seed diverged."""

    @property
    def best_rate(self) -> float | None:
        rate = min(self.losses, key=self.losses.__getitem__)
        return rate if math.isfinite(self.losses[rate]) else None

    @property
    def vertex(self) -> float | None:
        """The best rate between those tried, by a parabola in log rate. None at the grid's edge."""
        rates = list(self.losses)
        if (best := self.best_rate) is None or best in (rates[0], rates[-1]):
            return None
        near = rates[rates.index(best) - 1 :][:3]
        if not all(math.isfinite(self.losses[rate]) for rate in near):
            return best
        curvature, slope, _ = np.polyfit(np.log(near), [self.losses[rate] for rate in near], 2)
        return math.exp(-slope / (2 * curvature)) if curvature > 0 else best

    def cost(self, rate: float) -> float:
        """How much higher the loss is at `rate` than at the best rate."""
        best = self.best_rate
        return math.inf if best is None else self.losses[rate] - self.losses[best]


@dataclass(frozen=True)
class Comparison:
    """One optimizer, length and batch size, at every size from the smallest to the largest."""

    optimizer: str
    curves: tuple[Curve, ...]
    steps: int
    batch_size: int

    @property
    def rates(self) -> list[float]:
        return list(self.curves[0].losses)

    def worst_cost(self, rate: float) -> float:
        return max(curve.cost(rate) for curve in self.curves)

    @property
    def rate_to_use(self) -> float | None:
        """The rate that costs least at the size that it suits worst."""
        rate = min(self.rates, key=self.worst_cost)
        return rate if math.isfinite(self.worst_cost(rate)) else None

    @property
    def drift(self) -> float | None:
        """The highest of the sizes' best rates over the lowest."""
        best = [curve.best_rate for curve in self.curves if curve.best_rate]
        return max(best) / min(best) if len(best) == len(self.curves) else None

    @property
    def transfer_costs(self) -> dict[str, float]:
        """What the smallest model's best rate costs at each size."""
        rate = self.curves[0].best_rate
        return {curve.label: curve.cost(rate) for curve in self.curves} if rate else {}

    def best_at(self, rate: float) -> list[str]:
        return [curve.label for curve in self.curves if curve.best_rate == rate]
