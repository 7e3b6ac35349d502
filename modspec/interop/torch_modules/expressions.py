"""A spec's expressions, and their text with the numbers still open."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, NamedTuple

from modspec.interop.torch_modules.values import Call, Value
from modspec.shapes import TensorType


class Number(NamedTuple):
    value: Any
    role: str
    """What it is a number of. A module's argument takes its name from this."""
    keyword: str = ""
    default: Any = None
    """A keyword that always has this value is left out."""


Piece = str | Number
Path = tuple[str, ...]


@dataclass(eq=False)
class Expression:
    form: str
    """"name", "primitive", "call", "repeat", "series", "tuple", "sum", "product", "scale",
    "offset", "broadcast", "experts" or "let"."""
    parts: list["Expression"] = field(default_factory=list)
    name: str = ""
    numbers: list[Number] = field(default_factory=list)
    value: Value | None = None
    call: Call | None = None
    names: list[str] = field(default_factory=list)
    """Of a call: the values that it is passed."""
    path: Path = ()
    """The attribute that it comes from, within its module."""
    label: str = ""
    types: tuple[TensorType, TensorType] | None = None
    """Of a stage: what it takes and gives."""

    def walk(self) -> Iterator["Expression"]:
        """Into calls and every copy, in the order that the compiler does."""
        yield self
        for part in self.parts:
            yield from part.walk()

    def written(self) -> Iterator["Expression"]:
        """What its own text has: one copy in a repeat, and nothing inside a call."""
        yield self
        for part in self.parts[: {"call": 0, "repeat": 1}.get(self.form)]:
            yield from part.written()

    @property
    def stages(self) -> list["Expression"]:
        return self.parts if self.form == "series" else [self]

    @property
    def has_layers(self) -> bool:
        return any(each.value and each.value.state for each in self.walk())


def series(stages: Sequence[Expression]) -> Expression:
    flat = [part for x in stages for part in x.stages]
    return flat[0] if len(flat) == 1 else Expression("series", flat)


# From the loosest binding to the tightest.
_BINDING = {"let": 0, "series": 1, "label": 2, "sum": 3, "offset": 3, "product": 4, "scale": 4}
_TIGHTEST = 5


def pieces(
    x: Expression, least: int = 0, on_call: Callable[[Expression], list[Piece]] | None = None
) -> list[Piece]:
    """Its text, in brackets if it binds more loosely than `least`."""

    def inner(part: Expression, binding: int = 0) -> list[Piece]:
        return pieces(part, binding, on_call)

    text: list[Piece]
    binding = _BINDING.get(x.form, _TIGHTEST)
    match x.form:
        case "series" if not x.parts:
            text, binding = ["Identity"], _TIGHTEST
        case "series":
            text = _joined(" >> ", [inner(part, 2) for part in x.parts])
        case "tuple":
            text = ["(", *_joined(", ", list(map(inner, x.parts))), ")"]
        case "sum":
            first, second = x.parts
            is_less = second.form == "scale" and second.numbers[0].value == -1 and not second.label
            text = [
                *inner(first, 3),
                " - " if is_less else " + ",
                *inner(second.parts[0] if is_less else second, 4),
            ]
        case "product":
            text = [*inner(x.parts[0], 4), " * ", *inner(x.parts[1], 5)]
        case "scale" | "offset":
            text = [x.numbers[0], " * " if x.form == "scale" else " + ", *inner(x.parts[0], 5)]
        case "let":
            text = [f"let {x.name} = ", *inner(x.parts[0], 1), " in ", *inner(x.parts[1])]
        case "broadcast":
            to = (
                [", to = ", *inner(x.parts[1])]
                if x.parts[1].parts or x.parts[1].form != "series"
                else []
            )
            text = ["Broadcast(", *inner(x.parts[0]), *to, ")"]
        case "experts":
            count, active, normalize = x.numbers
            router, expert = map(inner, x.parts)
            text = [
                "Experts(",
                *_joined(", ", [[count], [active], expert, router, [normalize]]),
                ")",
            ]
        case "repeat":
            text = ["Repeat(", Number(len(x.parts), "depth"), ", ", *inner(x.parts[0]), ")"]
        case "call" if on_call:
            text = on_call(x)
        case _:
            text = [x.name, *arguments([*x.names, *x.numbers])]
    if x.label:
        text, binding = [f"{x.label}: ", *_bracketed(text, binding < 2)], 2
    return _bracketed(text, binding < least)


def arguments(given: Sequence[Piece]) -> list[Piece]:
    """`OPEN` and the commas are settled once it is known which keywords are left out."""
    return [OPEN, *(piece for each in given for piece in (NEXT, each)), CLOSE]


OPEN, NEXT, CLOSE = "\x01", "\x02", "\x03"


def finished(text: str) -> str:
    while NEXT + NEXT in text or NEXT + CLOSE in text:
        text = text.replace(NEXT + NEXT, NEXT).replace(NEXT + CLOSE, CLOSE)
    text = text.replace(OPEN + CLOSE, "").replace(OPEN + NEXT, "(")
    return text.replace(NEXT, ", ").replace(CLOSE, ")")


def _joined(separator: str, parts: Sequence[list[Piece]]) -> list[Piece]:
    return [piece for part in parts for piece in (separator, *part)][1:]


def _bracketed(text: list[Piece], is_needed: bool) -> list[Piece]:
    return ["(", *text, ")"] if is_needed else text


def literal(value: Any) -> str:
    """As a person would write it, if that is the same in float32."""
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, float):
        return str(value)
    short = f"{value:.4g}".replace("e-0", "e-")
    if value.is_integer() and abs(value) < 1e15:
        return str(int(value))
    if math.isclose(float(short), value, rel_tol=2e-7):
        return short
    ratio = Fraction(value).limit_denominator(10**4)
    if abs(ratio.numerator) < 20 and math.isclose(ratio, value, rel_tol=2e-7):
        return f"{ratio.numerator} / {ratio.denominator}"
    for power in (2, -2) if 1e-3 < value < 1e3 else ():
        if (square := round(value**power)) and math.isclose(
            square ** (1 / power), value, rel_tol=2e-7
        ):
            return f"{square} ** {1 / power}"
    return f"{value:.8g}"
