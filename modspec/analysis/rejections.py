"""The ways in which a model fails to be well-normed, each with its message."""

from modspec import ir
from modspec.analysis.circuit import Path, Signal
from modspec.analysis.report import pattern
from modspec.diagnostics import Diagnostic, Span

_ROUNDING = 1e-9
_MOST_COMPOUNDING = 10.0
_SCALE_RANGE = (1e-30, 1e30)


def exceeds_one(size: float) -> bool:
    return size > 1 + _ROUNDING


def input_too_large(atom: ir.Apply, path: Path, input: Signal) -> Diagnostic:
    name = pattern(path, "*")
    return Diagnostic(
        "input-too-large",
        f"`{name}` is not well-normed: its input has size {input.size:.10g}, and the limit is 1",
        atom.span,
        f"put `RMSNorm` before `{name}`, or keep the size down: "
        "`Residual(1/2, a)` mixes where `Identity + a` adds",
        (input.growth,) if input.growth else (),
    )


def not_lipschitz(bond: ir.Apply) -> Diagnostic:
    message = f"`{bond.primitive.name}` has no Lipschitz constant, so no step can be planned for it"
    return Diagnostic("not-lipschitz", message, bond.span, "use `Sigmoid`, which is a smooth step")


def compounding(repeat: ir.Repeat, sensitivity: float) -> Diagnostic | None:
    most = _MOST_COMPOUNDING * (1 + _ROUNDING)
    if 1 / most <= sensitivity <= most:
        return None
    copies = sum(repeat.counts)
    each = sensitivity ** (1 / copies)
    fix = f"make the body a `Residual(1/{max(copies, 2)}, …)` with a branch of sensitivity 1"
    if 0 < each < float("inf"):
        fix = f"each copy has sensitivity {each:.6g}: divide the body by that, or {fix}"
    fix += "; to keep the model as it is, declare `sensitivity = 1` on the body"
    return Diagnostic(
        "compounding",
        f"this repeat compounds to a sensitivity of {sensitivity:.4g}, outside 0.1 to 10, so "
        "the scales before it would depend exponentially on depth",
        repeat.span,
        fix,
    )


def unusable_scale(path: Path, share: float, reach: float, span: Span) -> Diagnostic | None:
    name = pattern(path, "*")
    if not reach:
        return Diagnostic(
            "no-effect",
            f"`{name}` learns, but every path from it to the output has sensitivity 0",
            span,
            "use its output, with no zero factor after it, or freeze it with `mass = 0`",
        )
    if _SCALE_RANGE[0] <= share / reach <= _SCALE_RANGE[1]:
        return None
    return Diagnostic(
        "extreme-scale",
        f"`{name}` would have a scale of {share / reach:.3g}, which float32 steps cannot take",
        span,
        "bring the masses, and the factors after it, nearer to 1",
    )


def nothing_learns(model: ir.Model) -> Diagnostic:
    fix = "give a weight a mass above 0" if model.weight_count else "add an atom, like `Linear`"
    return Diagnostic("nothing-learns", f"nothing in `{model.name}` learns", model.span, fix)


def unusable_sensitivity(model: ir.Model, sensitivity: float) -> Diagnostic | None:
    if sensitivity < float("inf"):
        return None
    message = f"the sensitivity of `{model.name}` is too large for a float"
    return Diagnostic("extreme-scale", message, model.span, "bring its factors nearer to 1")
