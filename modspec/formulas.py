"""Numbers that remember how they were worked out, so that generated code can name its sizes."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Self, cast

OPERATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": operator.pow,
}
_MOST_TERMS = 24
_EXACT_INTEGERS = 2**53


@dataclass(frozen=True, eq=False, slots=True)
class Formula:
    """A literal, a `name` for its one operand, or a `sign` between two. "round" takes one."""

    exact: Fraction
    value: int | float
    """What Python makes of it: `exact` if that is whole, and else within rounding of it."""
    operands: tuple["Formula", ...] = ()
    sign: str = ""
    name: str = ""
    terms: int = 1

    @property
    def unnamed(self) -> "Formula":
        return self.operands[0].unnamed if self.name else self

    def named(self, name: str) -> "Formula":
        if self.terms >= _MOST_TERMS:
            return literal(self.exact).named(name)
        return Formula(self.exact, self.value, (self,), name=name, terms=self.terms + 1)


def literal(number: Fraction | float) -> Formula:
    exact = Fraction(number)
    is_whole = exact.denominator == 1 and abs(exact) < _EXACT_INTEGERS
    return Formula(exact, int(exact) if is_whole else float(exact))


def formula_of(number: Fraction | float) -> Formula:
    return getattr(number, "formula", None) or literal(number)


def combined(sign: str, left: Formula, right: Formula, result: Fraction | float) -> Formula:
    """A literal instead, if the formula has no name in it or Python would get another result."""
    plain, terms = literal(result), left.terms + right.terms + 1
    if not (left.operands or right.operands) or terms > _MOST_TERMS:
        return plain
    if simpler := _simplified(sign, left, right, plain.exact):
        return simpler
    if sign == "/" and all(type(each.value) is int for each in (left, right, plain)):
        sign = "//"
    try:
        value = OPERATIONS[sign](left.value, right.value)
        if not math.isclose(value, plain.value, rel_tol=1e-14):
            return plain
    except (ArithmeticError, TypeError):
        return plain
    found = Formula(plain.exact, value, (left, right), sign, terms=terms)
    if type(plain.value) is int and type(value) is not int:
        is_near = round(value) == plain.value
        return (
            Formula(plain.exact, plain.value, (found,), "round", terms=terms) if is_near else plain
        )
    return found if type(value) is type(plain.value) else plain


def _simplified(sign: str, left: Formula, right: Formula, result: Fraction) -> Formula | None:
    """Without factors of 1, and with what a shape rule has divided and multiplied again undone."""
    candidates = []
    if sign in ("*", "/", "//", "**") and not right.operands and right.exact == 1:
        candidates.append(left)
    if sign == "*" and not left.operands and left.exact == 1:
        candidates.append(right)
    if sign in ("+", "-") and not right.operands and not right.exact:
        candidates.append(left)
    if sign == "+" and not left.operands and not left.exact:
        candidates.append(right)
    share = right.unnamed
    if sign == "*" and share.sign == "//" and share.operands[1].unnamed is left.unnamed:
        candidates.append(share.operands[0])
    if sign == "//" and (product := left.unnamed).sign == "*":
        pairs = (product.operands, product.operands[::-1])
        candidates += [kept for gone, kept in pairs if gone.unnamed is right.unnamed]
    return next((each for each in candidates if each.exact == result), None)


class Number(Fraction):
    """A number of the language."""

    formula: Formula

    @classmethod
    def of(cls, formula: Formula) -> Self:
        number = cls(formula.exact)
        number.formula = formula
        return number


def traced_operator(sign: str, *, reflected: bool = False) -> Callable[[Any, Any], Any]:
    """A method for a subclass of `int` or `float` that has `operand_types` and `like`."""

    def method(self: Any, other: Any) -> Any:
        if not isinstance(other, self.operand_types):
            return NotImplemented
        left, right = map(formula_of, (other, self) if reflected else (self, other))
        return self.like(combined(sign, left, right, OPERATIONS[sign](left.exact, right.exact)))

    return method


class Size(int):
    """The length of an axis, or a primitive's whole argument. Whole arithmetic keeps it traced."""

    formula: Formula
    operand_types: tuple[type, ...] = (int,)

    @classmethod
    def of(cls, formula: Formula) -> Self:
        size = cls(formula.exact)
        size.formula = formula
        return size

    def like(self, formula: Formula) -> "int | float":
        return Size.of(formula)

    __add__, __radd__ = traced_operator("+"), traced_operator("+", reflected=True)
    __sub__, __rsub__ = traced_operator("-"), traced_operator("-", reflected=True)
    __mul__, __rmul__ = traced_operator("*"), traced_operator("*", reflected=True)
    __floordiv__, __rfloordiv__ = traced_operator("//"), traced_operator("//", reflected=True)


def with_name(size: int, name: str) -> int:
    """For a size that a shape rule has worked out, unless it is a literal or has a name."""
    is_compound = isinstance(size, Size) and size.formula.sign
    return cast(int, cast(Size, size).like(formula_of(size).named(name))) if is_compound else size
