"""The syntax tree: what was written, before any name has a meaning."""

from dataclasses import dataclass
from typing import NamedTuple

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


@dataclass(frozen=True)
class Labelled(Compound):
    label: Word


@dataclass(frozen=True)
class Arithmetic(Compound):
    """Operands joined, from left to right, by operators that bind equally."""

    operators: tuple[Word, ...]


class Param(NamedTuple):
    name: Word
    value: Expression


class Input(NamedTuple):
    name: Word
    kind: Word
    axes: tuple[Expression | Word, ...]


class Parameter(NamedTuple):
    name: Word
    default: Expression | None


class Module(NamedTuple):
    name: Word
    parameters: tuple[Parameter, ...]
    body: Expression


class Model(NamedTuple):
    name: Word
    body: Expression


@dataclass(frozen=True)
class Spec:
    params: tuple[Param, ...]
    inputs: tuple[Input, ...]
    modules: tuple[Module, ...]
    models: tuple[Model, ...]
