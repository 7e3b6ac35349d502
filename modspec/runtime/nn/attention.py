"""Heads, rotary positions and attention."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .cache import NO_CACHE, CacheScope
from .padding import lined_up, zero_padding
from .sequence import positions_of


def split_heads(x: Tensor, width: int) -> Tensor:
    """[..., time, heads·width] to [..., heads, time, width]. A rank may hold only some heads."""
    if x.shape[-1] % width:
        raise ValueError(f"{x.shape[-1]} channels are no whole number of heads of width {width}")
    return torch.unflatten(x, -1, (-1, width)).transpose(-3, -2)


def merge_heads(x: Tensor) -> Tensor:
    """[..., heads, time, width] to [..., time, heads·width]."""
    return x.transpose(-3, -2).flatten(-2)


def rope(
    x: Tensor, mask: Tensor | None = None, cache: CacheScope = NO_CACHE, base: float = 10000
) -> Tensor:
    """Rotate channel i with channel i + width/2, by position · base^(-2i/width) radians."""
    # No table is kept: a buffer would hold garbage after `to_empty`, and be rounded by `half`.
    dtype = torch.promote_types(x.dtype, torch.float32)
    half = x.shape[-1] // 2
    frequencies = base ** (torch.arange(half, dtype=dtype, device=x.device) / -half)
    positions = positions_of(x.shape[-2], mask, cache, x.device)
    angles = (positions[:, None] if mask is None else lined_up(positions, x)) * frequencies
    # Stacking makes torch.compile work the table out once, and not again for every head.
    cos, sin = torch.stack([angles.cos(), angles.sin()]).to(x.dtype)
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    *,
    scale: float,
    causal: bool = False,
    window: int = 0,
    group: int = 1,
    cache: CacheScope = NO_CACHE,
) -> Tensor:
    """torch's fused attention, with `group` heads of q for each of k and v.

    `mask` is [batch, keys], and true where a key may be seen. A window counts only those keys.
    """
    if q.shape[-3] != group * k.shape[-3] or k.shape[-3] != v.shape[-3]:
        raise ValueError("q, k and v have been split over ranks in different ways")
    k, v = zero_padding(k, mask), zero_padding(v, mask)
    (k, v), mask = cache.extended((k, v), mask, window or None, is_small=False)
    queries, keys = q.shape[-2], k.shape[-2]
    # `is_causal` lines the first query up with the first key, which is wrong after a cached past.
    if mask is None and not window and (not causal or not cache.start or queries == 1):
        is_causal = causal and not cache.start
        return F.scaled_dot_product_attention(
            q, k, v, is_causal=is_causal, scale=scale, enable_gqa=group > 1
        )

    visible = None if mask is None else lined_up(mask.bool(), k).mT
    if causal or window:
        slots = torch.arange(keys, device=q.device)[None]
        counts = slots if visible is None else visible.cumsum(-1)
        allowed = slots.mT[keys - queries :] >= (slots if causal else 0)
        if window:
            allowed = allowed & ((counts.mT[..., keys - queries :, :] - counts).abs() < window)
        visible = allowed if visible is None else visible & allowed
    assert visible is not None
    # Kernels disagree about a query that sees no key, and some let it see them all.
    is_blind = ~visible.any(-1, keepdim=True)
    mixed = F.scaled_dot_product_attention(
        q, k, v, visible | is_blind, scale=scale, enable_gqa=group > 1
    )
    return mixed.masked_fill(is_blind, 0)
