"""Numbers the positions of a sequence."""

import torch
from torch import Tensor

from .cache import CacheScope
from .padding import document_starts


def positions_of(
    length: int,
    mask: Tensor | None,
    documents: Tensor | None,
    cache: CacheScope,
    device: torch.device,
) -> Tensor:
    """How many real positions of its document come before each: [time], or else [batch, time]."""
    if mask is None:
        counts = torch.arange(cache.start, cache.start + length, device=device)
        if documents is None:
            return counts
        return counts - (counts * document_starts(documents)).cummax(-1).values
    counts = mask.bool().cumsum(-1)
    if (earlier := cache.latest()) is not None:
        counts = counts + earlier
    cache.extended([counts[..., None]], None, reach=1, is_small=True)
    return (counts - 1).clamp(min=0)
