"""Decides whether a model is well-normed, and works out each weight's scale."""

import math
from collections.abc import Sequence

from modspec import ir
from modspec.analysis.check import rejections
from modspec.analysis.check.planning import Planner
from modspec.analysis.check.unrolling import Unrolled
from modspec.analysis.circuit import PlannedWeight, leverage
from modspec.analysis.report import Assumption, Report
from modspec.analysis.stacks import mark_unrolled_stacks
from modspec.diagnostics import Diagnostic, Sources, SpecError


def check(model: ir.Model, sources: Sources, warnings: Sequence[Diagnostic]) -> Report:
    """Raises `SpecError` with every rejection that it finds."""
    if not model.body.mass:
        raise SpecError([*warnings, rejections.nothing_learns(model)])
    unrolled = Unrolled(model)
    circuit, whole, weights = unrolled.circuit, unrolled.whole, tuple(unrolled.weights.values())
    steps = circuit.steps(whole)
    mark_unrolled_stacks(steps, whole.outputs)
    assumed = Planner(steps, whole, weights).assumptions
    reach = circuit.reach(whole)
    sensitivity = max(reach[signal] for signal in whole.inputs)

    leverages = {weight: leverage(weight.uses, weight, reach) for weight in weights if weight.share}
    # After the first kind of error, the later ones would be only symptoms.
    errors = (
        [rejections.not_lipschitz(step) for step in steps if rejections.is_discontinuous(step)]
        or [error for pair in leverages.items() if (error := rejections.unusable_scale(*pair))]
        or ([] if sensitivity < math.inf else [rejections.unusable_sensitivity(model)])
    )
    if errors:
        # One for all the copies of a part.
        distinct = {(error.code, error.span): error for error in reversed(errors)}
        raise SpecError(sorted([*warnings, *distinct.values()], key=lambda each: each.span))

    for weight, moved in leverages.items():
        weight.scale = weight.share / moved
    for part in unrolled.declared.values():
        assert isinstance(part.node, ir.WithSensitivity)
        assumed[declared_assumption(part.node)].add(part.node.span)
    for weight in weights:
        for text in _assumed_of(weight):
            assumed[text].add(weight.span)
    trusted = {
        text
        for step in steps
        if step.bond and step.bond.is_trusted
        for text in step.bond.assumptions([x.operand for x in step.inputs])
    }
    return Report(
        model=model,
        sources=sources,
        sensitivity=sensitivity,
        assumptions=tuple(
            Assumption(text, tuple(sorted(spans)), text in trusted)
            for text, spans in assumed.items()
        ),
        warnings=tuple(warnings),
        weights=weights,
        parts=tuple(part for part in unrolled.parts.values() if part),
        declared=tuple(unrolled.declared.values()),
        circuit=circuit,
        whole=whole,
    )


def declared_assumption(node: ir.WithSensitivity) -> str:
    return f"the declared `sensitivity = {node.sensitivity:g}` is right"


def _assumed_of(weight: PlannedWeight) -> list[str]:
    assumed = ["biases stay small enough to add nothing to a size"] * weight.is_bias
    if weight.weight.role == "recurs":
        assumed.append(f"`{weight.uses[0].atom.name}` forgets a change about as fast as it came")
    if weight.norm > 1:
        return [*assumed, "gains that start above 1 stay near their starting norms"]
    if weight.norm < 1:
        return [*assumed, "weights that start small stay near their starting norms"]
    return assumed + ["weights stay at norm 1 or less"] * (not weight.is_confined)
