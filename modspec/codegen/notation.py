"""Writes formulas as Python."""

from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple

from modspec.formulas import Formula

_SUM, _PRODUCT, _POWER, _ATOM = range(4)
_LEVELS = {"+": _SUM, "-": _SUM, "**": _POWER}


class Written(NamedTuple):
    text: str
    level: int = _ATOM
    """How tightly it binds."""

    def at_least(self, level: int) -> str:
        return self.text if self.level >= level else f"({self.text})"

    def between(self, before: str, after: str) -> str:
        """With any brackets that it needs between these pieces of code."""
        if before.endswith(("/ ", "-")):
            return self.at_least(_POWER)
        is_factor = before.endswith(("* ", "- ")) or after.startswith((" *", " /"))
        return self.at_least(_PRODUCT if is_factor else _SUM)


def written(formula: Formula, name_of: Callable[[Formula], str | None]) -> Written:
    """A named formula for which `name_of` gives None is written out."""
    if formula.name:
        name = name_of(formula)
        return Written(name) if name else written(formula.operands[0], name_of)
    operands = [written(operand, name_of) for operand in formula.operands]
    if not operands:
        text = number(formula.exact)
        return Written(text, _PRODUCT if text[0] == "-" or "/" in text or "*" in text else _ATOM)
    if formula.sign == "round":
        return Written(f"round({operands[0].text})")
    level, (left, right) = _LEVELS.get(formula.sign, _PRODUCT), operands
    if level == _POWER:
        return Written(f"{left.at_least(_ATOM)} ** {right.at_least(_ATOM)}", level)
    if formula.sign == "*" and left.text == "-1":
        return Written(f"-{right.at_least(_POWER)}", _PRODUCT)
    return Written(f"{left.at_least(level)} {formula.sign} {right.at_least(level + 1)}", level)


def number(value: Fraction) -> str:
    """The shortest exact form that torch takes, or else the nearest float."""
    if value.denominator == 1 and abs(value) < 2**53:
        return str(value)
    if value.numerator == 1 and value.denominator.bit_count() == 1 and value < 2**-10:
        return f"2**-{value.denominator.bit_length() - 1}"
    decimal, ratio = repr(float(value)), f"{value.numerator} / {value.denominator}"
    return decimal if len(decimal) <= len(ratio) + 2 else ratio
