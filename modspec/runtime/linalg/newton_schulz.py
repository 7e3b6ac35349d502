"""The polar factor from matrix products alone: odd quintics, applied in turn."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from .coefficients import Quintic
from .scaling import divisor, lengths, plus_identity_
from .working_norm import WORKING_NORM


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
    x: Tensor, passes: Sequence[Sequence[Quintic]], product: SymmetricProduct
) -> Tensor:
    """Apply the quintics to the singular values of each matrix, scaled to at most 1.

    Each pass forms one Gram matrix, iterates on it, and multiplies `x` once. That saves work on
    long matrices, but rounding errors grow until the next pass starts afresh. The Frobenius
    norm of `x` is `WORKING_NORM`, or what damping has left of it.
    """
    for number, (first, *others) in enumerate(passes):
        gram = gram_of(x, product)
        if not (first.c or others):
            x = torch.baddbmm(x, *on_short_side(gram, x), beta=first.a, alpha=first.b)
            continue
        factor = step = (_factor if number else _scaling_factor)(gram, first, product)
        for quintic in others:
            gram = product(step, product(gram, step))
            step = _factor(gram, quintic, product)
            factor = product(factor, step)
        x = torch.bmm(*on_short_side(factor if x.shape[1] > x.shape[2] else factor.mT, x))
    return x


def _factor(gram: Tensor, quintic: Quintic, product: SymmetricProduct) -> Tensor:
    """a + b·G + c·G², which applies the quintic to the matrix whose Gram matrix is G."""
    a, b, c = quintic
    return plus_identity_(product(gram, gram, gram, beta=b, alpha=c) if c else gram * b, a)


def _scaling_factor(gram: Tensor, quintic: Quintic, product: SymmetricProduct) -> Tensor:
    """A `_factor` that first divides the matrix by ‖G²‖^(1/4), a tight bound on its norm."""
    a, b, c = quintic
    first = None
    if gram.dtype == torch.float16:  # Its square must be in range too.
        trace = gram.diagonal(dim1=1, dim2=2).sum(1, dtype=torch.float32)
        first = WORKING_NORM / divisor(trace).view(-1, 1, 1)
        gram = torch.mul(gram, first, out=torch.empty_like(gram))
    square = product(gram, gram)
    second = lengths(square, (1, 2)).rsqrt_()
    scale = (second if first is None else first * second).sqrt()
    linear = scale * second
    quadratic = c * linear * second
    if gram.dtype == torch.bfloat16:  # A CPU copies both operands if their types differ.
        linear, quadratic = linear.bfloat16(), quadratic.bfloat16()
    square.mul_(quadratic).addcmul_(gram, linear, value=b)
    return plus_identity_(square, scale.view(-1, 1), a)
