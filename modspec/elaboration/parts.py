"""Shape inference. A `Part` becomes IR, with weights of its own, each time it is fed a shape."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from modspec import ir, limits
from modspec.diagnostics import Note, Span, each_of, error
from modspec.elaboration.budget import Budget
from modspec.primitives.base import Misfit, Primitive
from modspec.shapes import Shape, describe

_KIND_FIXES = {
    "index": "turn the integers into vectors with `Embed` first",
    "image": "put `Flatten`, `Mean` or `Patches` before it",
    "mask": "pass a mask by name, as in `Attend(mask = keep)`",
}


@dataclass(frozen=True)
class Part:
    span: Span
    make: Callable[[Shape, "Builder"], ir.Node]


class Builder:
    """Feeds parts their shapes, and knows those of the values and shared parts so far."""

    def __init__(self, budget: Budget, inputs: Mapping[str, Shape]) -> None:
        self._budget = budget
        self.values = dict(inputs)
        self.first_uses: dict[str, ir.Shared] = {}

    def __call__(self, part: Part, input: Shape) -> ir.Node:
        with self._budget.step(part.span):
            node = part.make(input, self)
        if node.unrolled_parts > limits.UNROLLED_PARTS:
            message = f"unrolled, this has more than {limits.UNROLLED_PARTS:,} parts"
            raise error("too-large", message, part.span, "use fewer copies")
        if node.weight_count > limits.WEIGHTS:
            message = f"this has more than {limits.WEIGHTS:.0e} weights"
            raise error("too-large", message, part.span, "make it narrower")
        return node


def primitive(
    definition: Primitive, span: Span, reals: tuple[tuple[str, Fraction], ...] = ()
) -> Part:
    def make(input: Shape, feed: Builder) -> ir.Node:
        applied, chosen, routing = definition, None, input[0].routing
        try:
            _check_operands(definition, input)
            if routing:
                applied = definition.among_experts(routing.experts)
            output = applied.output(input)
        except Misfit as refusal:
            message = f"`{definition.name}` {refusal.problem}; it is fed {describe(input)}"
            raise error("shape", message, span, refusal.fix) from None
        if any(len(a) > 200 if isinstance(a, str) else a > limits.AXIS_LENGTH for a in output.axes):
            raise error("too-large", "this makes an axis too long", span, "feed it less")
        if routing and applied is not definition:
            name = routing.value
            chosen = ir.Read(span=span, input=input, output=feed.values[name], name=name)
        return ir.Apply(
            span=span, input=input, output=(output,), primitive=applied, mask=chosen, reals=reals
        )

    return Part(span, make)


def _check_operands(definition: Primitive, input: Shape) -> None:
    arity, kinds = definition.arity, definition.kinds
    input = definition.checked_inputs(input)
    if arity == 1 and len(input) > 1:
        raise Misfit("takes one tensor", "join the branches first, by `Concat` or `(a + b) / 2`")
    if len(input) != (arity or max(definition.least_arity, len(input))):
        fix = "put branches in brackets before it, with commas between"
        raise Misfit(f"takes a tuple of {arity or 'several'}", fix)
    for tensor in input:
        if tensor.kind not in kinds:
            own_input = f"feed it an input that is declared as `{kinds[0]}[…]`"
            fix = _KIND_FIXES[tensor.kind] if "float" in kinds else own_input
            raise Misfit(f"takes {' or '.join(kinds)} tensors", fix)


def read(name: str, span: Span) -> Part:
    def make(input: Shape, feed: Builder) -> ir.Node:
        if name not in feed.values:
            message = f"`{name}` is used before it has been computed"
            raise error(
                "unknown-name", message, span, f"move `let {name}` above the one that uses it"
            )
        return ir.Read(span=span, input=input, output=feed.values[name], name=name)

    return Part(span, make)


def let(name: str, value: Part, body: Part, span: Span) -> Part:
    def make(input: Shape, feed: Builder) -> ir.Node:
        computed = feed(value, input)
        feed.values[name] = computed.output
        rest = feed(body, input)
        if all(need.name != name for need in rest.needs):
            if not computed.has_layers:
                return rest
            message = f"the value `{ir.written_name(name)}` is never used"
            raise error(
                "unused-value", message, value.span, "name it as a later stage, or remove it"
            )
        return ir.Let(span=span, input=input, output=rest.output, parts=(computed, rest), name=name)

    return Part(span, make)


def series(stages: Sequence[Part], span: Span) -> Part:
    def make(input: Shape, feed: Builder) -> ir.Node:
        nodes, shape = [], input
        for stage in stages:
            nodes.append(feed(stage, shape))
            shape = nodes[-1].output
        return ir.Series(span=span, input=input, output=shape, parts=tuple(nodes))

    return Part(span, make)


def parallel(branches: Sequence[Part], span: Span) -> Part:
    def make(input: Shape, feed: Builder) -> ir.Node:
        nodes = tuple(each_of(branches, lambda branch: feed(branch, input)))
        output = tuple(tensor for node in nodes for tensor in node.output)
        if len(output) > limits.TUPLE_LENGTH:
            message = f"this tuple has more than {limits.TUPLE_LENGTH} tensors"
            raise error("too-large", message, span, "add the branches instead")
        return ir.Parallel(span=span, input=input, output=output, parts=nodes)

    return Part(span, make)


def total(terms: Sequence[Part], span: Span) -> Part:
    def make(input: Shape, feed: Builder) -> ir.Node:
        first, *others = nodes = tuple(each_of(terms, lambda term: feed(term, input)))
        for other in others:
            if other.output != first.output:
                raise error(
                    "shape",
                    f"cannot add {describe(first.output)} and {describe(other.output)}",
                    other.span,
                    "make both shapes equal, or write `Broadcast(…)` around the smaller",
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
    def make(input: Shape, feed: Builder) -> ir.Node:
        node = feed(body, input)
        if check:
            check(node)
        return kind(span=span, input=input, output=node.output, parts=(node,), **fields)

    return Part(span, make)


def repeat(count: int, body: Part, span: Span) -> Part:
    def make(input: Shape, feed: Builder) -> ir.Node:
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
    for tensor in shape:
        if tensor.kind in ("index", "mask"):
            raise error("shape", f"{tensor} cannot be {verb}", span, _KIND_FIXES[tensor.kind])
