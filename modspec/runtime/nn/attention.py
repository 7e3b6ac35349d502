"""Heads, rotary positions and attention."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .cache import Cache


def split_heads(x: Tensor, heads: int) -> Tensor:
    """[..., time, heads·width] to [..., heads, time, width]."""
    return torch.unflatten(x, -1, (heads, -1)).transpose(-3, -2)


def merge_heads(x: Tensor) -> Tensor:
    """[..., heads, time, width] to [..., time, heads·width]."""
    return x.transpose(-3, -2).flatten(-2)


def rope(x: Tensor, base: float = 10000, cache: Cache | None = None) -> Tensor:
    """Rotate channel i with channel i + width/2, by position · base^(-2i/width) radians."""
    # No table is kept: a buffer would hold garbage after `to_empty`, and be rounded by `half`.
    dtype = torch.promote_types(x.dtype, torch.float32)
    half = x.shape[-1] // 2
    frequencies = base ** (torch.arange(half, dtype=dtype, device=x.device) / -half)
    start = cache.start if cache else 0
    angles = (
        torch.arange(start, start + x.shape[-2], dtype=dtype, device=x.device)[:, None]
        * frequencies
    )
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
    cache: Cache | None = None,
) -> Tensor:
    """torch's fused attention. `mask` is [batch, keys], and true where a key may be seen."""
    if cache:
        k, v = cache.extended(k, axis=-2), cache.extended(v, axis=-2)
        mask = None if mask is None else cache.extended(mask, axis=-1)
    queries, keys = q.shape[-2], k.shape[-2]
    # `is_causal` lines the first query up with the first key, which is wrong after a cached past.
    fused_causal = causal and mask is None and not window and not (cache and cache.start)
    visible = None
    if window or (causal and not fused_causal):
        positions = torch.arange(keys, device=q.device)
        behind = positions[keys - queries :, None] - positions
        visible = behind >= 0 if causal else behind > -window
        visible = visible & (behind < window) if window else visible
    if mask is not None:
        kept = mask.bool().reshape(*mask.shape[:-1], *[1] * (q.dim() - mask.dim()), keys)
        visible = kept if visible is None else visible & kept
    grouped = q.dim() > 3 and bool(q.shape[-3] != k.shape[-3])
    return F.scaled_dot_product_attention(
        q, k, v, visible, is_causal=fused_causal, scale=scale, enable_gqa=grouped
    )
