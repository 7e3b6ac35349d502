"""Keeps matrices within a spectral norm, with no SVD.

A Cholesky factorisation of k²·I - xxᵀ succeeds just when ‖x‖ < k. That proves a bound in a sixth
of the work of one product, and does not read low as power iteration does.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..devices import rounds_products, tuning_for
from .newton_schulz import on_short_side
from .panels import panel_gram, panel_product
from .scaling import divisor, lengths, peaks, plus_identity_, unit_rows_

_ROUNDING = 3e-6
_POWER_STEPS = 8
_CAP_TURN = 9 / 8  # x - α·x⁹ can rise all the way to 1 at any point up to here.
_CAP_REACH = 1.25  # Up to here it stays above 0.9.
_RETRACTION_REACH = 1.5  # (3x - x³) / 2 is positive up to √3, and never above 1.


@dataclass(frozen=True)
class Confinement:
    limits: Tensor
    """For each weight of a stack, the largest plain norm that it may have."""
    reaches: Tensor
    """The largest norm that the step can have left. The limit holds even if this is too low."""
    retractions: int
    """How many steps to take towards the orthogonal matrices; none for the ball."""


def confine_(matrices: Tensor, confinement: Confinement) -> Tensor:
    """Bring a stack of [weights, matrices, rows, columns] within its limits."""
    limit, reach = (
        each.repeat_interleave(matrices.shape[1]).view(-1, 1, 1)
        for each in (confinement.limits, confinement.reaches)
    )
    x = matrices.flatten(0, 1)
    if rounds_products(x.device):
        x, limit, reach = x.double(), limit.double(), reach.double()
    # No norm is below the largest entry, so this changes only what is far outside.
    shrink = (peaks(x, (1, 2)) / (2 * limit)).clamp_(min=1)
    x.div_(shrink)
    if confinement.retractions:
        return _retracted(x, limit, confinement.retractions)
    return _capped(x, limit, reach / (shrink * limit))


def _gram(x: Tensor, limit: Tensor) -> Tensor:
    return panel_gram(x).div_(limit.square())


def _is_under(gram: Tensor, norm: Tensor | float) -> Tensor:
    square = norm.flatten(1) ** 2 if isinstance(norm, Tensor) else norm**2
    gap = plus_identity_(gram.neg(), square)
    failed: Tensor = torch.linalg.cholesky_ex(gap).info
    return (failed == 0).view(-1, 1, 1)


def _capped(x: Tensor, limit: Tensor, reach: Tensor) -> Tensor:
    """Leave what is inside the ball as it is. To the rest, apply x - α·x⁹ with the least safe α."""
    gram = _gram(x, limit)
    inside = _is_under(gram, 1 + _ROUNDING)
    if not tuning_for(x.device).asynchronous and inside.all():
        return x
    reach = reach * (1 + 4 * _ROUNDING)
    within_reach = _is_under(gram, reach)

    size = lengths(gram, (1, 2))
    square = panel_product(gram.div_(size), gram)
    power = panel_product(square, square)
    size = size.nan_to_num_(posinf=0)
    norm = size.sqrt() * torch.linalg.matrix_norm(power, keepdim=True) ** (1 / 8)
    norm = torch.where(within_reach, torch.minimum(norm, reach), norm).masked_fill_(inside, 1)

    scale = (_CAP_REACH / divisor(norm)).clamp_(max=1)
    turn = (scale * norm).clamp_(1, _CAP_TURN)
    alpha = (turn - 1) / turn**9
    factor = plus_identity_(power.mul_(-alpha * (scale.square() * size) ** 4), 1)
    return torch.bmm(*on_short_side(factor.mul_(scale), x))


def _retracted(x: Tensor, limit: Tensor, steps: int) -> Tensor:
    """Apply (3x - x³) / 2 so many times, two at once on the Gram matrix."""
    gram = _gram(x, limit)
    scale = torch.where(_is_under(gram, _RETRACTION_REACH), 1, lengths(gram, (1, 2)).rsqrt())
    gram.mul_(scale.square())
    for done in range(0, steps, 2):
        gram = _gram(x, limit) if done else gram
        factor = plus_identity_(gram * -0.5, 1.5)
        if done + 1 < steps:
            gram = panel_product(factor, panel_product(gram, factor))
            factor = panel_product(factor, plus_identity_(gram.mul_(-0.5), 1.5))
        x = torch.bmm(*on_short_side(factor if done else factor.mul_(scale), x))
    return x


def power_iteration(matrices: Tensor) -> Tensor:
    """Each matrix's spectral norm, from below. It starts from the longest row, so draws nothing."""
    longest = torch.linalg.vector_norm(matrices, dim=2, keepdim=True).argmax(1, keepdim=True)
    right = matrices.take_along_dim(longest, 1)
    for _ in range(_POWER_STEPS):
        left = unit_rows_(right) @ matrices.mT
        right = unit_rows_(left) @ matrices
    norms: Tensor = torch.linalg.vector_norm(right, dim=(1, 2))
    return norms


def retractions_after(relative_step: float) -> int:
    """How many it takes to bring singular values that a step has moved back to within 1e-4."""
    value, steps = max(1 - relative_step, 1e-3), 1
    while (value := (3 * value - value**3) / 2) < 1 - 1e-4:
        steps += 1
    return steps
