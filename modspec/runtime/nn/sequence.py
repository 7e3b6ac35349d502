"""Layers that mix or count positions in time. Padding changes nothing at the real ones."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .cache import NO_CACHE, CacheScope
from .layers import Conv1d, Embedding
from .padding import lined_up, real_last, zero_padding


def positions_of(
    length: int, mask: Tensor | None, cache: CacheScope, device: torch.device
) -> Tensor:
    """How many real positions come before each of this call's: [time], or with a mask its shape."""
    if mask is None:
        return torch.arange(cache.start, cache.start + length, device=device)
    counts = mask.bool().cumsum(-1)
    if (earlier := cache.latest()) is not None:
        counts = counts + earlier
    cache.extended([counts[..., None]], None, reach=1, is_small=True)
    return (counts - 1).clamp(min=0)


class TimeConv1d(Conv1d):
    """Over [batch, time, channels]."""

    def forward(self, input: Tensor, mask: Tensor | None = None) -> Tensor:
        return super().forward(zero_padding(input, mask).mT).mT


class CausalConv1d(Conv1d):
    """Over [batch, time, channels]. Each output sees its own position and earlier real ones."""

    def forward(
        self, input: Tensor, mask: Tensor | None = None, cache: CacheScope = NO_CACHE
    ) -> Tensor:
        length, reach = input.shape[-2], (self.kernel_size[0] - 1) * self.dilation[0]
        (seen,), seen_mask = cache.extended([zero_padding(input, mask)], mask, reach, is_small=True)
        if seen_mask is None:
            return self._convolved(seen, length, reach)
        # Close the gaps, so that each real position follows the real one before it.
        order = real_last(seen_mask)
        packed = self._convolved(seen.take_along_dim(lined_up(order, seen), -2), length, reach)
        places = order.argsort(-1)[..., order.shape[-1] - length :] - (order.shape[-1] - length)
        return zero_padding(packed.take_along_dim(lined_up(places.clamp(min=0), packed), -2), mask)

    def _convolved(self, x: Tensor, length: int, reach: int) -> Tensor:
        """The outputs at the last `length` positions."""
        x = x[..., -(length + reach) :, :]
        return super().forward(F.pad(x.mT, (length + reach - x.shape[-2], 0))).mT


class Positions(Embedding):
    """One row for each position in time, whatever is there."""

    def forward(
        self, input: Tensor, mask: Tensor | None = None, cache: CacheScope = NO_CACHE
    ) -> Tensor:
        leading = input.shape[:-1] if input.is_floating_point() else input.shape
        stop = cache.start + leading[-1]
        positions = positions_of(leading[-1], mask, cache, input.device)
        if stop > self.num_embeddings and mask is not None:
            stop = int(positions.max()) + 1
        if stop > self.num_embeddings:
            raise ValueError(f"the model has {self.num_embeddings} positions, and was given {stop}")
        if mask is not None:
            positions = lined_up(
                positions, input if input.is_floating_point() else input[..., None]
            )
            positions = positions[..., 0]
        return super().forward(positions).expand(*leading, -1)
