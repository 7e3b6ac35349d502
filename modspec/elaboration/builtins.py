"""The names that the compiler itself provides: the primitives, and a few combinators."""

from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from pydantic import ValidationError

from modspec import ir, limits
from modspec.diagnostics import Span, error
from modspec.elaboration import parts
from modspec.elaboration.experts import EXPERTS
from modspec.elaboration.parts import Builder, Part
from modspec.elaboration.sharing import UNEMBED_USAGE, tied_head
from modspec.elaboration.values import Definition, Given, Value, as_count, as_part, wrong_value
from modspec.formulas import Size, formula_of
from modspec.primitives import PRIMITIVES
from modspec.primitives.base import Primitive
from modspec.shapes import Shape, describe

_MODIFIER_FIXES = {
    "mass": "`mass = 0` freezes a part",
    "sensitivity": "a sensitivity has no sign",
    "bound": "`bound = 1` keeps the weights where the theory holds",
}


def with_modifier(name: str, given: Given, body: Part, span: Span) -> Part:
    """Apply `mass`, `sensitivity` or `bound` to a call."""
    number = given.value
    if not isinstance(number, Fraction) or number < 0 or (name == "bound" and not number):
        expected = "a number above 0" if name == "bound" else "a number that is 0 or more"
        raise wrong_value(f"`{name}`", expected, given, _MODIFIER_FIXES[name])
    if name == "mass":
        return parts.with_mass(float(number), body, span)
    if name == "bound":
        return parts.wrapped(ir.WithBound, body, span, bound=float(number))
    return parts.wrapped(ir.WithSensitivity, body, span, sensitivity=float(number))


def _plain(value: Value) -> object:
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    if isinstance(value, Fraction):
        return int(value) if value.denominator == 1 else float(value)
    return value


def _traced(validated: Any, given: Any) -> object:
    """Validation has made plain `int`s of the sizes."""
    if isinstance(validated, tuple):
        return tuple(map(_traced, validated, given))
    return Size.of(formula_of(given)) if type(validated) is int else validated


def _primitive(kind: type[Primitive]) -> Definition:
    fields = kind.model_fields
    usage = f"`{kind.signature()}`: {kind.summary()}"

    def instantiate(arguments: Mapping[str, Given], span: Span) -> Part:
        given = {name: value for name, (value, _) in arguments.items() if name in fields}
        values = {name: _plain(value) for name, value in given.items()}
        try:
            valid = kind.model_validate(values)
        except ValidationError as invalid:
            name = str(invalid.errors()[0]["loc"][0])
            what, expected = f"`{name}` of `{kind.__name__}`", str(fields[name].description)
            fix = kind.fix_for_argument(name, values[name]) or usage
            raise wrong_value(what, expected, arguments[name], fix) from None
        traced = {name: _traced(getattr(valid, name), value) for name, value in given.items()}
        reals = tuple(
            (name, value)
            for name, value in given.items()
            if isinstance(value, Fraction) and type(traced[name]) is float
        )
        part = parts.primitive(valid.model_copy(update=traced), span, reals)
        further = [
            as_part(arguments[name], f"`{name}`", usage)
            for name in kind.further_inputs
            if name in arguments
        ]
        if "mask" in arguments and kind.takes_mask:
            further.append(_mask(arguments["mask"]))
        elif "mask" in arguments:
            part = _masked(part, _mask(arguments["mask"]))
        if not further:
            return part
        return parts.series([parts.parallel([parts.series((), span), *further], span), part], span)

    required = tuple(name for name, field in fields.items() if field.is_required())
    return Definition(kind.__name__, kind.parameters(), required, usage, instantiate)


def _mask(given: Given) -> Part:
    fix = "declare `input keep: mask[?time]`, and write `mask = keep`"
    mask = as_part(given, "`mask`", fix)

    def make(input: Shape, feed: Builder) -> ir.Node:
        node = feed(mask, input)
        if any(tensor.kind != "mask" for tensor in node.output):
            raise error("shape", f"{describe(node.output)} is not a mask", given.span, fix)
        return node

    return Part(given.span, make)


def _masked(primitive: Part, mask: Part) -> Part:
    def make(input: Shape, feed: Builder) -> ir.Node:
        node, given = feed(primitive, input), feed(mask, input)
        read = next((need for need in given.needs if need.output == given.output), None)
        if not isinstance(read, ir.Read) or [x.axes for x in given.output] != [(input[0].time,)]:
            message = f"{describe(given.output)} is not a mask input as long as {describe(input)}"
            raise error("shape", message, mask.span, "give the mask the sequence's own axis")
        assert isinstance(node, ir.Apply)
        if read.output[0].is_packed and not node.primitive.takes_documents(input):
            message = f"`{node.primitive.name}` cannot keep documents apart here"
            raise error("shape", message, mask.span, "give it a `mask[…]`, or none")
        return node.with_parts((), mask=read)

    return Part(primitive.span, make)


def _unembed(arguments: Mapping[str, Given], span: Span) -> Part:
    return tied_head(as_part(arguments["table"], "`table` of `Unembed`", UNEMBED_USAGE), span)


_REPEAT_USAGE = "`Repeat(n, body)` puts `n` copies of `body` in series"


def _repeat(arguments: Mapping[str, Given], span: Span) -> Part:
    count = as_count(arguments["n"], "`n` of `Repeat`", 0, limits.UNROLLED_PARTS)
    return parts.repeat(
        count, as_part(arguments["body"], "`body` of `Repeat`", _REPEAT_USAGE), span
    )


BUILTINS: Mapping[str, Definition] = {
    "Identity": Definition(
        "Identity", (), (), "`Identity` passes its input on", lambda _, span: parts.series((), span)
    ),
    "Repeat": Definition("Repeat", ("n", "body"), ("n", "body"), _REPEAT_USAGE, _repeat),
    "Experts": EXPERTS,
    "Unembed": Definition("Unembed", ("table",), ("table",), UNEMBED_USAGE, _unembed),
    **{name: _primitive(kind) for name, kind in PRIMITIVES.items()},
}
