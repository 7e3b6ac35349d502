"""Parses text with the Lark grammar, and builds the syntax tree."""

import functools
import itertools
import re
from collections.abc import Iterator
from typing import Any

from lark import Lark, Token, Tree, UnexpectedInput, v_args
from lark.tree import Meta
from lark.visitors import Transformer_NonRecursive

from modspec.diagnostics import MOST_ERRORS, Diagnostic, Span, SpecError
from modspec.resources import shipped_text
from modspec.syntax import tree
from modspec.syntax.errors import explain, span_of

_DECLARATION = re.compile(r"\s*(param|input|shared|module|model)\s+\w")


@functools.cache
def parser(*, strict: bool = False) -> Lark:
    # The basic lexer reads whole words; the contextual one would split `models` into `model s`.
    return Lark(
        shipped_text("grammar", "modspec.lark"),
        parser="lalr",
        lexer="basic",
        start=["spec", "expression"],
        propagate_positions=True,
        strict=strict,
    )


def keywords() -> list[str]:
    return sorted(text for each in parser().terminals if (text := each.pattern.value).isalpha())


def parse_spec(source: str, file: str = "") -> tree.Spec:
    spec: tree.Spec = _parse(source, "spec", file)
    return spec


def parse_expression(source: str) -> tree.Expression:
    expression: tree.Expression = _parse(source, "expression", "")
    return expression


def _parse(source: str, start: str, file: str) -> Any:
    return _TreeBuilder(file).transform(parse_tree(source, start, file))


def parse_tree(source: str, start: str = "spec", file: str = "") -> Tree[Token]:
    try:
        return parser().parse(source, start)
    except UnexpectedInput as unexpected:
        first = explain(unexpected, parser(), file, "the file")
    later = itertools.islice(_errors_after(first.span.line, source, file), MOST_ERRORS - 1)
    raise SpecError([first, *later])


def _errors_after(line: int, source: str, file: str) -> Iterator[Diagnostic]:
    """Parse each later declaration alone, so that one mistake does not hide the others."""
    lines = source.split("\n")
    starts = [n for n in range(line, len(lines)) if _DECLARATION.match(lines[n])]
    for start, stop in itertools.pairwise([*starts, len(lines)]):
        try:
            parser().parse("\n" * start + "\n".join(lines[start:stop]), "spec")
        except UnexpectedInput as unexpected:
            yield explain(unexpected, parser(), file, "the declaration")


@v_args(meta=True, inline=False)
class _TreeBuilder(Transformer_NonRecursive[Token, Any]):
    """One method for each rule of the grammar."""

    def __init__(self, file: str) -> None:
        super().__init__(visit_tokens=False)
        self._file = file

    def _span(self, meta: Meta) -> Span:
        return Span(meta.line, meta.column, meta.end_line, meta.end_column, self._file)

    def spec(self, _: Meta, items: list[Any]) -> tree.Spec:
        uses = tuple(item for item in items if isinstance(item, tree.Word))
        return tree.Spec(uses, tuple(item for item in items if isinstance(item, tree.Declaration)))

    def use(self, _: Meta, children: list[Token]) -> tree.Word:
        return tree.Word(children[0][1:-1], span_of(children[0], self._file))

    def shared(self, _: Meta, children: list[Any]) -> tree.Shared:
        return tree.Shared(*children)

    def value(self, _: Meta, children: list[Any]) -> tree.Value:
        return tree.Value(*children)

    def param(self, _: Meta, children: list[Any]) -> tree.Param:
        return tree.Param(*children)

    def input(self, _: Meta, children: list[Any]) -> tree.Input:
        name, kind, *axes = children
        return tree.Input(name, kind, tuple(axes))

    def module(self, _: Meta, children: list[Any]) -> tree.Module:
        name, parameters, body = children
        return tree.Module(name, body, parameters)

    def model(self, _: Meta, children: list[Any]) -> tree.Model:
        return tree.Model(*children)

    def parameters(self, _: Meta, children: list[Any]) -> tuple[tree.Parameter, ...]:
        return tuple(children)

    def parameter(self, _: Meta, children: list[Any]) -> tree.Parameter:
        return tree.Parameter(*children)

    def series(self, meta: Meta, stages: list[Any]) -> tree.Series:
        return tree.Series(self._span(meta), tuple(stages))

    def labelled(self, meta: Meta, children: list[Any]) -> tree.Labelled:
        label, body = children
        return tree.Labelled(self._span(meta), (body,), label)

    def sum(self, meta: Meta, children: list[Any]) -> tree.Arithmetic:
        return tree.Arithmetic(self._span(meta), tuple(children[::2]), tuple(children[1::2]))

    either = both = comparison = product = power = sum

    def conditional(self, meta: Meta, children: list[Any]) -> tree.Conditional:
        return tree.Conditional(self._span(meta), tuple(children))

    def binding(self, meta: Meta, children: list[Any]) -> tree.Binding:
        name, *operands = children
        return tree.Binding(self._span(meta), tuple(operands), name)

    def logical_not(self, meta: Meta, children: list[Any]) -> tree.Not:
        return tree.Not(self._span(meta), tuple(children))

    def negation(self, meta: Meta, children: list[Any]) -> tree.Negation:
        return tree.Negation(self._span(meta), tuple(children))

    def brackets(self, meta: Meta, children: list[Any]) -> Any:
        return (
            children[0] if len(children) == 1 else tree.Parallel(self._span(meta), tuple(children))
        )

    def call(self, meta: Meta, children: list[Any]) -> tree.Call:
        name, *arguments = children
        return tree.Call(self._span(meta), tree.Reference(name.span, name.text), tuple(arguments))

    def argument(self, _: Meta, children: list[Any]) -> tree.Argument:
        return tree.Argument(*children)

    def reference(self, meta: Meta, children: list[Token]) -> tree.Reference:
        return tree.Reference(self._span(meta), str(children[0]))

    def number(self, meta: Meta, children: list[Token]) -> tree.Number:
        return tree.Number(self._span(meta), str(children[0]))

    def text(self, meta: Meta, children: list[Token]) -> tree.Text:
        return tree.Text(self._span(meta), children[0][1:-1])

    def true(self, meta: Meta, _: list[Any]) -> tree.Boolean:
        return tree.Boolean(self._span(meta), True)

    def false(self, meta: Meta, _: list[Any]) -> tree.Boolean:
        return tree.Boolean(self._span(meta), False)

    def name(self, _: Meta, children: list[Token]) -> tree.Word:
        return tree.Word(str(children[0]), span_of(children[0], self._file))

    label = operator = dynamic_axis = name
