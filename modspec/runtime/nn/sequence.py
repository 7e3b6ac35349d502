"""Layers that mix or count positions in time. Padding changes nothing at the real ones."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .cache import NO_CACHE, CacheScope
from .padding import document_numbers, lined_up, real_last, zero_padding
from .positions import positions_of


class TimeConv1d(nn.Conv1d):
    """Over [batch, time, channels]."""

    def forward(
        self, input: Tensor, mask: Tensor | None = None, documents: Tensor | None = None
    ) -> Tensor:
        if documents is not None:
            return _within_documents(self, input, documents, int(self.padding[0]))
        return super().forward(zero_padding(input, mask).mT).mT


def _within_documents(layer: nn.Conv1d, x: Tensor, documents: Tensor, back: int) -> Tensor:
    """A convolution that keeps the length, and starts `back` positions early, tap by tap."""
    numbers, length = document_numbers(documents), x.shape[-2]
    (taps,), (dilation,) = layer.kernel_size, layer.dilation
    margins = (back, (taps - 1) * dilation - back)
    padded, padded_numbers = F.pad(x.mT, margins), F.pad(numbers, margins)
    seen = [
        padded[..., span].where((padded_numbers[..., span] == numbers)[..., None, :], 0)
        for span in (slice(tap * dilation, tap * dilation + length) for tap in range(taps))
    ]
    windows = torch.stack(seen, -1).flatten(-2)
    return F.conv1d(windows, layer.weight, layer.bias, stride=taps, groups=layer.groups).mT


class CausalConv1d(nn.Conv1d):
    """Over [batch, time, channels]. Each output sees its own position and earlier real ones."""

    def forward(
        self,
        input: Tensor,
        mask: Tensor | None = None,
        documents: Tensor | None = None,
        cache: CacheScope = NO_CACHE,
    ) -> Tensor:
        length, reach = input.shape[-2], (self.kernel_size[0] - 1) * self.dilation[0]
        if documents is not None:
            return _within_documents(self, input, documents, reach)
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


class Positions(nn.Embedding):
    """One row for each position in time, whatever is there."""

    def forward(
        self,
        input: Tensor,
        mask: Tensor | None = None,
        documents: Tensor | None = None,
        cache: CacheScope = NO_CACHE,
    ) -> Tensor:
        leading = input.shape[:-1] if input.is_floating_point() else input.shape
        stop = cache.start + leading[-1]
        positions = positions_of(leading[-1], mask, documents, cache, input.device)
        if stop > self.num_embeddings and positions.dim() > 1:
            stop = int(positions.max()) + 1
        if stop > self.num_embeddings:
            raise ValueError(f"the model has {self.num_embeddings} positions, and was given {stop}")
        if positions.dim() > 1:
            positions = lined_up(
                positions, input if input.is_floating_point() else input[..., None]
            )
            positions = positions[..., 0]
        return super().forward(positions).expand(*leading, -1)
