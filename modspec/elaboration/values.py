"""What an expression can stand for, and how a call's arguments find their parameters."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

from modspec.diagnostics import Span, SpecError, error, suggestion
from modspec.elaboration.arithmetic import show
from modspec.elaboration.parts import Part
from modspec.formulas import Size, formula_of
from modspec.syntax.tree import Word

MODIFIERS = ("sensitivity", "mass", "bound")
"""The arguments that every call takes, in the order in which they wrap it."""


class Given(NamedTuple):
    """A value, and where it was written."""

    value: "Value"
    span: Span


@dataclass(frozen=True)
class Definition:
    """A module, primitive or combinator that has yet to be given its arguments."""

    name: str
    parameters: tuple[str, ...]
    required: tuple[str, ...]
    usage: str
    instantiate: Callable[[Mapping[str, Given], Span], Part]

    def call(self, arguments: Sequence[tuple[Word | None, Given]], span: Span) -> Part:
        bound: dict[str, Given] = {}
        for position, (keyword, given) in enumerate(arguments):
            name = self._parameter_for(position, keyword, given.span)
            if name in bound:
                raise error("arguments", f"`{name}` is given twice", given.span, self.usage)
            bound[name] = given
        for name in self.required:
            if name not in bound:
                raise error("arguments", f"`{self.name}` needs its `{name}`", span, self.usage)
        return self.instantiate(bound, span)

    def _parameter_for(self, position: int, keyword: Word | None, span: Span) -> str:
        if keyword is None:
            if position >= len(self.parameters):
                message = f"`{self.name}` is given too many arguments"
                raise error("arguments", message, span, self.usage)
            return self.parameters[position]
        if keyword.text not in self.parameters:
            fix = suggestion(keyword.text, (*self.parameters, *MODIFIERS), self.usage)
            message = f"`{self.name}` has no argument `{keyword.text}`"
            raise error("arguments", message, keyword.span, fix)
        return keyword.text


@dataclass(frozen=True)
class Mention:
    """A value or a shared part, which takes its place in the source from each mention."""

    at: Callable[[Span], Part]


Value = Fraction | bool | str | tuple[Fraction, ...] | Part | Definition


def wrong_value(what: str, expected: str, given: Given, fix: str) -> SpecError:
    match given.value:
        case bool(flag):
            found = f"`{str(flag).lower()}`"
        case Fraction() as number:
            found = show(number)
        case str():
            found = "text"
        case tuple() as numbers:
            found = f"({', '.join(map(show, numbers))})"
        case _:
            found = "a module"
    return error("wrong-value", f"{what} must be {expected}, not {found}", given.span, fix)


def as_part(given: Given, what: str, fix: str) -> Part:
    if isinstance(given.value, Definition):
        return given.value.call((), given.span)
    if not isinstance(given.value, Part):
        raise wrong_value(what, "a module", given, fix)
    return given.value


def as_count(given: Given, what: str, least: int, most: int) -> int:
    number = given.value
    if not isinstance(number, Fraction) or number.denominator != 1 or not least <= number <= most:
        expected = f"a whole number from {least} to {most}"
        raise wrong_value(what, expected, given, "change it; `//` divides and rounds down")
    return Size.of(formula_of(number))
