"""Python expressions for tensors, with no more brackets than they need."""

from collections.abc import Callable
from enum import IntEnum
from fractions import Fraction
from typing import NamedTuple

from modspec.codegen.placeholders import PLACEHOLDER
from modspec.formulas import Formula, formula_of, literal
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
        return len(PLACEHOLDER.sub("self.size", self.text))

    def at_least(self, binding: Binding) -> str:
        return self.text if self.binding >= binding else f"({self.text})"


def times(factor: Fraction, code: Code, hold: Callable[[Formula], str]) -> Code:
    formula, operand = formula_of(factor), code.at_least(Binding.CALL)
    if not formula.operands and abs(factor.numerator) == 1:
        if factor == 1:
            return code
        divided = f" / {hold(literal(factor.denominator))}" * (factor.denominator > 1)
        text = f"{'-' * (factor < 0)}{operand}{divided}"
    elif (
        formula.sign == "/" and not formula.operands[0].operands and formula.operands[0].exact == 1
    ):
        text = f"{operand} / {hold(formula.operands[1])}"
    else:
        text = f"{hold(formula)} * {operand}"
    return Code(text, Binding.PRODUCT, code.uses_weights)


def plus(left: Code, sign: str, right: Code) -> Code:
    text = f"{left.text} {sign} {right.at_least(Binding.PRODUCT)}"
    return Code(text, Binding.SUM, left.uses_weights or right.uses_weights)


def batched(shape: Shape) -> str:
    """Shapes as docstrings give them."""

    def one(tensor: TensorType) -> str:
        return f"[{', '.join(map(str, ('batch', *tensor.axes)))}]"

    if len(shape) > 1 and len(set(shape)) == 1:
        return f"{len(shape)} x {one(shape[0])}"
    return ", ".join(map(one, shape))
