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
) -> list[Weight]:
    """The copies of a weight inside repeats, with one scale for all or one for each."""
    keys = [pattern.format(*index) for index in itertools.product(*indices)]
    scales = scale if isinstance(scale, Sequence) else [scale] * len(keys)
    return [Weight(key, shape, norm, each, bound) for key, each in zip(keys, scales, strict=True)]
