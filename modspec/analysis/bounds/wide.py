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
        number = super().__new__(cls, value)
        number.exact = value if isinstance(value, Decimal) else exact(value)
        return number

    def __add__(self, other: float) -> "Wide":
        return Wide(_CONTEXT.add(self.exact, exact(other)))

    def __mul__(self, other: float) -> "Wide":
        factor = exact(other)
        return Wide(_CONTEXT.multiply(self.exact, factor) if self.exact and factor else 0.0)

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
