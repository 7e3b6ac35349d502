"""One batch's view of one step, which is what a rule is given."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ..distributed.layout import local, part_for
from ..linalg.polar import Method
from ..linalg.scaling import root_average_
from .batching import Batch, Slot
from .pacing import Pace
from .settings import Settings


def stacked(tensors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    stack = tensors[0].new_empty(len(tensors), *tensors[0].shape, dtype=dtype)
    torch._foreach_copy_(stack.unbind(), list(tensors))
    return stack


class Gradients:
    """This rank's part of a batch's gradients, as they are given. An absent one is zeros."""

    def __init__(self, batch: Batch) -> None:
        self.parts = [_part(slot) for slot in batch.slots]
        self._batch = batch

    @cached_property
    def stack(self) -> Tensor:
        """For reading only. It is kept until `release`."""
        first, *others = self.parts
        if not others and first.dtype == self._batch.dtype and first.is_contiguous():
            return first[None]
        return stacked(self.parts, self._batch.dtype)

    def where(self, live: Tensor) -> Tensor:
        """`stack`, with zeros for each weight that is not `live`."""
        batch, is_live = self._batch, live > 0
        if not batch.is_large or any(part.dtype != batch.dtype for part in self.parts):
            return self.stack.where(is_live, 0)
        stack = self.parts[0].new_empty(len(self.parts), *self.parts[0].shape)
        zero = stack.new_zeros(())
        for condition, part, place in zip(is_live, self.parts, stack, strict=True):
            torch.where(condition, part, zero, out=place)
        return stack

    def halve(self) -> None:
        self.parts = [part / 2 for part in self.parts]
        self.release()

    def release(self) -> None:
        vars(self).pop("stack", None)


def _part(slot: Slot) -> Tensor:
    gradient = slot.parameter.grad
    if gradient is None:
        part = local(slot.parameter)
        return part.new_zeros(()).expand_as(part)
    dense = gradient.to_dense() if gradient.is_sparse else gradient
    return part_for(slot.parameter, slot.layout, dense)


@dataclass
class Step:
    batch: Batch
    settings: Settings
    state: Mapping[str, Tensor]
    """Each declared buffer, for all the batch's weights in one stack."""
    method: Method
    given: Gradients
    pace: Pace
    span: slice
    """Where the batch is in the vectors of `pace`."""

    @property
    def weights(self) -> list[Tensor]:
        return [local(parameter) for parameter in self.batch.parameters]

    @cached_property
    def unclipped(self) -> Tensor:
        """For the local stage: the gradients, all finite. A rule must not change them."""
        if self.live is None:
            return self.given.stack
        gradients = self.given.where(self.live)
        self.given.release()
        return gradients

    @cached_property
    def gradients(self) -> Tensor:
        """The same with spikes clipped, at the cost of a pass."""
        return self.unclipped * self.each(self.pace.clips)

    @cached_property
    def live(self) -> Tensor | None:
        """0 for a weight that must not change, and 1 for the others. None if there is none."""
        return None if self.pace.live is None else self.each(self.pace.live)

    @cached_property
    def ramp(self) -> Tensor:
        """For each weight: 0 at its first step, rising to 1 as long averages become reliable."""
        return self.each(self.pace.ramps)

    def each(self, vector: Tensor) -> Tensor:
        """From a vector over all weights, this batch's entries, to broadcast over its stacks."""
        batch = self.batch
        return vector[self.span].view(batch.each_shape).to(batch.device, batch.dtype)

    def gradient_share(self, beta: float) -> Tensor:
        """How far to move an average towards `unclipped`, which then counts as if clipped."""
        return self.each(self.pace.gradient_share(beta))

    def average_(self, name: str, values: Tensor, beta: float) -> Tensor:
        """buffer ← β·buffer + (1 - β)·values"""
        return self.state[name].lerp_(values, self._share(1 - beta, values))

    def root_average_(self, name: str, values: Tensor, beta: float) -> Tensor:
        """buffer² ← β·buffer² + (1 - β)·values², with no overflow."""
        return root_average_(self.state[name], values, self._share(1 - beta, values))

    def release_gradients(self) -> None:
        for name in ("unclipped", "gradients"):
            vars(self).pop(name, None)
        self.given.release()

    def _share(self, share: float, values: Tensor) -> Tensor | float:
        return share if self.live is None else self.live.view(-1, *[1] * (values.dim() - 1)) * share
