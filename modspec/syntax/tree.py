"""The syntax tree: what was written, before any name has a meaning."""

from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from modspec.diagnostics import Span


class Word(NamedTuple):
    """A name or an operator, where it stands."""

    text: str
    span: Span


@dataclass(frozen=True)
class Expression:
    span: Span

    @property
    def children(self) -> tuple["Expression", ...]:
        return ()


@dataclass(frozen=True)
class Number(Expression):
    text: str


@dataclass(frozen=True)
class Text(Expression):
    text: str


@dataclass(frozen=True)
class Boolean(Expression):
    value: bool


@dataclass(frozen=True)
class Reference(Expression):
    name: str


class Argument(NamedTuple):
    name: Word | None
    value: Expression


@dataclass(frozen=True)
class Call(Expression):
    callee: Reference
    arguments: tuple[Argument, ...]

    @property
    def children(self) -> tuple[Expression, ...]:
        return (self.callee, *(argument.value for argument in self.arguments))


@dataclass(frozen=True)
class Compound(Expression):
    operands: tuple[Expression, ...]

    @property
    def children(self) -> tuple[Expression, ...]:
        return self.operands


class Series(Compound):
    """`a >> b >> c`"""


class Parallel(Compound):
    """`(a, b, c)`"""


class Negation(Compound):
    """`-a`"""


class Not(Compound):
    """`not a`"""


class Conditional(Compound):
    """`if a then b else c`"""


@dataclass(frozen=True)
class Binding(Compound):
    """`let name = a in b`"""

    name: Word


@dataclass(frozen=True)
class Labelled(Compound):
    label: Word


@dataclass(frozen=True)
class Arithmetic(Compound):
    """Operands joined, from left to right, by operators that bind equally."""

    operators: tuple[Word, ...]


@dataclass(frozen=True, eq=False)
class Declaration:
    name: Word


@dataclass(frozen=True, eq=False)
class Input(Declaration):
    kind: Word
    axes: tuple[Expression | Word, ...]


@dataclass(frozen=True, eq=False)
class Equation(Declaration):
    body: Expression


class Param(Equation):
    """`param name = body`"""


class Shared(Equation):
    """`shared name = body`"""


class Value(Equation):
    """`let name = body`"""


class Model(Equation):
    """`model name = body`"""


class Parameter(NamedTuple):
    name: Word
    default: Expression | None


@dataclass(frozen=True, eq=False)
class Module(Equation):
    parameters: tuple[Parameter, ...]


Kind = TypeVar("Kind", bound=Declaration)


@dataclass(frozen=True)
class Spec:
    uses: tuple[Word, ...]
    declarations: tuple[Declaration, ...]

    def every(self, kind: type[Kind]) -> list[Kind]:
        return [each for each in self.declarations if isinstance(each, kind)]
