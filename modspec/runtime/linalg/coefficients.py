"""Solves for the odd functions that send singular values in [floor, 1] towards 1, never past it."""

import functools
import math
from typing import NamedTuple


class Quintic(NamedTuple):
    """The map x -> a·x + b·x³ + c·x⁵."""

    a: float
    b: float
    c: float

    def __call__(self, x: float) -> float:
        return x * (self.a + x * x * (self.b + x * x * self.c))


class Rational(NamedTuple):
    """The map x -> x·(constant + Σ residue / (x² + pole))."""

    constant: float
    poles: tuple[float, ...]
    residues: tuple[float, ...]

    def __call__(self, x: float) -> float:
        terms = zip(self.poles, self.residues, strict=True)
        return x * (self.constant + sum(residue / (x * x + pole) for pole, residue in terms))


def best_quintic(low: float, high: float) -> Quintic:
    """The odd quintic with the highest minimum on [low, high] that stays at or under 1 there.

    The optimum equioscillates: it is least at `low` and at its dip, and 1 at its peak and at
    `high`. The derivative (x² - peak²)(x² - dip²) fixes the shape, so bisection finds both.
    """

    def with_turns(peak: float, dip: float) -> Quintic:
        return Quintic((peak * dip) ** 2, -(peak**2 + dip**2) / 3, 1 / 5)

    def levelled(peak: float) -> tuple[Quintic, float]:
        left, right = peak, high
        for _ in range(48):
            dip = (left + right) / 2
            shape = with_turns(peak, dip)
            left, right = (dip, right) if shape(high) > shape(peak) else (left, dip)
        return shape, dip

    left, right = low, high
    for _ in range(48):
        peak = (left + right) / 2
        shape, dip = levelled(peak)
        left, right = (peak, right) if shape(low) > shape(dip) else (left, peak)
    top = max(shape(peak), shape(high))
    return Quintic(*(coefficient / top for coefficient in shape))


def best_cubic(low: float, high: float) -> Quintic:
    """The same with c = 0. It is equal at `low` and `high`, and 1 at its peak between them."""
    peak = math.sqrt((low**2 + low * high + high**2) / 3)
    return Quintic(1.5 / peak, -0.5 / peak**3, 0.0)


@functools.cache
def polynomial_schedule(
    degrees: tuple[int, ...], floor: float, headroom: float, top: float = 1.0
) -> tuple[Quintic, ...]:
    """Cubics and quintics to apply in turn, of which the last rises to `top`.

    Each absorbs an input that rounding has taken to 1 + headroom.
    """
    schedule = []
    for degree in degrees:
        # The best quintic's dip is as low as its image of the floor. Solving for a higher floor
        # costs a little slope, and keeps large singular values from sinking into rounding error.
        best = best_cubic if degree == 3 else best_quintic
        schedule.append(best(max(floor, 0.025), 1 + headroom))
        floor = schedule[-1](floor)
    return (*schedule[:-1], Quintic(*(top * coefficient for coefficient in schedule[-1])))


@functools.cache
def best_rational(pole_count: int, floor: float) -> Rational:
    """Zolotarev's function: the rational counterpart of `best_quintic`, on [floor, 1]."""
    degree = 2 * pole_count + 1
    nodes = [(floor * math.tan(_amplitude(i / degree, floor))) ** 2 for i in range(1, degree)]
    poles, zeros = nodes[0::2], nodes[1::2]
    constant = math.prod((1 + pole) / (1 + zero) for pole, zero in zip(poles, zeros, strict=True))
    residues = (
        constant
        * math.prod(zero - pole for zero in zeros)
        / math.prod(other - pole for other in poles if other != pole)
        for pole in poles
    )
    return Rational(constant, tuple(poles), tuple(residues))


def _amplitude(quarter_periods: float, complementary_modulus: float) -> float:
    """Jacobi's elliptic amplitude, by the arithmetic-geometric mean."""
    arithmetic, geometric = 1.0, complementary_modulus
    ratios = []
    for _ in range(10):
        ratios.append((arithmetic - geometric) / (arithmetic + geometric))
        arithmetic, geometric = (arithmetic + geometric) / 2, math.sqrt(arithmetic * geometric)
    angle = math.pi / 2 * quarter_periods * 2.0 ** len(ratios)
    for ratio in reversed(ratios):
        angle = (angle + math.asin(ratio * math.sin(angle))) / 2
    return angle
