"""Non-negative numbers that neither overflow nor underflow, for the bounds of deep models."""

import decimal
from decimal import Decimal
from typing import Self

_CONTEXT = decimal.Context(
    prec=20, rounding=decimal.ROUND_CEILING, Emax=decimal.MAX_EMAX, Emin=decimal.MIN_EMIN, traps=[]
)
_SHOWN = 12


class Wide(float):
    """A float that also carries a decimal, which `+`, `*` and `**` keep, rounding upwards.

    As a plain float it may be 0 or infinity, which suits functions that saturate, like tanh.
    """

    __slots__ = ("exact",)
    exact: Decimal

    def __new__(cls, value: float | Decimal) -> Self:
        number = float.__new__(cls, value)
        number.exact = value if type(value) is Decimal else exact(value)  # type: ignore[arg-type]
        return number

    # Most terms of the chain rule are 0 and most factors 1, and decimals are slow.
    def __add__(self, other: float) -> "Wide":
        if type(other) is not Wide:
            return Wide(_CONTEXT.add(self.exact, Decimal(other))) if other else self
        if not (self.exact and other.exact):
            return self if self.exact else other
        return Wide(_CONTEXT.add(self.exact, other.exact))

    def __mul__(self, other: float) -> "Wide":
        if not self.exact or (other == 1 and type(other) is not Wide):
            return self
        factor = exact(other)
        return Wide(_CONTEXT.multiply(self.exact, factor) if factor else factor)

    def __pow__(self, other: float) -> "Wide":  # type: ignore[override]
        return Wide(_CONTEXT.power(self.exact, exact(other)))

    __radd__, __rmul__ = __add__, __mul__


def exact(number: float) -> Decimal:
    return number.exact if isinstance(number, Wide) else Decimal(number)


def ratio(above: float, below: float) -> Wide:
    return Wide(_CONTEXT.divide(exact(above), exact(below)))


def show(number: float, digits: int = 4) -> str:
    """Rounded up, so that a bound stays one. Differences past 12 digits are floats' own noise."""
    value = exact(number)
    for precision, rounding in ((_SHOWN, decimal.ROUND_HALF_EVEN), (digits, decimal.ROUND_CEILING)):
        context = _CONTEXT.copy()
        context.prec, context.rounding = precision, rounding
        value = context.normalize(value)
    return f"{value:f}" if -5 < value.adjusted() < 7 else f"{value:e}"
