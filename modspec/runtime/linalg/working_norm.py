"""Brings matrices of any scale to one size and type, in as few passes as the device allows."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .scaling import divisor, lengths, norms, peaks

WORKING_NORM = 128.0
"""The Frobenius norm at which a matrix's Gram matrix stays under float16's largest number, and,
unlike at norm 1, clear of its subnormal ones."""
_FLOAT16_PEAK = 2.0**14  # Leaves the most room below for short rows.

Balance = Callable[[Tensor], Tensor]
"""From the RMS of each row of a tall matrix, or column of a wide one, to a factor for it."""
SafeNorms = Callable[[Tensor, int], Tensor | None]
"""A stack's lengths along an axis, in float64 and one pass; None if it cannot take that stack."""


def to_working_norm(
    stack: Tensor, dtype: torch.dtype, balance: Balance | None, safe_norms: SafeNorms | None
) -> Tensor:
    """Each matrix balanced, at `WORKING_NORM`, and in `dtype`. Spoils `stack`."""
    axis = -2 if balance and stack.shape[1] < stack.shape[2] else -1
    to_rms = 1 / math.sqrt(stack.shape[axis])
    # A GPU converts as it multiplies. A CPU would make a copy first.
    x = torch.empty_like(stack, dtype=dtype) if dtype == torch.float16 else stack
    if safe_norms and (sizes := safe_norms(stack, axis)) is not None:
        factors = _factors(sizes, balance((sizes * to_rms).float()) if balance else None)
        return torch.mul(stack, factors.float().nan_to_num_(posinf=0), out=x).to(dtype)

    unit = divisor(peaks(stack, (1, 2)))
    unit = unit / _FLOAT16_PEAK if dtype == torch.float16 else unit
    sizes = norms(torch.div(stack, unit, out=x), axis)
    weights = balance(sizes * unit.nan_to_num_(posinf=0).mul_(to_rms)) if balance else None
    return x.mul_(_factors(sizes, weights)).to(dtype)


def _factors(sizes: Tensor, weights: Tensor | None) -> Tensor:
    """For rows or columns of these lengths, the multiple of `weights` that gives the norm."""
    if weights is None:
        return WORKING_NORM / lengths(sizes, (1, 2))
    return weights * (WORKING_NORM / lengths(sizes * weights, (1, 2)))
