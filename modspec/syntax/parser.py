"""Parses text with the Lark grammar, and builds the syntax tree."""

import functools
from importlib import resources
from typing import Any

from lark import Lark, Token, Tree, UnexpectedInput, v_args
from lark.tree import Meta
from lark.visitors import Transformer_NonRecursive

from modspec import limits
from modspec.diagnostics import START, Span, error
from modspec.syntax import tree
from modspec.syntax.mistakes import explain, span_of


def grammar_file(name: str) -> str:
    return resources.files("modspec.grammar").joinpath(name).read_text(encoding="utf-8")


@functools.cache
def parser(*, strict: bool = False) -> Lark:
    # The basic lexer reads whole words; the contextual one would split `models` into `model s`.
    return Lark(
        grammar_file("modspec.lark"),
        parser="lalr",
        lexer="basic",
        start=["spec", "series"],
        propagate_positions=True,
        strict=strict,
    )


def parse_spec(source: str) -> tree.Spec:
    spec: tree.Spec = _parse(source, "spec")
    return spec


def parse_expression(source: str) -> tree.Expression:
    expression: tree.Expression = _parse(source, "series")
    return expression


def _parse(source: str, start: str) -> Any:
    if len(source) > limits.SOURCE_CHARACTERS:
        raise error(
            "too-large",
            f"the spec is longer than {limits.SOURCE_CHARACTERS:,} characters",
            START,
            "write repeated parts once, with `module` and `Repeat`",
        )
    try:
        parsed: Tree[Token] = parser().parse(source, start)
    except UnexpectedInput as unexpected:
        raise explain(unexpected, parser()) from None
    return _TreeBuilder().transform(parsed)


def _span(meta: Meta) -> Span:
    return Span(meta.line, meta.column, meta.end_line, meta.end_column)


@v_args(meta=True, inline=False)
class _TreeBuilder(Transformer_NonRecursive[Token, Any]):
    """One method for each rule of the grammar."""

    def spec(self, _: Meta, declarations: list[Any]) -> tree.Spec:
        def every(kind: type) -> tuple[Any, ...]:
            return tuple(each for each in declarations if isinstance(each, kind))

        return tree.Spec(*map(every, (tree.Param, tree.Input, tree.Module, tree.Model)))

    def param(self, _: Meta, children: list[Any]) -> tree.Param:
        return tree.Param(*children)

    def input(self, _: Meta, children: list[Any]) -> tree.Input:
        name, kind, *axes = children
        return tree.Input(name, kind, tuple(axes))

    def module(self, _: Meta, children: list[Any]) -> tree.Module:
        return tree.Module(*children)

    def model(self, _: Meta, children: list[Any]) -> tree.Model:
        return tree.Model(*children)

    def parameters(self, _: Meta, children: list[Any]) -> tuple[tree.Parameter, ...]:
        return tuple(children)

    def parameter(self, _: Meta, children: list[Any]) -> tree.Parameter:
        return tree.Parameter(*children)

    def series(self, meta: Meta, stages: list[Any]) -> tree.Series:
        return tree.Series(_span(meta), tuple(stages))

    def labelled(self, meta: Meta, children: list[Any]) -> tree.Labelled:
        label, body = children
        return tree.Labelled(_span(meta), (body,), label)

    def sum(self, meta: Meta, children: list[Any]) -> tree.Arithmetic:
        return tree.Arithmetic(_span(meta), tuple(children[::2]), tuple(children[1::2]))

    product = power = sum

    def negation(self, meta: Meta, children: list[Any]) -> tree.Negation:
        return tree.Negation(_span(meta), tuple(children))

    def brackets(self, meta: Meta, children: list[Any]) -> Any:
        return children[0] if len(children) == 1 else tree.Parallel(_span(meta), tuple(children))

    def call(self, meta: Meta, children: list[Any]) -> tree.Call:
        name, *arguments = children
        return tree.Call(_span(meta), tree.Reference(name.span, name.text), tuple(arguments))

    def argument(self, _: Meta, children: list[Any]) -> tree.Argument:
        return tree.Argument(*children)

    def reference(self, meta: Meta, children: list[Token]) -> tree.Reference:
        return tree.Reference(_span(meta), str(children[0]))

    def number(self, meta: Meta, children: list[Token]) -> tree.Number:
        return tree.Number(_span(meta), str(children[0]))

    def true(self, meta: Meta, _: list[Any]) -> tree.Boolean:
        return tree.Boolean(_span(meta), True)

    def false(self, meta: Meta, _: list[Any]) -> tree.Boolean:
        return tree.Boolean(_span(meta), False)

    def name(self, _: Meta, children: list[Token]) -> tree.Word:
        return tree.Word(str(children[0]), span_of(children[0]))

    label = additive = multiplicative = exponent = dynamic_axis = name
