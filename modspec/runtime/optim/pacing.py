"""Keeps a step in proportion to the gradients so far, whatever rules it follows.

A duality map has the same length for any gradient but zero. Left alone, it would move a weight at
full speed on the last trace of its momentum. So two running measures of the gradient are kept:

- A weight's gradient is clipped to `_SPIKE` times its usual size, so that one spike neither fills
  the momentum nor makes all later gradients look small.
- A row's update is multiplied by min(1, `_BRAKE` · recent size / usual size)², so that it stops
  when its gradient has died away. An expert that has had no tokens stops at once.

A size is the largest magnitude of an entry, and "usual" is a running RMS. The whole model's are in
a few vectors, so the work takes as many calls for any number of weights.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..devices import upload
from ..linalg.scaling import divisor, root_average_
from .batching import Batch, Slot

_SPIKE = 5.0
_BRAKE = 5.0
_RECENT_SHARE = 1 / 4
_USUAL_STEPS = 1000
_RAMP_STEPS = 600

_OF_WEIGHTS = ("step", "usual_gradient")
_OF_ROWS = ("recent_row_gradient", "usual_row_gradient")


def state_shapes(row_shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
    return dict.fromkeys(_OF_WEIGHTS, ()) | dict.fromkeys(_OF_ROWS, row_shape)


@dataclass
class Pace:
    """One step's vectors over the weights, and for `brakes` over their rows."""

    live: Tensor | None
    """1 for a weight that takes the step, and 0 for one that must not change. None if all do."""
    clips: Tensor
    ramps: Tensor
    brakes: Tensor
    _shares: dict[float, Tensor] = field(default_factory=dict)

    def gradient_share(self, beta: float) -> Tensor:
        """The w for which (1 - w)·m + w·g is a multiple of β·m + (1 - β)·clip·g."""
        if beta not in self._shares:
            admitted = self.clips * (1 - beta)
            share = admitted / (admitted + beta) if beta else torch.ones_like(admitted)
            self._shares[beta] = share if self.live is None else share * self.live
        return self._shares[beta]


class Pacing:
    def __init__(self, batches: Sequence[Batch]) -> None:
        self.slots = [slot for batch in batches for slot in batch.slots]
        self.device = batches[0].device
        is_double = any(batch.dtype == torch.float64 for batch in batches)
        self.dtype = torch.float64 if is_double else torch.float32
        self.weights = _spans(batches, [len(batch.slots) for batch in batches])
        """Where each batch is in a vector over the weights."""
        self.rows = _spans(batches, [len(b.slots) * math.prod(b.row_shape) for b in batches])
        counts = [math.prod(batch.row_shape) for batch in batches for _ in batch.slots]
        self.row_count = sum(counts)
        # `repeat_interleave` would start threads, which hang in a process that has been forked.
        numbers = torch.arange(len(counts), device=self.device)
        self.owners = torch.cat([n.expand(count) for n, count in zip(numbers, counts, strict=True)])
        """The weight that each row belongs to."""
        is_stacked = [bool(getattr(slot.weight.norm, "batch_axes", 0)) for slot in self.slots]
        self._of_experts = None
        if any(is_stacked):
            self._of_experts = self.by_row(upload(is_stacked, torch.bool, self.device))
        self._steps, self._usual = (self.zeros(len(self.slots)) for _ in _OF_WEIGHTS)
        self._recent_rows, self._usual_rows = (self.zeros(self.row_count) for _ in _OF_ROWS)

    def zeros(self, count: int) -> Tensor:
        return torch.zeros(count, dtype=self.dtype, device=self.device)

    def largest_by_weight(self, rows: Tensor) -> Tensor:
        return self.zeros(len(self.slots)).scatter_reduce_(0, self.owners, rows, "amax")

    def state(self) -> Iterator[tuple[Slot, str, Tensor]]:
        """Views of each weight's part of the vectors, with their names."""
        for batch, weights in self.weights.items():
            rows, shape = self.rows[batch], (len(batch.slots), *batch.row_shape)
            stacks = [vector[weights] for vector in (self._steps, self._usual)]
            stacks += [vector[rows].view(shape) for vector in (self._recent_rows, self._usual_rows)]
            for name, stack in zip(_OF_WEIGHTS + _OF_ROWS, stacks, strict=True):
                yield from zip(batch.slots, itertools.repeat(name), stack)

    def advance(self, row_sizes: Tensor, live: Tensor | None) -> Pace:
        """Take in the finite size of each row's gradient."""
        self._steps += 1 if live is None else live
        share = self._steps.clamp(1, _USUAL_STEPS).reciprocal_()
        share = share if live is None else share.mul_(live)

        sizes = self.largest_by_weight(row_sizes)
        ceilings = divisor(self._usual * _SPIKE)
        root_average_(self._usual, torch.minimum(sizes, ceilings), share)
        clips = ceilings.div_(sizes).clamp_(max=1)

        row_sizes = row_sizes * self.by_row(clips)
        recent_share = _RECENT_SHARE if live is None else self.by_row(live * _RECENT_SHARE)
        self._recent_rows.lerp_(row_sizes, recent_share)
        root_average_(self._usual_rows, row_sizes, self.by_row(share))
        brakes = self._recent_rows / divisor(self._usual_rows)
        brakes.mul_(_BRAKE).clamp_(max=1).square_()
        if self._of_experts is not None:
            brakes.masked_fill_(self._of_experts & (row_sizes == 0), 0)
        ramps = ((self._steps - 1) / _RAMP_STEPS).clamp_(0, 1)
        return Pace(live, clips, ramps, brakes)

    def by_row(self, weights: Tensor) -> Tensor:
        return weights.index_select(0, self.owners)


def _spans(batches: Sequence[Batch], lengths: Sequence[int]) -> dict[Batch, slice]:
    ends = itertools.pairwise([0, *itertools.accumulate(lengths)])
    return {batch: slice(*pair) for batch, pair in zip(batches, ends, strict=True)}
