"""Shrinks a matrix's few largest singular values, so that fewer quintics reach all the rest.

A gradient's singular values fall about as 1/k, so the first few dozen account for most of their
range. A random sketch Z = Ω·xxᵀ spans their directions, and x is multiplied by

    I - (1 - c)·Zᵀ(ZZᵀ + μ)⁻¹Z.

That is about c = 1/√(2·side) on singular values well above their RMS, and 1 on those below. It is
positive definite whatever the sketch finds, and the bound on the norm is taken afterwards.
"""

import functools
import math

import torch
from torch import Tensor

from .working_norm import WORKING_NORM

_THRESHOLD = 2  # Damping sets in at this multiple of the mean squared singular value.
_LEAST_THRESHOLD = 1 / 1000  # Of their sum. Below it the sketch holds mostly rounding errors.


def damp_(x: Tensor) -> Tensor:
    """Narrow the range of each spectrum by up to 1/c. `x` has norm `WORKING_NORM`."""
    is_tall = x.shape[1] > x.shape[2]
    wide, tall = (x.mT, x) if is_tall else (x, x.mT)
    count, side, _ = wide.shape
    signs, shift = _constants(side, x.dtype, x.device)
    sketch = torch.bmm(torch.bmm(signs.expand(count, -1, -1), wide), tall).double()
    lower = torch.linalg.cholesky_ex(torch.baddbmm(shift, sketch, sketch.mT)).L
    basis = torch.linalg.solve_triangular(lower, sketch, upper=False).to(x.dtype)
    top = torch.bmm(basis, wide)
    operands = (top.mT, basis) if is_tall else (basis.mT, top)
    return x.baddbmm_(*operands, alpha=1 / math.sqrt(2 * side) - 1)


@functools.cache
def _constants(side: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    """Ω, whose rows are fixed random signs of length 1, and μ·I."""
    rank = min(8 + 8 * round(side / 150), 128)
    bits = torch.randint(2, (rank, side), generator=torch.Generator().manual_seed(0), device="cpu")
    threshold = WORKING_NORM**2 * max(_THRESHOLD / side, _LEAST_THRESHOLD)
    shift = torch.eye(rank, dtype=torch.float64, device=device) * (rank / side * threshold**2)
    return ((2 * bits - 1) / math.sqrt(side)).to(device, dtype), shift
