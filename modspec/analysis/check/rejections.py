"""The ways in which a model fails to be well-normed, each with its message."""

import math

from modspec import ir
from modspec.analysis.circuit import PlannedWeight, Step, pattern
from modspec.diagnostics import Diagnostic

_SCALE_RANGE = (1e-30, 1e30)


def is_discontinuous(step: Step) -> bool:
    return math.inf in step.sensitivities and all(x.size < 1e100 for x in step.inputs)


def not_lipschitz(step: Step) -> Diagnostic:
    assert step.bond is not None
    message = f"`{step.bond.name}` has no Lipschitz constant, so no step can be planned for it"
    return Diagnostic("not-lipschitz", message, step.span, "use `Sigmoid`, which is a smooth step")


def unusable_scale(weight: PlannedWeight, leverage: float) -> Diagnostic | None:
    if leverage and _SCALE_RANGE[0] <= weight.share / leverage <= _SCALE_RANGE[1]:
        return None
    name = pattern(weight.path, "*")
    if not leverage:
        return Diagnostic(
            "no-effect",
            f"`{name}` learns, but every path from it to the output has sensitivity 0",
            weight.span,
            "use its output, with no zero factor after it, or freeze it with `mass = 0`",
        )
    return Diagnostic(
        "extreme-scale",
        f"`{name}` would have a scale of {weight.share / leverage:.3g}, which float32 steps "
        "cannot take",
        weight.span,
        "bring the masses, and the factors after it, nearer to 1",
    )


def nothing_learns(model: ir.Model) -> Diagnostic:
    fix = "give a weight a mass above 0" if model.weight_count else "add an atom, like `Linear`"
    return Diagnostic("nothing-learns", f"nothing in `{model.name}` learns", model.span, fix)


def unusable_sensitivity(model: ir.Model) -> Diagnostic:
    message = f"the sensitivity of `{model.name}` is too large for a float"
    return Diagnostic("extreme-scale", message, model.span, "bring its factors nearer to 1")
