"""Rescaling that neither overflows nor underflows, and that leaves zeros as they are."""

import torch
from torch import Tensor

from ..devices import tuning_for

_FEW = 2**16  # Up to here two more calls cost more than a copy.


def divisor(size: Tensor) -> Tensor:
    """`size`, with infinity in place of zero, so that dividing by it gives zero and not NaN.

    Subnormal numbers count as zero: some processors flush them, and momentum gets stuck on them.
    """
    return torch.threshold(size, torch.finfo(size.dtype).tiny, torch.inf)


def peaks(x: Tensor, dim: int | tuple[int, ...]) -> Tensor:
    """The largest magnitudes along `dim`."""
    if tuning_for(x.device).fused_reductions:
        largest: Tensor = torch.linalg.vector_norm(x, torch.inf, dim, keepdim=True)
        return largest
    if x.numel() <= _FEW:
        return x.abs().amax(dim, keepdim=True)
    return torch.maximum(x.amax(dim, keepdim=True), x.amin(dim, keepdim=True).neg_())


def divide_by_peak_(x: Tensor, dim: int | tuple[int, ...]) -> Tensor:
    """Bring the largest entry along `dim` to 1, after which squares are safe to take."""
    return x.div_(divisor(peaks(x, dim)))


def norms(x: Tensor, dim: int | tuple[int, ...]) -> Tensor:
    """Euclidean lengths along `dim`, in float32 or better."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    if dim == -2 and not tuning_for(x.device).fused_reductions:
        return (x * x).sum(dim, keepdim=True).sqrt_()
    # bfloat16 has float32's range, and a CPU would first convert all of `x`.
    total = x.dtype if x.dtype == torch.bfloat16 else dtype
    found: Tensor = torch.linalg.vector_norm(x, dim=dim, keepdim=True, dtype=total)
    return found.to(dtype)


def lengths(x: Tensor, dim: int | tuple[int, ...]) -> Tensor:
    """`norms`, fit to divide by."""
    return divisor(norms(x, dim))


def root_average_(rms: Tensor, values: Tensor, share: Tensor | float) -> Tensor:
    """Move a running RMS's square by `share` of the way to that of `values`, squaring neither."""
    return rms.mul_((1 - share) ** 0.5).hypot_(values * share**0.5)


def unit_rows_(x: Tensor) -> Tensor:
    return divide_by_peak_(x, -1).div_(lengths(x, -1))


def plus_identity_(matrices: Tensor, multiple: Tensor | float, alpha: float = 1) -> Tensor:
    matrices.diagonal(dim1=1, dim2=2).add_(multiple, alpha=alpha)
    return matrices
