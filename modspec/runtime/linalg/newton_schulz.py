"""The polar factor from matrix products alone: odd quintics, applied in turn."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from .coefficients import Quintic
from .scaling import lengths

# The first two Gram products run at this Frobenius norm. Their entries then stay under float16's
# largest number, and, unlike at norm 1, clear of its subnormal ones.
_FLOAT16_NORM = 128.0


class SymmetricProduct(Protocol):
    """`beta·addend + alpha·left@right` for stacks of matrices, where the result is symmetric."""

    def __call__(
        self,
        left: Tensor,
        right: Tensor,
        addend: Tensor | None = None,
        *,
        beta: float = 1.0,
        alpha: float = 1.0,
    ) -> Tensor: ...


def full_product(
    left: Tensor,
    right: Tensor,
    addend: Tensor | None = None,
    *,
    beta: float = 1.0,
    alpha: float = 1.0,
) -> Tensor:
    """A `SymmetricProduct` that computes both triangles."""
    if addend is None:
        return torch.bmm(left, right) if alpha == 1 else torch.bmm(left, right).mul_(alpha)
    return torch.baddbmm(addend, left, right, beta=beta, alpha=alpha)


def gram_of(x: Tensor, product: SymmetricProduct = full_product) -> Tensor:
    """The smaller of xxᵀ and xᵀx."""
    return product(x.mT, x) if x.shape[1] > x.shape[2] else product(x, x.mT)


def on_short_side(factor: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """The operands, in order, that multiply `x` by a symmetric factor the size of its Gram."""
    return (x, factor) if x.shape[1] > x.shape[2] else (factor, x)


def newton_schulz(
    x: Tensor, passes: Sequence[Sequence[Quintic]], dtype: torch.dtype, product: SymmetricProduct
) -> Tensor:
    """Apply the quintics to the singular values of each matrix, scaled to at most 1.

    Each pass forms one Gram matrix, iterates on it, and multiplies `x` once. That saves work on
    long matrices, but rounding errors grow until the next pass starts afresh.
    """
    x, gram, square = _scaled_start(x, dtype, product)
    for number, quintics in enumerate(passes):
        a, b, c = quintics[0]
        if number == 0:
            bend = square.mul_(c).add_(gram, alpha=b)
        else:
            gram = gram_of(x, product)
            bend = product(gram, gram, gram, beta=b, alpha=c)
        if len(quintics) == 1:
            x = torch.baddbmm(x, *on_short_side(bend, x), beta=a)
            continue
        # A step multiplies by a·I + bend. The `a` is added inside each product, where the sum is
        # still in float32.
        factor = bend.clone()
        factor.diagonal(dim1=1, dim2=2).add_(a)
        for following in quintics[1:]:
            half = product(gram, bend, gram, beta=a)
            gram = product(bend, half, half, beta=a)
            a, b, c = following
            bend = product(gram, gram, gram, beta=b, alpha=c)
            factor = product(factor, bend, factor, beta=a)
        x = torch.bmm(*on_short_side(factor if x.shape[1] > x.shape[2] else factor.mT, x))
    return x


def _scaled_start(
    x: Tensor, dtype: torch.dtype, product: SymmetricProduct
) -> tuple[Tensor, Tensor, Tensor]:
    """`x` over ‖(xxᵀ)²‖^(1/4), a tight bound on its norm, with its Gram and that one's square."""
    x = x.mul_(_FLOAT16_NORM / lengths(x, (1, 2))).to(dtype)
    gram = gram_of(x, product)
    first = _FLOAT16_NORM / lengths(gram, (1, 2))
    square = product(gram.mul_(first), gram)
    second = lengths(square, (1, 2)).rsqrt_()
    return x.mul_((first * second).sqrt_()), gram.mul_(second), square.mul_(second.square())
