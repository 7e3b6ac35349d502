"""The pass after a step that brings each weight with a `bound` back within it."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from ..distributed.exchange import Job, transform_on_owners
from ..distributed.layout import Layout
from ..linalg.bounds import Confinement, retractions_after
from .step import Step, stacked

_LONGEST_UPDATE = 1.02
# What a rate that the host cannot read is taken to move a weight by, as a share of its bound.
_UNSEEN_STEP = 0.5


def needs_enforcing(step: Step) -> bool:
    return step.batch.is_bounded and (isinstance(step.settings.lr, Tensor) or step.settings.lr > 0)


def enforce(layout: Layout, steps: Sequence[Sequence[Step]], limits: Tensor, moves: Tensor) -> None:
    """`limits` and `moves` have each weight's largest plain norm, and that of its update."""

    def job(step: Step) -> Job:
        confine = functools.partial(_confined, step, step.each(limits), step.each(moves))
        return Job(stacked(step.weights, step.batch.dtype), step.batch.shape, confine)

    jobs = [[job(step) for step in owned] for owned in steps]
    for owned, results in zip(steps, transform_on_owners(layout, jobs), strict=True):
        for step, result in zip(owned, results, strict=True):
            if step.live is not None or isinstance(step.settings.lr, Tensor):
                result = result.where(step.each(moves) > 0, stacked(step.weights, result.dtype))
            torch._foreach_copy_(step.weights, result.unbind())


def _confined(step: Step, limits: Tensor, moves: Tensor, stack: Tensor) -> Tensor:
    batch, lr = step.batch, step.settings.lr
    reaches = limits + _LONGEST_UPDATE * moves
    if (dtype := batch.parameters[0].dtype) != batch.dtype:  # Leave room for rounding.
        limits = limits * (1 - torch.finfo(dtype).eps)
    retractions = 0
    if step.settings.constraint == "manifold":
        share = max(slot.weight.scale / (slot.weight.bound or 1) for slot in batch.slots)
        retractions = retractions_after(_UNSEEN_STEP if isinstance(lr, Tensor) else lr * share)
    confinement = Confinement(limits.flatten(), reaches.flatten(), retractions)
    return batch.norm.confine_stack_(stack, confinement)
