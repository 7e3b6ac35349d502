"""Lets a primitive write its code with numbers in it, and still leaves them to be named.

It is handed numbers that print as placeholders. `arguments.py` later decides, for each class,
which become formulas of the class's arguments.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, TypeVar

from modspec import ir
from modspec.formulas import Formula, Size, formula_of, traced_operator
from modspec.primitives.base import Primitive
from modspec.shapes import Shape

PLACEHOLDER = re.compile("\0([0-9]+)\0")
Kind = TypeVar("Kind", bound=Primitive)


@dataclass(eq=False)
class Instance:
    """One place where a class is built."""

    name: str
    node: ir.Node
    label: str
    owner: str
    """The name of the class that builds it."""
    attributes: dict[str, "Text"]
    forward: "Text"
    signature: tuple[tuple[str, ...], str]
    """The arguments of `forward`, and what it returns."""
    shapes: "Text"


Text = tuple["str | Formula | Instance", ...]
"""Code, with what is still to be written out."""


class Placeholders:
    def __init__(self) -> None:
        self._held: list[Formula | Instance] = []

    def hold(self, item: Formula | Instance) -> str:
        self._held.append(item)
        return f"\0{len(self._held) - 1}\0"

    def text(self, code: str) -> Text:
        pieces = enumerate(PLACEHOLDER.split(code))
        return tuple(self._held[int(piece)] if n % 2 else piece for n, piece in pieces)

    def number(self, formula: Formula) -> "_Whole | _Real":
        number = (_Whole if type(formula.value) is int else _Real)(formula.value)
        number.formula, number.placeholders = formula, self
        return number

    def shape(self, shape: Shape) -> Shape:
        return tuple(x.model_copy(update={"axes": self._marked(x.axes)}) for x in shape)

    def primitive(self, node: ir.Apply, primitive: Kind) -> Kind:
        given = {name: getattr(primitive, name) for name in primitive.model_fields_set}
        marked = {name: self._marked(value) for name, value in (given | dict(node.reals)).items()}
        return primitive.model_copy(update=marked)

    def _marked(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(self._marked, value))
        is_number = isinstance(value, int | float | Fraction) and not isinstance(value, bool)
        return self.number(formula_of(value)) if is_number else value


class _Marked:
    formula: Formula
    placeholders: Placeholders
    operand_types: tuple[type, ...] = (int, float)

    def like(self, formula: Formula) -> int | float:
        return self.placeholders.number(formula)

    def __repr__(self) -> str:
        return self.placeholders.hold(self.formula)

    def __format__(self, _: str) -> str:
        return repr(self)

    __str__ = __repr__
    __truediv__, __rtruediv__ = traced_operator("/"), traced_operator("/", reflected=True)


class _Whole(_Marked, Size):
    pass


class _Real(_Marked, float):
    pass


def instances_in(text: Text) -> Iterator[Instance]:
    """At any depth."""
    for piece in text:
        if isinstance(piece, Instance):
            yield piece
            for attribute in piece.attributes.values():
                yield from instances_in(attribute)
