"""Rescaling that neither overflows nor underflows, and that leaves zeros as they are."""

import torch
from torch import Tensor


def divisor(size: Tensor) -> Tensor:
    """`size`, with infinity in place of zero, so that dividing by it gives zero and not NaN.

    Subnormal numbers count as zero: some processors flush them, and momentum gets stuck on them.
    """
    return torch.threshold(size, torch.finfo(size.dtype).tiny, torch.inf)


def peaks(x: Tensor, dim: int | tuple[int, ...]) -> Tensor:
    return torch.maximum(x.amax(dim, keepdim=True), x.amin(dim, keepdim=True).neg_())


def divide_by_peak_(x: Tensor, dim: int | tuple[int, ...]) -> Tensor:
    """Bring the largest entry along `dim` to 1, after which squares are safe to take."""
    return x.div_(divisor(peaks(x, dim)))


def lengths(x: Tensor, dim: int | tuple[int, ...]) -> Tensor:
    """Euclidean lengths along `dim`, fit to divide by."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    return divisor(torch.linalg.vector_norm(x, dim=dim, keepdim=True, dtype=dtype))


def root_average_(rms: Tensor, values: Tensor, share: Tensor | float) -> Tensor:
    """Move a running RMS's square by `share` of the way to that of `values`, squaring neither."""
    return rms.mul_((1 - share) ** 0.5).hypot_(values * share**0.5)


def unit_rows_(x: Tensor) -> Tensor:
    return divide_by_peak_(x, -1).div_(lengths(x, -1))
