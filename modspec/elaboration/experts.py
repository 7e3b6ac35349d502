"""`Experts`: a mixture of experts, built from a router, a choice and one expert's body."""

from collections.abc import Mapping
from fractions import Fraction

from modspec import ir, limits
from modspec.diagnostics import Span
from modspec.elaboration import parts
from modspec.elaboration.parts import Part
from modspec.elaboration.values import Definition, Given, as_count, as_part, wrong_value
from modspec.primitives.atoms import Linear
from modspec.primitives.routing import BALANCE, CHOSEN, Choose, Combine, Dispatch

_LOGITS = "logits#experts"
_USAGE = (
    "`Experts(count, active, expert)` runs `active` of `count` copies of `expert` on each token"
)


def _experts(arguments: Mapping[str, Given], span: Span) -> Part:
    count = as_count(arguments["count"], "`count` of `Experts`", 1, limits.AXIS_LENGTH)
    active = as_count(arguments["active"], "`active` of `Experts`", 1, count)
    expert = as_part(arguments["expert"], "`expert` of `Experts`", _USAGE)
    router = parts.primitive(Linear.model_construct(out=count), span)
    if "router" in arguments:
        router = as_part(arguments["router"], "`router` of `Experts`", _USAGE)
    balance = arguments.get("balance", Given(BALANCE, span))
    if not isinstance(balance.value, Fraction) or balance.value < 0:
        raise wrong_value("`balance`", "a number that is 0 or more", balance, "0 turns it off")
    # A softmax over one choice is always 1, which would leave the router without a gradient.
    normalize = arguments.get("normalize", Given(active > 1, span))
    if not isinstance(normalize.value, bool):
        raise wrong_value("`normalize`", "`true` or `false`", normalize, _USAGE)

    def fed(*branches: Part, to: Part) -> Part:
        return parts.series([parts.parallel(branches, span), to], span)

    logits, chosen = parts.read(_LOGITS, span), parts.read(CHOSEN, span)
    choose = parts.primitive(Choose.model_construct(count=count, active=active), span)
    dispatch = parts.primitive(Dispatch.model_construct(count=count), span)
    combine = parts.primitive(
        Combine(normalize=normalize.value, balance=float(balance.value)),
        span,
        reals=(("balance", balance.value),),
    )
    routed = fed(parts.series((), span), chosen, to=dispatch)
    outputs = parts.series(
        [routed, parts.wrapped(ir.Labelled, expert, span, label="experts")], span
    )
    mixture = parts.let(
        CHOSEN, parts.series([logits, choose], span), fed(outputs, logits, chosen, to=combine), span
    )
    return parts.let(
        _LOGITS, parts.wrapped(ir.Labelled, router, span, label="router"), mixture, span
    )


EXPERTS = Definition(
    "Experts",
    ("count", "active", "expert", "router", "normalize", "balance"),
    ("count", "active", "expert"),
    _USAGE,
    _experts,
)
