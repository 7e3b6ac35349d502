"""What the compiler worked out about each weight."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from .norms import Norm


@dataclass(frozen=True)
class Weight:
    key: str
    """Its name in the model's `state_dict`."""
    shape: tuple[int, ...]
    norm: Norm
    scale: float
    """How far it moves, in its own norm, in a step of modular norm 1. Zero if it is frozen."""
    bound: float | None = None
    """The norm that the optimizer keeps it within."""
    start: float = 1.0
    """What its first value is multiplied by: the norm that it starts at, unless it is a bias."""

    @property
    def radius(self) -> float:
        return self.norm.radius(self.shape)


def repeated(
    pattern: str,
    indices: Sequence[range],
    shape: tuple[int, ...],
    norm: Norm,
    scale: float | Sequence[float],
    bound: float | None = None,
    start: float | Sequence[float] = 1.0,
) -> list[Weight]:
    """The copies of a weight inside repeats, with one scale and start for all or one for each."""
    keys = [pattern.format(*index) for index in itertools.product(*indices)]
    scales, starts = (x if isinstance(x, Sequence) else [x] * len(keys) for x in (scale, start))
    return [
        Weight(key, shape, norm, own_scale, bound, own_start)
        for key, own_scale, own_start in zip(keys, scales, starts, strict=True)
    ]
