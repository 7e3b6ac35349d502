"""Carries a sweep's rate over to a longer run or a larger batch."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, PositiveFloat, PositiveInt, ValidationError

from modspec.diagnostics import UsageError
from modspec.shapes import Frozen
from modspec.training.sweeps.curves import Comparison

# The medians of what benchmarks/rate_rule.py fits.
STEPS_EXPONENT, BATCH_EXPONENT = -0.4, 0.3
# A short span says little about an exponent, so the usual one counts as much as one of fourfold.
_PRIOR_WEIGHT = math.log(4) ** 2 / 2


class Rule(Frozen):
    """lr = rate · (steps' / steps)^steps_exponent · (batch_size' / batch_size)^batch_exponent"""

    rate: PositiveFloat
    steps: PositiveInt
    batch_size: PositiveInt
    steps_exponent: float = STEPS_EXPONENT
    batch_exponent: float = BATCH_EXPONENT

    def rate_for(self, steps: int, batch_size: int) -> float:
        longer, larger = steps / self.steps, batch_size / self.batch_size
        return float(f"{self.rate * longer**self.steps_exponent * larger**self.batch_exponent:.6g}")

    def __str__(self) -> str:
        return (
            f"{self.rate:g} × (steps / {self.steps})^{self.steps_exponent:.2f}"
            f" × (batch size / {self.batch_size})^{self.batch_exponent:.2f}"
        )


def fitted_rule(comparisons: Sequence[Comparison]) -> Rule | None:
    """It starts from the longest run with the largest batch. None if every rate diverged there."""
    ours = [each for each in comparisons if each.optimizer == "modspec"]
    if not ours or (rate := ours[-1].rate_to_use) is None:
        return None
    by_steps, by_batch = exponents(ours, _PRIOR_WEIGHT)
    return Rule(
        rate=rate,
        steps=ours[-1].steps,
        batch_size=ours[-1].batch_size,
        steps_exponent=by_steps,
        batch_exponent=by_batch,
    )


def exponents(comparisons: Sequence[Comparison], prior_weight: float) -> tuple[float, float]:
    """Least squares on logarithms, within each size, drawn towards the usual exponents."""
    usual = np.array([STEPS_EXPONENT, BATCH_EXPONENT])
    gram, moments = prior_weight * np.eye(2), prior_weight * usual
    for curves in zip(*(each.curves for each in comparisons), strict=True):
        pairs = zip(comparisons, (curve.vertex for curve in curves), strict=True)
        if points := [(each.steps, each.batch_size, best) for each, best in pairs if best]:
            centred = (logs := np.log(points)) - logs.mean(0)
            gram += centred[:, :2].T @ centred[:, :2]
            moments += centred[:, :2].T @ centred[:, 2]
    by_steps, by_batch = np.linalg.solve(gram, moments).round(3).tolist()
    return by_steps, by_batch


class Swept(BaseModel):
    """What `train` reads of a sweep's results."""

    setup: Mapping[str, Any]
    rule: Rule | None


def read_sweep(path: Path) -> tuple[Rule, Mapping[str, Any]]:
    """The rule and the setup, from a sweep's folder or its `results.json`."""
    file = path / "results.json" if path.is_dir() else path
    try:
        swept = Swept.model_validate_json(file.read_bytes())
    except (FileNotFoundError, ValidationError):
        raise UsageError(f"{path} holds no finished sweep; run `modspec sweep` first") from None
    if swept.rule is None:
        raise UsageError(f"every rate diverged in {path}; sweep lower rates")
    return swept.rule, swept.setup
