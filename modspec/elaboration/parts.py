"""Shape inference. A `Part` becomes IR, with weights of its own, each time it is fed a shape."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from modspec import ir, limits
from modspec.diagnostics import Note, Span, SpecError, error
from modspec.elaboration.budget import Budget
from modspec.primitives.base import Misfit, Primitive
from modspec.shapes import Shape, describe

Feed = Callable[["Part", Shape], ir.Node]

_KIND_FIXES = {
    "index": "turn the integers into vectors with `Embed` first",
    "image": "put `Flatten` before it",
    "float": "feed it the model's input, declared as `index[…]`",
}


@dataclass(frozen=True)
class Part:
    span: Span
    make: Callable[[Shape, Feed], ir.Node]


def build(root: Part, shape: Shape, budget: Budget) -> ir.Node:
    def feed(part: Part, input: Shape) -> ir.Node:
        with budget.step(part.span):
            node = part.make(input, feed)
        if node.unrolled_parts > limits.UNROLLED_PARTS:
            message = f"unrolled, this has more than {limits.UNROLLED_PARTS:,} parts"
            raise error("too-large", message, part.span, "use fewer copies")
        return node

    return feed(root, shape)


def primitive(definition: Primitive, span: Span) -> Part:
    def misfit(problem: str, fix: str, input: Shape) -> SpecError:
        message = f"`{definition.name}` {problem}, but is fed {describe(input)}"
        return error("shape", message, span, fix)

    def make(input: Shape, _: Feed) -> ir.Node:
        if len(input) != definition.arity == 1:
            fix = "add the branches instead, as in `(a + b) / 2`, or move it into each branch"
            raise misfit("takes one tensor", fix, input)
        if len(input) != definition.arity:
            fix = f"put {definition.arity} branches in brackets before it, with commas between"
            raise misfit(f"takes a tuple of {definition.arity}", fix, input)
        for tensor in input:
            if tensor.kind not in definition.kinds:
                problem = f"takes {' or '.join(definition.kinds)} tensors"
                given = "float" if definition.kinds == ("index",) else tensor.kind
                raise misfit(problem, _KIND_FIXES[given], input)
        try:
            output = definition.output(input)
        except Misfit as refusal:
            message = f"`{definition.name}` {refusal.problem}; it is fed {describe(input)}"
            raise error("shape", message, span, refusal.fix) from None
        return ir.Apply(span=span, input=input, output=(output,), primitive=definition)

    return Part(span, make)


def series(stages: Sequence[Part], span: Span) -> Part:
    def make(input: Shape, feed: Feed) -> ir.Node:
        nodes, shape = [], input
        for stage in stages:
            nodes.append(feed(stage, shape))
            shape = nodes[-1].output
        return ir.Series(span=span, input=input, output=shape, parts=tuple(nodes))

    return Part(span, make)


def parallel(branches: Sequence[Part], span: Span) -> Part:
    def make(input: Shape, feed: Feed) -> ir.Node:
        nodes = tuple(feed(branch, input) for branch in branches)
        output = tuple(tensor for node in nodes for tensor in node.output)
        if len(output) > limits.TUPLE_LENGTH:
            message = f"this tuple has more than {limits.TUPLE_LENGTH} tensors"
            raise error("too-large", message, span, "add the branches instead")
        return ir.Parallel(span=span, input=input, output=output, parts=nodes)

    return Part(span, make)


def total(terms: Sequence[Part], span: Span) -> Part:
    def make(input: Shape, feed: Feed) -> ir.Node:
        first, *others = nodes = tuple(feed(term, input) for term in terms)
        for other in others:
            if other.output != first.output:
                raise error(
                    "shape",
                    f"cannot add {describe(first.output)} and {describe(other.output)}",
                    other.span,
                    "make both shapes equal: nothing broadcasts",
                    *([] if first.span == other.span else [Note(first.span, "the first term")]),
                )
        _require_floats(first.output, "added", span)
        return ir.Sum(span=span, input=input, output=first.output, parts=nodes)

    return Part(span, make)


def scaled(factor: Fraction, body: Part, span: Span) -> Part:
    def check(node: ir.Node) -> None:
        _require_floats(node.output, "scaled", span)

    return wrapped(ir.Scaled, body, span, check, factor=factor)


def with_mass(mass: float, body: Part, span: Span) -> Part:
    def check(node: ir.Node) -> None:
        if mass and not node.mass:
            message = "this part has no weights that learn, so it cannot be given a mass"
            raise error("massless", message, span, "remove `mass`, or unfreeze a weight inside")

    return wrapped(ir.WithMass, body, span, check, total=mass)


def wrapped(
    kind: type[ir.Wrapper],
    body: Part,
    span: Span,
    check: Callable[[ir.Node], None] | None = None,
    **fields: Any,
) -> Part:
    def make(input: Shape, feed: Feed) -> ir.Node:
        node = feed(body, input)
        if check:
            check(node)
        return kind(span=span, input=input, output=node.output, parts=(node,), **fields)

    return Part(span, make)


def repeat(count: int, body: Part, span: Span) -> Part:
    def make(input: Shape, feed: Feed) -> ir.Node:
        counts: list[int] = []
        nodes, shape, left = [], input, count
        while left:
            nodes.append(node := feed(body, shape))
            counts.append(left if node.output == shape else 1)
            shape, left = node.output, left - counts[-1]
        whole = ir.Repeat(
            span=span, input=input, output=shape, parts=tuple(nodes), counts=tuple(counts)
        )
        if whole.repeat_depth > limits.NESTED_REPEATS:
            message = f"more than {limits.NESTED_REPEATS} repeats are inside one another"
            raise error("too-large", message, span, "multiply their counts instead")
        return whole

    return Part(span, make)


def _require_floats(shape: Shape, verb: str, span: Span) -> None:
    if any(tensor.kind == "index" for tensor in shape):
        raise error("shape", f"{describe(shape)} cannot be {verb}", span, _KIND_FIXES["index"])
