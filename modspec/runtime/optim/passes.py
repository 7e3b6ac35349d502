"""The elementwise passes before and after the duality map, a whole batch at a time."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..linalg.scaling import divisor
from .batching import Batch


@dataclass(frozen=True)
class Settings:
    """The hyperparameters, as they stand for one step."""

    lr: float | Tensor
    momentum: float
    nesterov: bool
    weight_decay: float
    beta2: float
    proceed: Tensor | None
    """False if the step must change nothing; None where the host already knows to go on."""

    def unless_skipped(self, value: float | Tensor, batch: Batch) -> float | Tensor:
        """`value`, or zero in a skipped step."""
        if self.proceed is None:
            return value
        return self.proceed.to(batch.device, batch.dtype) * value


@dataclass(frozen=True)
class Buffers:
    """This rank's part of a batch's tensors."""

    weights: list[Tensor]
    gradients: list[Tensor]
    momenta: list[Tensor]
    rms: list[Tensor]
    """Adam's running RMS of each gradient; empty if the base optimizer is plain momentum."""


def stacked(tensors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    stack = tensors[0].new_empty(len(tensors), *tensors[0].shape, dtype=dtype)
    torch._foreach_copy_(stack.unbind(), list(tensors))
    return stack


def advance(batch: Batch, buffers: Buffers, settings: Settings) -> Tensor:
    """Fold the gradients into the state. Return the base optimizer's directions, stacked."""
    stack = stacked(buffers.gradients, batch.dtype)
    if settings.proceed is not None:
        stack.nan_to_num_(0, 0, 0)
    rms = _advance_rms(stack, batch, buffers, settings) if buffers.rms else None

    # A weighted sum cannot overflow, as `lerp`'s difference can.
    share = settings.unless_skipped(1 - settings.momentum, batch)
    directions = stack.mul_(share).unbind()
    torch._foreach_mul_(buffers.momenta, 1 - share)
    torch._foreach_add_(buffers.momenta, directions)
    if settings.nesterov:
        torch._foreach_add_(directions, buffers.momenta, alpha=settings.momentum)
    else:
        torch._foreach_copy_(directions, buffers.momenta)
    # Adam's bias correction is left out: it scales a whole weight, which the next stage undoes.
    return stack if rms is None else stack.div_(rms).nan_to_num_()


def _advance_rms(gradients: Tensor, batch: Batch, buffers: Buffers, settings: Settings) -> Tensor:
    """Keep the root of Adam's second moment, which cannot overflow, and return it as a divisor.

    There is no ε, so that the direction is the same at every scale of the gradient.
    """
    share = settings.unless_skipped(1 - settings.beta2, batch)
    rms = stacked(buffers.rms, batch.dtype).mul_((1 - share) ** 0.5)
    rms.hypot_(gradients * share**0.5)
    torch._foreach_copy_(buffers.rms, rms.unbind())
    return divisor(rms)


def descend(batch: Batch, buffers: Buffers, updates: Tensor, settings: Settings) -> None:
    """Move the weights against `updates`, a stack of plain norm 1, which is overwritten."""
    updates = updates.to(batch.dtype)
    if settings.weight_decay:
        weights = buffers.weights
        if weights[0].dtype != batch.dtype:
            weights = list(stacked(weights, batch.dtype))
        torch._foreach_add_(updates.unbind(), weights, alpha=settings.weight_decay / batch.radius)
    sizes = batch.step_sizes * settings.unless_skipped(settings.lr, batch)
    updates.mul_(sizes.view(-1, *[1] * len(batch.shape)))
    torch._foreach_sub_(buffers.weights, updates.to(buffers.weights[0].dtype).unbind())
