"""Decides whether a model is well-normed, and works out each weight's scale."""

import math
from collections.abc import Sequence

from modspec import ir
from modspec.analysis import rejections
from modspec.analysis.circuit import Region, Signal
from modspec.analysis.propagation import Place, Propagation
from modspec.analysis.report import Assumption, Report, WeightReport
from modspec.diagnostics import Diagnostic, Sources, SpecError

_BOUNDED_WEIGHTS = "weights stay at norm 1 or less"
_SMALL_BIASES = "biases stay small enough to add nothing to a size"


def check(model: ir.Model, sources: Sources, warnings: Sequence[Diagnostic]) -> Report:
    """Raises `SpecError` with every rejection that it finds."""
    if not model.body.mass:
        raise SpecError([*warnings, rejections.nothing_learns(model)])
    inputs = {name: Signal(tensor, size=1.0) for name, tensor in model.inputs}
    walk = Propagation({name: (signal,) for name, signal in inputs.items()})
    outputs = walk.visit(model.body, (inputs[model.inputs[0][0]],), Place((), 1 / model.body.mass))
    whole = Region(tuple(inputs.values()), outputs, 0, walk.circuit.position)
    reach = walk.circuit.reach(whole)
    sensitivity = max(reach[signal] for signal in whole.inputs)

    # After these errors, an extreme scale would be only a symptom.
    scales_count = not walk.errors
    weights = []
    for path, uses in walk.weights.items():
        paths = sum(reach[output] for output in uses.outputs)
        if uses.share:
            walk.reject(uses.too_large)
        if uses.share and scales_count:
            walk.reject(rejections.unusable_scale(path, uses.share, paths, uses.span))
        if uses.bound > 1:
            walk.assumptions[_BOUNDED_WEIGHTS].add(uses.span)
        if uses.weight.role == "adds":
            walk.assumptions[_SMALL_BIASES].add(uses.span)
        bound = uses.bound if uses.bound < math.inf else None
        weights.append(
            WeightReport(path, uses.weight, uses.share, paths and uses.share / paths, bound)
        )
    if not walk.errors:
        walk.reject(rejections.unusable_sensitivity(model, sensitivity))
    if walk.errors:
        raise SpecError(sorted([*warnings, *walk.errors.values()], key=lambda each: each.span))

    return Report(
        model=model,
        sources=sources,
        sensitivity=sensitivity,
        assumptions=tuple(
            Assumption(text, tuple(sorted(spans)), text in walk.trusted)
            for text, spans in walk.assumptions.items()
        ),
        warnings=tuple(warnings),
        weights=tuple(weights),
        parts=tuple(part for part in walk.parts.values() if part),
        declared=tuple(walk.declared.values()),
        circuit=walk.circuit,
        whole=whole,
    )
