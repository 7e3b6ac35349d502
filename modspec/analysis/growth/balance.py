"""Warns of weights that never get a gradient, and of steps far from their planned strength."""

from collections.abc import Iterator

from modspec.analysis.circuit import PlannedWeight, pattern
from modspec.analysis.growth.movement import MOST_IMBALANCE, Movements, roughly
from modspec.diagnostics import Diagnostic, Note


def without_gradient(movements: Movements) -> Diagnostic | None:
    report = movements.report
    learning = [weight for weight in report.weights if weight.scale]
    zeros = [weight for weight in report.weights if not weight.start]
    # A weight that starts at 0 wakes once it has a gradient, and may then wake others.
    asleep = {*zeros, *(weight for weight in learning if weight.is_bias)}
    while zeros:
        movements = Movements(report, asleep)
        if not (woken := {w for w in asleep if w.scale and movements.leverage(w)}):
            break
        asleep -= woken
    if not (dead := [weight for weight in learning if not movements.leverage(weight)]):
        return None

    names = list(dict.fromkeys(f"`{pattern(weight.path, '*')}`" for weight in dead))
    listed = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
    blocking = [weight for weight in zeros if weight in asleep]
    culprit: PlannedWeight = (blocking or dead)[0]
    fix = "feed it a signal that is not always 0, and use its output in a way that depends on it"
    if blocking:
        fix = "remove `init = 0` here: zeros stay put before `ReLU`, or in series with other zeros"
    others = dict.fromkeys(w.span for w in blocking if w.span != culprit.span)
    notes = tuple(Note(span, "this stays at 0 too") for span in others)[:3]
    message = f"{listed} can never get a gradient"
    return Diagnostic("no-gradient", message, culprit.span, fix, notes, "warning")


def unbalanced(movements: Movements) -> Iterator[Diagnostic]:
    """For a model whose counts are written as numbers, so that no param shows the drift."""
    site = max(movements.sites().values(), key=lambda site: site.imbalance)
    if site.imbalance > MOST_IMBALANCE:
        weight, ratio = site.weight, site.movement / site.share
        yield Diagnostic(
            "unbalanced",
            f"a step in `{pattern(weight.path[:-1], '*')}` is estimated to move the output "
            f"{roughly(ratio)} times as far as planned",
            weight.span,
            "keep the signal near size 1: write a deep stack as `Repeat(n, Residual(1 / n, …))`",
            severity="warning",
        )
