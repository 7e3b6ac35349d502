"""The polar factor from a few Cholesky factorisations, at half the quintics' arithmetic.

For x with Gram matrix G, the result is (c·I + Σ residue·(G + pole·I)⁻¹)·x. Nearly all the work is
in batched products, which skip the blocks that are zero or that mirror others.
"""

import math

import torch
from torch import Tensor

from .coefficients import Rational
from .newton_schulz import on_short_side
from .panels import mirror_, panel_gram, panels
from .scaling import lengths

_LAPACK_SIDE = 32  # Above this, batched products beat LAPACK's matrix-by-matrix loop.


class Scratch:
    """One buffer, kept between steps, since large fresh ones cost page faults on a CPU."""

    def __init__(self) -> None:
        self._flat = torch.empty(0, device="cpu")

    def take(self, like: Tensor, *shape: int) -> Tensor:
        elements = math.prod(shape)
        if len(self._flat) < elements or self._flat.dtype != like.dtype:
            self._flat = like.new_empty(elements)
        return self._flat[:elements].view(shape)


def rational_map(x: Tensor, function: Rational, scratch: Scratch, *, rescale: bool) -> Tensor:
    """Apply `function` to each matrix's singular values, which `rescale` first brings under 1."""
    count, side = len(x), min(x.shape[1:])
    space = scratch.take(x, 1 + len(function.poles), count, side, side)
    gram, shifted = space[0], space[1:]
    panel_gram(x, out=gram)
    size = lengths(gram, (1, 2)) if rescale else gram.new_ones(count, 1, 1)

    for matrices, pole, residue in zip(shifted, function.poles, function.residues, strict=True):
        torch.div(gram, size * residue, out=matrices).diagonal(dim1=1, dim2=2).add_(pole / residue)
    _invert_cholesky_(shifted.flatten(0, 1))

    factor = gram
    for start, stop in panels(side):
        total = x.new_zeros(count, stop - start, stop)
        for root in shifted:
            total.baddbmm_(root[:, start:, start:stop].mT, root[:, start:, :stop])
        factor[:, start:stop, :stop] = total
    mirror_(factor).diagonal(dim1=1, dim2=2).add_(function.constant)
    return torch.bmm(*on_short_side(factor.mul_(size.rsqrt()), x))


def _invert_cholesky_(matrices: Tensor) -> None:
    """Replace each positive definite LLᵀ, of which only the lower triangle is read, with L⁻¹."""
    side = matrices.shape[1]
    if side <= _LAPACK_SIDE:
        lower = torch.linalg.cholesky_ex(matrices).L
        identity = torch.eye(side, dtype=matrices.dtype, device=matrices.device)
        matrices.copy_(torch.linalg.solve_triangular(lower, identity, upper=False))
        return
    half = side // 2
    first, second = matrices[:, :half, :half], matrices[:, half:, half:]
    corner = matrices[:, half:, :half]

    # Each loop is one product, done in place: its panels are read before they are overwritten.
    _invert_cholesky_(first)
    for start, stop in reversed(panels(half)):  # corner ← corner·firstᵀ, the corner of L
        corner[:, :, start:stop] = corner[:, :, :stop] @ first[:, start:stop, :stop].mT
    for start, stop in panels(side - half):
        second[:, start:stop, :stop].sub_(corner[:, start:stop] @ corner[:, :stop].mT)
    _invert_cholesky_(second)
    for start, stop in panels(half):  # corner ← corner·first
        corner[:, :, start:stop] = corner[:, :, start:] @ first[:, start:, start:stop]
    for start, stop in reversed(panels(side - half)):  # corner ← -second·corner
        torch.neg(second[:, start:stop, :stop] @ corner[:, :stop], out=corner[:, start:stop])
    matrices[:, :half, half:] = 0
