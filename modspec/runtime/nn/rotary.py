"""Rotary positions (arXiv 2104.09864), and the ways to stretch them over a longer context."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .cache import NO_CACHE, CacheScope
from .padding import lined_up
from .positions import positions_of


class Stretch(NamedTuple):
    """Slows by `factor` the pairs of channels that turn under `slow` times in `context` positions.

    Those that turn over `fast` times stay as they are. Llama 3 blends the rest by their turns, and
    YaRN (arXiv 2309.00071) by their number. Without a `context`, all are slowed.
    """

    factor: float = 1.0
    context: int = 0
    slow: float = 1.0
    fast: float = 4.0
    yarn: bool = False

    def applied(self, frequencies: Tensor, base: float) -> Tensor:
        if self.factor == 1 or not self.context:
            return frequencies / self.factor
        if self.yarn:
            count = len(frequencies)
            first, last = (
                count * math.log(self.context / (2 * math.pi * turns)) / math.log(base)
                for turns in (self.fast, self.slow)
            )
            first, last = max(math.floor(first), 0), min(math.ceil(last), 2 * count - 1)
            numbers = torch.arange(count, dtype=frequencies.dtype, device=frequencies.device)
            slowed = (numbers - first) / (last - first or 1e-3)
        else:
            turns = frequencies * (self.context / (2 * math.pi))
            slowed = (self.fast - turns) / (self.fast - self.slow)
        return frequencies.lerp(frequencies / self.factor, slowed.clamp(0, 1))

    @property
    def gain(self) -> float:
        return 1 + 0.1 * math.log(self.factor) if self.yarn else 1.0


_UNSTRETCHED = Stretch()


def rope(
    x: Tensor,
    ids: Tensor | None = None,
    mask: Tensor | None = None,
    documents: Tensor | None = None,
    cache: CacheScope = NO_CACHE,
    base: float = 10000,
    channels: int | None = None,
    stretch: Stretch = _UNSTRETCHED,
    interleaved: bool = False,
    clockwise: bool = False,
) -> Tensor:
    """Of the first `channels`, turn i with i + channels/2 by position · base^(-2i/channels)."""
    if channels is not None and channels < x.shape[-1]:
        settings = base, None, stretch, interleaved, clockwise
        turned = rope(x[..., :channels], ids, mask, documents, cache, *settings)
        return torch.cat([turned, x[..., channels:]], -1)
    if interleaved:
        halves = torch.unflatten(x, -1, (-1, 2)).mT.flatten(-2)
        turned = rope(halves, ids, mask, documents, cache, base, None, stretch, False, clockwise)
        return torch.unflatten(turned, -1, (2, -1)).mT.flatten(-2)

    def in_order() -> Tensor:
        positions = torch.arange(cache.start, cache.start + x.shape[-2], device=x.device)
        return _rotations(x, positions[:, None], base, stretch)

    if ids is None and mask is None and documents is None:
        table = cache.shared((base, stretch, x.shape[-2:], x.dtype, x.device), in_order)
    elif ids is None and cache is NO_CACHE:  # Looking rows up costs less than their sines.
        positions = positions_of(x.shape[-2], mask, documents, cache, x.device)
        rows = F.embedding(lined_up(positions, x)[..., 0], in_order().transpose(0, 1).flatten(1))
        table = torch.unflatten(rows, -1, (2, -1)).movedim(-2, 0)
    else:
        positions = positions_of(x.shape[-2], mask, None, cache, x.device) if ids is None else ids
        table = _rotations(x, lined_up(positions, x), base, stretch)
    cos, sin = table.unbind()
    a, b = x.chunk(2, -1)
    return torch.addcmul(x * cos, torch.cat([b, a], -1), -sin if clockwise else sin)


def _rotations(x: Tensor, positions: Tensor, base: float, stretch: Stretch) -> Tensor:
    """The cosine and the sine of each channel's angle, which is negative in the first half."""
    # No table is kept: a buffer would hold garbage after `to_empty`, and be rounded by `half`.
    dtype, half = torch.promote_types(x.dtype, torch.float32), x.shape[-1] // 2
    frequencies = base ** (torch.arange(half, dtype=dtype, device=x.device) / -half)
    if stretch.factor != 1:
        frequencies = stretch.applied(frequencies, base)
    angles = positions * torch.cat([-frequencies, frequencies])
    # Stacking makes torch.compile work the table out once, and not again for every head.
    table = torch.stack([angles.cos(), angles.sin()])
    return (table * stretch.gain if stretch.yarn else table).to(x.dtype)
