"""The pass after a step that brings each weight with a `bound` back within it."""

import torch
from torch import Tensor

from ..distributed.exchange import transform_on_owners
from ..distributed.layout import local
from ..linalg.bounds import Confinement, retractions_after
from .batching import Batch, Round
from .passes import Settings, stacked

_LONGEST_UPDATE = 1.02
# What a rate that the host cannot read is taken to move a weight by, as a share of its bound.
_UNSEEN_STEP = 0.5


def enforce(work: Round, settings: Settings, *, manifold: bool) -> None:
    def confined(batch: Batch, stack: Tensor) -> Tensor:
        assert batch.limits is not None
        reaches = batch.limits + batch.step_sizes * (_LONGEST_UPDATE * settings.lr)
        limits, dtype = batch.limits, batch.parameters[0].dtype
        if dtype != batch.dtype:  # Leave room for rounding to half precision.
            limits = limits * (1 - torch.finfo(dtype).eps)
        step = _UNSEEN_STEP if isinstance(settings.lr, Tensor) else settings.lr * batch.agility
        confinement = Confinement(limits, reaches, retractions_after(step) if manifold else 0)
        return batch.norm.confine_stack_(stack, confinement)

    weights = {b: [local(p) for p in b.parameters] for owned in work.owned for b in owned}
    stacks = [[stacked(weights[b], b.dtype) for b in owned] for owned in work.owned]
    for owned, results in zip(work.owned, transform_on_owners(work, stacks, confined), strict=True):
        for batch, result in zip(owned, results, strict=True):
            if isinstance(rate := settings.unless_skipped(settings.lr, batch), Tensor):
                result = result.where(
                    rate.to(batch.device) > 0, stacked(weights[batch], batch.dtype)
                )
            torch._foreach_copy_(weights[batch], result.unbind())
