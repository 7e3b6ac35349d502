"""Compile-time numbers. They are exact fractions, so that `8 / 3 * 96` is a whole number."""

import math
import operator
from fractions import Fraction

from modspec import limits
from modspec.diagnostics import Span, SpecError, error
from modspec.formulas import OPERATIONS, Number, combined, formula_of

COMPARISONS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_EXACT_BITS = 256
_SMALLEST = 1e-37


def literal(text: str, span: Span) -> Fraction:
    # Read as a float first: the exact value of `1e999999999` would fill the memory.
    rounded = float(text)
    _check_range(rounded, span)
    digits = text.replace("_", "")
    return Fraction(int(digits.lstrip("0") or 0)) if digits.isdigit() else Fraction(repr(rounded))


def calculate(sign: str, left: Fraction, right: Fraction, span: Span) -> Fraction:
    try:
        result = _power(left, right, span) if sign == "**" else OPERATIONS[sign](left, right)
    except ZeroDivisionError:
        raise error("arithmetic", "division by zero", span, "make the divisor non-zero") from None
    except OverflowError:
        raise _out_of_range(span) from None
    _check_range(result, span)
    exact = Fraction(result)
    exact = exact if exact.denominator.bit_length() <= _EXACT_BITS else Fraction(float(exact))
    return Number.of(combined(sign, formula_of(left), formula_of(right), exact))


def named(name: str, number: Fraction) -> Number:
    return Number.of(formula_of(number).named(name))


def show(number: Fraction) -> str:
    return str(number) if number.denominator == 1 else f"{float(number):.6g}"


def _power(base: Fraction, exponent: Fraction, span: Span) -> Fraction | float:
    if exponent.denominator == 1 and abs(exponent) <= _EXACT_BITS:
        return base ** int(exponent)
    if base < 0 and exponent.denominator != 1:
        message = "a negative number has no fractional power"
        raise error("arithmetic", message, span, "make the base positive")
    if base == 0 and exponent < 0:
        raise ZeroDivisionError
    return math.pow(base, exponent)


def _check_range(number: Fraction | float, span: Span) -> None:
    if number and not _SMALLEST <= max(number, -number) <= limits.MAGNITUDE:
        raise _out_of_range(span)


def _out_of_range(span: Span) -> SpecError:
    fix = f"keep numbers other than 0 between {_SMALLEST:g} and {limits.MAGNITUDE:g} in magnitude"
    return error("too-large", "this number is out of range", span, fix)
