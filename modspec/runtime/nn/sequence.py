"""Layers that depend on the position in time, and so take a cache."""

from torch import Tensor, nn

from .cache import Cache
from .layers import Conv1d, Embedding


class CausalConv1d(Conv1d):
    """Over [batch, time, channels]. Each output sees its own position and earlier ones."""

    def forward(self, input: Tensor, cache: Cache | None = None) -> Tensor:
        needed = input.shape[-2] + (self.kernel_size[0] - 1) * self.dilation[0]
        seen = cache.extended(input, axis=-2)[..., -needed:, :] if cache else input
        return super().forward(nn.functional.pad(seen.mT, (needed - seen.shape[-2], 0))).mT


class Positions(Embedding):
    """One row for each position in time, whatever is there."""

    def forward(self, input: Tensor, cache: Cache | None = None) -> Tensor:
        leading = input.shape[:-1] if input.is_floating_point() else input.shape
        start = cache.start if cache else 0
        stop = start + leading[-1]
        if stop > self.num_embeddings:
            raise ValueError(f"the model has {self.num_embeddings} positions, and was given {stop}")
        return self.weight[start:stop].expand(*leading, -1)
