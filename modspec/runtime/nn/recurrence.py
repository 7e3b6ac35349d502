"""Layers that carry a state through time. A cache holds only that state."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .cache import NO_CACHE, CacheScope
from .operators import NAMESPACE
from .padding import document_starts, lined_up, real_last, zero_padding


def scan(
    values: Tensor,
    logits: Tensor,
    mask: Tensor | None = None,
    documents: Tensor | None = None,
    cache: CacheScope = NO_CACHE,
) -> Tensor:
    """h ← a·h + (1 - a)·value, with a = sigmoid(logit). Time is axis -2."""
    # In half precision, a gate near 1 would be rounded to it.
    dtype = torch.promote_types(values.dtype, torch.float32)
    kept = zero_padding(logits, mask).to(dtype).sigmoid()
    if mask is not None:
        kept = kept.where(lined_up(mask.bool(), kept), 1)
    added = (1 - kept) * zero_padding(values, mask)
    if documents is not None:
        kept = zero_padding(kept, ~document_starts(documents))
    if (earlier := cache.latest()) is not None:
        added = added + F.pad(
            kept[..., :1, :] * earlier[..., None, :], (0, 0, 0, kept.shape[-2] - 1)
        )
    states: Tensor = _linear_scan(kept, added)
    cache.extended([states], None, reach=1, is_small=False)
    return states.to(values.dtype)


@torch.library.custom_op(f"{NAMESPACE}::linear_scan", mutates_args=())
def _linear_scan(kept: Tensor, added: Tensor) -> Tensor:
    """h ← kept·h + added, in chunks of √time: first within all chunks at once, then across them."""
    length = added.shape[-2]
    size = max(1, math.isqrt(length))
    whole = length - length % size
    states = added.clone(memory_format=torch.contiguous_format)
    chunks, gates = (torch.unflatten(x[..., :whole, :], -2, (-1, size)) for x in (states, kept))
    _in_turn_(chunks, gates)
    carried = gates.cumprod(-2)
    _in_turn_(chunks[..., -1, :], carried[..., -1, :])
    chunks[..., 1:, :-1, :].addcmul_(carried[..., 1:, :-1, :], chunks[..., :-1, -1:, :])
    _in_turn_(states[..., whole - 1 :, :], kept[..., whole - 1 :, :])
    return states


def _in_turn_(states: Tensor, kept: Tensor) -> None:
    each = states.unbind(-2)
    for before, state, gate in zip(each, each[1:], kept.unbind(-2)[1:], strict=False):
        state.addcmul_(gate, before)


@_linear_scan.register_fake
def _(kept: Tensor, added: Tensor) -> Tensor:
    return added.new_empty(added.shape)


def _save(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0], output)


def _scan_backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
    """The same recurrence, from the last position to the first."""
    kept, states = context.saved_tensors
    by_added = _linear_scan(kept.flip(-2).roll(1, -2), gradient.flip(-2)).flip(-2)
    return by_added * F.pad(states, (0, 0, 1, -1)), by_added


_linear_scan.register_autograd(_scan_backward, setup_context=_save)


class GRU(nn.GRU):
    """Over [batch, time, channels]. It gives the state at each position."""

    def __init__(self, inputs: int, width: int, bias: bool = True) -> None:
        super().__init__(inputs, width, bias=bias, batch_first=True)

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        mask: Tensor | None = None,
        documents: Tensor | None = None,
        cache: CacheScope = NO_CACHE,
    ) -> Tensor:
        leading, earlier = x.shape[:-1], cache.latest()
        x = zero_padding(x, mask).flatten(0, -3)
        first = x.new_zeros(len(x), self.hidden_size) if earlier is None else earlier.flatten(0, -2)
        if documents is not None:
            states = self._restarting(x, first, document_starts(documents).flatten(0, -2))
        elif mask is None:
            states = self._states(x, first)
        else:
            # The real positions go first. Each position then takes the state of the last real one.
            real = mask.bool().flatten(0, -2)
            packed = self._states(x.take_along_dim(real_last(~real)[..., None], 1), first)
            packed = torch.cat([first[:, None].to(packed.dtype), packed], 1)
            states = packed.take_along_dim(real.cumsum(1)[..., None], 1)
        states = states.reshape(*leading, self.hidden_size)
        cache.extended([states], None, reach=1, is_small=False)
        return states

    def _states(self, x: Tensor, first: Tensor) -> Tensor:
        return super().forward(x, first[None].to(x.dtype).contiguous())[0]

    def _restarting(self, x: Tensor, state: Tensor, starts: Tensor) -> Tensor:
        states = []
        for step, is_start in zip(torch.split(x, 1, 1), starts.unbind(1), strict=True):
            states.append(
                state := self._states(step, state.masked_fill(is_start[:, None], 0))[:, 0]
            )
        return torch.stack(states, 1)
