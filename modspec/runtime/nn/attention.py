"""Heads and attention."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .cache import NO_CACHE, CacheScope
from .padding import document_numbers, lined_up, real_last, zero_padding

_BLOCK = 64  # Of queries, in attention with a window.


def split_heads(x: Tensor, width: int) -> Tensor:
    """[..., time, heads·width] to [..., heads, time, width]. A rank may hold only some heads."""
    if x.shape[-1] % width:
        raise ValueError(f"{x.shape[-1]} channels are no whole number of heads of width {width}")
    return torch.unflatten(x, -1, (-1, width)).transpose(-3, -2)


def merge_heads(x: Tensor) -> Tensor:
    """[..., heads, time, width] to [..., time, heads·width]."""
    return x.transpose(-3, -2).flatten(-2)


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
    dropout: float = 0.0,
    documents: Tensor | None = None,
    pairs: Tensor | None = None,
    bias: Tensor | None = None,
    cache: CacheScope = NO_CACHE,
) -> Tensor:
    """torch's fused attention, with `group` heads of q for each of k and v.

    `mask` is [batch, keys], and true where a key may be seen. A window counts only those keys.
    `pairs` is [batch, queries, keys], and says the same of each pair. `bias` has one more axis, of
    one channel or one for each head, and is added to the logits.
    """
    if q.shape[-3] != group * k.shape[-3] or k.shape[-3] != v.shape[-3]:
        raise ValueError("q, k and v have been split over ranks in different ways")
    k, v = zero_padding(k, mask), zero_padding(v, mask)
    (k, v), mask = cache.extended((k, v), mask, window or None, is_small=False)
    queries, fused = q.shape[-2], _Fused(scale, dropout)
    if documents is not None:
        numbers = document_numbers(documents)
        is_same = numbers[..., :, None] == numbers[..., None, :]
        pairs = is_same if pairs is None else is_same & pairs.bool()
    if pairs is None and bias is None:
        # `is_causal` lines the first query up with the first key, which is wrong after a past.
        if mask is None and not window and (not causal or not cache.start or queries == 1):
            return fused(q, k, v, is_causal=causal and not cache.start)
        if mask is None and causal and window and queries == 1:
            return fused(q, k[..., -window:, :], v[..., -window:, :])
        # An exported graph serves every length, so it cannot choose by one.
        if window and not torch.compiler.is_exporting() and queries > 2 * (window + _BLOCK):
            return _banded(fused, q, k, v, mask, window - 1, 0 if causal else window - 1)

    visible = _visible(q, k, mask, pairs, causal, window)
    if visible is None:
        assert bias is not None
        return fused(q, k, v, _over_heads(bias, q).to(q.dtype))
    # Kernels disagree about a query that sees no key, and some let it see them all.
    is_blind = ~visible.any(-1, keepdim=True)
    visible = visible | is_blind
    if bias is not None:
        visible = _over_heads(bias, q).to(q.dtype).where(visible, -torch.inf)
    mixed = fused(q, k, v, visible)
    # If only padding hides keys, such a query's values are all zeros already.
    return mixed.masked_fill(is_blind, 0) if causal or window or pairs is not None else mixed


def _visible(
    q: Tensor, k: Tensor, mask: Tensor | None, pairs: Tensor | None, causal: bool, window: int
) -> Tensor | None:
    """Which keys each query sees, or None for all."""
    queries, keys = q.shape[-2], k.shape[-2]
    visible = None if mask is None else lined_up(mask.bool(), k).mT
    if causal or window:
        slots = torch.arange(keys, device=q.device)[None]
        counts = slots if visible is None else visible.cumsum(-1)
        allowed = slots.mT[keys - queries :] >= (slots if causal else 0)
        if window:
            allowed = allowed & ((counts.mT[..., keys - queries :, :] - counts).abs() < window)
        visible = allowed if visible is None else visible & allowed
    if pairs is not None:
        pairs = _over_heads(pairs.bool()[..., None], q)
        visible = pairs if visible is None else visible & pairs
    return visible


def _over_heads(pairs: Tensor, q: Tensor) -> Tensor:
    """From [batch, queries, keys, heads or 1], the layout of the logits."""
    return pairs.movedim(-1, -3) if pairs.dim() == q.dim() else pairs[..., 0]


class _Fused:
    def __init__(self, scale: float, dropout: float) -> None:
        self._scale, self._dropout = scale, dropout

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        visible: Tensor | None = None,
        *,
        is_causal: bool = False,
    ) -> Tensor:
        """The fast kernels take just four axes, and on CUDA either grouped heads or a mask."""
        leading = q.shape[:-1]
        if visible is not None:
            k, v = _for_each_head(k, q), _for_each_head(v, q)
            if visible.dim() > 2:
                visible = _four_axes(visible.expand(*leading[:-2], *visible.shape[-3:]))
        mixed = self.kernel(_four_axes(q), _four_axes(k), _four_axes(v), visible, is_causal)
        return mixed.reshape(*leading, v.shape[-1])

    def kernel(
        self, q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, is_causal: bool = False
    ) -> Tensor:
        is_grouped = bool(q.shape[1] != k.shape[1])
        return F.scaled_dot_product_attention(
            q, k, v, visible, self._dropout, is_causal, scale=self._scale, enable_gqa=is_grouped
        )


def _four_axes(x: Tensor) -> Tensor:
    return x[:, None] if x.dim() == 3 else x.flatten(0, -4)


def _for_each_head(x: Tensor, q: Tensor) -> Tensor:
    return x if x.shape[-3] == q.shape[-3] else x.repeat_interleave(q.shape[-3] // x.shape[-3], -3)


def _banded(
    fused: _Fused, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, back: int, ahead: int
) -> Tensor:
    """Each block of queries meets only the keys near it, so time and memory are linear."""
    keys = k.shape[-2]
    past, spare = keys - q.shape[-2], -keys % _BLOCK
    q, k, v = F.pad(q, (0, 0, past, 0)), _for_each_head(k, q), _for_each_head(v, q)
    real = torch.ones(keys, 1, dtype=torch.bool, device=q.device)
    if mask is not None:  # With the gaps closed, a window is a run of positions again.
        order = lined_up(real_last(mask), q)
        q, k, v, real = (x.take_along_dim(order, -2) for x in (q, k, v, lined_up(mask.bool(), q)))

    span = back + _BLOCK + ahead
    k, v, real = (
        F.pad(x, (0, 0, back, ahead + spare)).unfold(-2, span, _BLOCK).mT for x in (k, v, real)
    )
    slots = torch.arange(span, device=q.device)
    offsets = slots - slots[:_BLOCK, None] - back
    # A padded query sees itself, so that none sees nothing.
    visible = (real.mT & (offsets >= -back) & (offsets <= ahead)) | (offsets == 0)
    blocks = torch.unflatten(F.pad(q, (0, 0, 0, spare)), -2, (-1, _BLOCK))
    if mask is None:  # One copy serves every sequence and head.
        blocks, k, v = (x.flatten(0, -4) for x in (blocks, k, v))
        mixed = fused.kernel(blocks, k, v, visible[None])
    else:
        mixed = fused(blocks, k, v, visible)
    mixed = mixed.reshape(*q.shape[:-2], -1, v.shape[-1])[..., :keys, :]
    return (mixed if mask is None else mixed.take_along_dim(order.argsort(-2), -2))[..., past:, :]
