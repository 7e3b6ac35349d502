"""Decides whether a model is well-normed, and works out each weight's scale."""

from collections.abc import Sequence

from modspec import ir
from modspec.analysis import rejections
from modspec.analysis.circuit import Signal
from modspec.analysis.propagation import Place, Propagation
from modspec.analysis.report import Report, WeightReport
from modspec.diagnostics import Diagnostic, SpecError


def check(model: ir.Model, warnings: Sequence[Diagnostic] = ()) -> Report:
    """Raises `SpecError` with every rejection that it finds."""
    if not model.body.mass:
        raise SpecError([*warnings, rejections.nothing_learns(model)])
    walk, input = Propagation(), Signal(size=1.0)
    outputs = walk.visit(model.body, (input,), Place((), 1 / model.body.mass))
    reach = walk.circuit.reach(outputs)

    # An extreme scale is only a symptom where a repeat has compounded.
    if not any(code == "compounding" for code, _ in walk.errors):
        for (path, share), _, output, span in walk.uses:
            if share:
                walk.reject(rejections.unusable_scale(path, share, reach[output], span))
    walk.reject(rejections.unusable_sensitivity(model, reach[input]) if not walk.errors else None)
    if walk.errors:
        raise SpecError(sorted([*warnings, *walk.errors.values()], key=lambda each: each.span))

    return Report(
        model=model,
        sensitivity=reach[input],
        assumptions=tuple(f"{text} ({_on(lines)})" for text, lines in walk.assumptions.items()),
        warnings=tuple(warnings),
        weights=tuple(
            WeightReport(path, weight, share, share and share / reach[output])
            for (path, share), weight, output, _ in walk.uses
        ),
        parts=tuple(walk.parts),
    )


def _on(lines: set[int]) -> str:
    return f"line{'s' if len(lines) > 1 else ''} {', '.join(map(str, sorted(lines)))}"
