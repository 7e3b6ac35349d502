"""What a rule declares, and the stages that it may take part in."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from ...plan import Weight
from ..settings import Settings

if TYPE_CHECKING:
    from ..step import Step


class Buffer(NamedTuple):
    """One tensor of a weight's state. It starts as zeros."""

    shape: tuple[int, ...] | None = None
    """None for the weight's own shape: it is then sharded like the weight, and is for the `local`
    and `apply` stages. A buffer of a given shape is whole on every rank, and is for `whole`."""


class Rule(ABC):
    """One part of the way from a gradient to an update. A weight follows all that suit it, in turn.

    Each stage gets equal weights stacked on a new first axis, and returns a stack of that shape.
    It should give the same result at every scale of the gradient. It changes its state through
    `step.average_` and `step.root_average_`, which pass over weights that must not move.
    """

    @abstractmethod
    def suits(self, weight: Weight, settings: Settings) -> bool: ...

    def state(self, weight: Weight) -> Mapping[str, Buffer]:
        """By its name in `optimizer.state` and in checkpoints."""
        return {}

    def local(self, step: Step, directions: Tensor) -> Tensor:
        """Entry by entry, on this rank's part. It may overwrite `directions`."""
        return directions

    def whole(self, step: Step, directions: Tensor) -> Tensor:
        """On whole weights, at the rank that owns them. The duality map comes last."""
        return directions

    def apply(self, step: Step, updates: Tensor) -> Tensor:
        """On this rank's part of the duality map's result, whose norm it must not raise."""
        return updates

    def needs_whole(self, weight: Weight) -> bool:
        """Whether `whole` would go wrong on a shard of whole rows."""
        return type(self).whole is not Rule.whole
