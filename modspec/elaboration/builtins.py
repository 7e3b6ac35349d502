"""The names that the compiler itself provides: the primitives, `Identity` and `Repeat`."""

from collections.abc import Mapping
from fractions import Fraction

from pydantic import ValidationError

from modspec import ir, limits
from modspec.diagnostics import Span
from modspec.elaboration import parts
from modspec.elaboration.parts import Part
from modspec.elaboration.values import Definition, Given, as_count, as_part, wrong_value
from modspec.primitives import PRIMITIVES
from modspec.primitives.base import Primitive


def with_modifier(name: str, given: Given, body: Part, span: Span) -> Part:
    """Apply `mass = …` or `sensitivity = …` to a call."""
    if not isinstance(given.value, Fraction) or given.value < 0:
        fix = "`mass = 0` freezes a part" if name == "mass" else "a sensitivity has no sign"
        raise wrong_value(f"`{name}`", "a number that is 0 or more", given, fix)
    if name == "mass":
        return parts.with_mass(float(given.value), body, span)
    return parts.wrapped(ir.WithSensitivity, body, span, sensitivity=float(given.value))


def _primitive(kind: type[Primitive]) -> Definition:
    fields = kind.model_fields
    usage = f"`{kind.signature()}`: {kind.summary()}"

    def instantiate(arguments: Mapping[str, Given], span: Span) -> Part:
        values = {
            name: (int if value.denominator == 1 else float)(value)
            if isinstance(value, Fraction)
            else value
            for name, (value, _) in arguments.items()
        }
        try:
            return parts.primitive(kind.model_validate(values), span)
        except ValidationError as invalid:
            name = str(invalid.errors()[0]["loc"][0])
            what, expected = f"`{name}` of `{kind.__name__}`", str(fields[name].description)
            raise wrong_value(what, expected, arguments[name], usage) from None

    required = tuple(name for name, field in fields.items() if field.is_required())
    return Definition(kind.__name__, tuple(fields), required, usage, instantiate)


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
    **{name: _primitive(kind) for name, kind in PRIMITIVES.items()},
}
