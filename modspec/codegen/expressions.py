"""Python expressions for tensors, with no more brackets than they need."""

import re
from enum import IntEnum
from fractions import Fraction
from typing import NamedTuple

from modspec.shapes import Shape, TensorType


class Binding(IntEnum):
    SUM = 0
    PRODUCT = 1
    CALL = 2


class Code(NamedTuple):
    text: str
    binding: Binding = Binding.CALL
    uses_weights: bool = False

    @property
    def width(self) -> int:
        """Its length with every number counted alike, so that layout is the same at any size."""
        return len(re.sub(r"\d[\d.e-]*( / \d+)?", "000", self.text))

    def at_least(self, binding: Binding) -> str:
        return self.text if self.binding >= binding else f"({self.text})"


def times(factor: Fraction, code: Code) -> Code:
    if factor == 1:
        return code
    operand = code.at_least(Binding.CALL)
    if abs(factor.numerator) == 1:
        sign = "-" if factor < 0 else ""
        divided = f" / {number(1 / abs(factor))}" if factor.denominator > 1 else ""
        return Code(f"{sign}{operand}{divided}", Binding.PRODUCT, code.uses_weights)
    return Code(f"{number(factor)} * {operand}", Binding.PRODUCT, code.uses_weights)


def plus(left: Code, sign: str, right: Code) -> Code:
    text = f"{left.text} {sign} {right.at_least(Binding.PRODUCT)}"
    return Code(text, Binding.SUM, left.uses_weights or right.uses_weights)


def number(value: Fraction) -> str:
    """The shortest exact form that torch takes, or else the nearest float."""
    if value.denominator == 1 and abs(value) < 2**53:
        return str(value)
    decimal, ratio = repr(float(value)), f"{value.numerator} / {value.denominator}"
    return decimal if len(decimal) <= len(ratio) + 2 else ratio


def batched(shape: Shape) -> str:
    """Shapes as comments give them."""

    def one(tensor: TensorType) -> str:
        return f"[{', '.join(map(str, ('batch', *tensor.axes)))}]"

    if len(shape) > 1 and len(set(shape)) == 1:
        return f"{len(shape)} x {one(shape[0])}"
    return ", ".join(map(one, shape))
