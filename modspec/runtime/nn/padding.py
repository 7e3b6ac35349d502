"""Masks, which are [batch, time] and true where a position is real."""

import torch
from torch import Tensor


def lined_up(per_position: Tensor, x: Tensor) -> Tensor:
    """From [batch, time], a view that broadcasts over `x` of [batch, ..., time, channels]."""
    *batch, time = per_position.shape
    return per_position.reshape(*batch, *[1] * (x.dim() - len(batch) - 2), time, 1)


def zero_padding(x: Tensor, mask: Tensor | None) -> Tensor:
    """Even a NaN at a padded position then has no effect."""
    return x if mask is None else torch.where(lined_up(mask.bool(), x), x, 0)


def masked_mean(x: Tensor, mask: Tensor | None) -> Tensor:
    """The mean over the times that `mask` keeps, or zero if it keeps none."""
    if mask is None:
        return x.mean(-2)
    return zero_padding(x, mask).sum(-2) / lined_up(mask.bool(), x).sum(-2).clamp(min=1)


def real_last(mask: Tensor) -> Tensor:
    """The order of the positions that puts the padding first, and keeps the rest in turn."""
    return mask.bool().to(torch.uint8).argsort(dim=-1, stable=True)


def select(x: Tensor, index: int, mask: Tensor) -> Tensor:
    """The real position of that number, or zeros for a sequence that has too few."""
    real = mask.bool()
    counts = real.cumsum(-1)
    number = index + 1 + (counts[..., -1:] if index < 0 else 0)
    return zero_padding(x, real & (counts == number)).sum(-2)


def document_starts(documents: Tensor) -> Tensor:
    """Where a document begins, given each position's document number."""
    return documents.diff(prepend=documents[..., :1] - 1) != 0


def document_numbers(documents: Tensor) -> Tensor:
    """Numbered from 1, so that two documents never share a number."""
    return document_starts(documents).cumsum(-1)
