"""Finds the line that makes a spec drift, and a fix for it."""

from collections.abc import Iterator
from typing import NamedTuple

from modspec import ir
from modspec.analysis.circuit import Step
from modspec.analysis.growth.movement import Movements, Site
from modspec.analysis.growth.variants import Comparison
from modspec.diagnostics import Span
from modspec.primitives.attention import Attend
from modspec.primitives.base import Atom


class Cause(NamedTuple):
    span: Span
    fix: str


def causes(comparison: Comparison, first: Site, second: Site) -> Iterator[Cause]:
    """From the likeliest, given the weight that drifts most at the smaller and the larger value."""
    param, is_starved = comparison.param, comparison.drifts(first.share, second.share)
    changed = list(_same_nodes(comparison))
    for old, new in changed:
        match old, new:
            case ir.WithMass(), ir.WithMass() if is_starved and old.total != new.total:
                yield Cause(new.span, f"give it a `mass` that does not depend on `{param}`")
            case ir.WithSensitivity(sensitivity=s), ir.WithSensitivity(sensitivity=t) if s != t:
                yield Cause(new.span, "remove `sensitivity`, so that it is worked out")
            case ir.Apply(primitive=Atom() as a), ir.Apply(primitive=Atom() as b):
                if a.given_start != b.given_start:
                    yield Cause(new.span, "remove `init`, so that it is worked out")
    if is_starved:
        yield Cause(second.weight.span, f"use `mass` to keep its share the same at every `{param}`")
    yield from _drifting_steps(comparison)
    if comparison.sets_count:
        yield from _compounding_stacks(comparison)
    for old, new in changed:
        match old, new:
            case ir.Scaled(), ir.Scaled() if old.factor != new.factor:
                yield _factor(new.span, param)
            case ir.Apply(primitive=Attend(scale=s)), ir.Apply(primitive=Attend(scale=t)) if s != t:
                yield Cause(new.span, f"use a `scale` that does not depend on `{param}`")
    fix = (
        f"let every layer on its way grow with `{param}`: a narrow one drops ever more of a signal"
    )
    yield Cause(second.weight.span, fix)


def _factor(span: Span, param: str) -> Cause:
    return Cause(span, f"use a factor that does not depend on `{param}`")


def _same_nodes(comparison: Comparison) -> Iterator[tuple[ir.Node, ir.Node]]:
    """What each piece of the source has become, at the smaller value and at the larger."""
    small, large = (
        {(type(node), node.span): node for node in each.report.model.body.walk()}
        for each in (comparison.small, comparison.large)
    )
    return ((node, large[key]) for key, node in small.items() if key in large)


def _drifting_steps(comparison: Comparison) -> Iterator[Cause]:
    """Factors and bonds that make their own output's size drift."""

    def sizes(movements: Movements) -> dict[tuple[type, Span], tuple[Step, float, float]]:
        found = {}
        for step in movements.steps:
            # In a stack, factors are meant to follow its count.
            is_exempt = step.stacking.stack and comparison.sets_count
            if step.node and not step.weights and not is_exempt:
                size, fed = movements.typical.size(step.output), _fed(movements, step)
                found[type(step.node), step.span] = step, size, size / fed if fed else 1.0
        return found

    large = sizes(comparison.large)
    for key, (step, *before) in sizes(comparison.small).items():
        if key in large and all(map(comparison.drifts, before, large[key][1:])):
            if isinstance(step.node, ir.Scaled):
                yield _factor(step.span, comparison.param)
            elif (
                step.bond
                and not step.bond.least_normalized
                and _is_fed_alike(comparison, step, large[key][0])
            ):
                fix = f"in place of `{step.bond.name}`, use a bond that keeps sizes, such as `ReLU`"
                yield Cause(step.span, fix)


def _fed(movements: Movements, step: Step) -> float:
    return max(map(movements.typical.size, step.inputs))


def _is_fed_alike(comparison: Comparison, small: Step, large: Step) -> bool:
    return not comparison.drifts(_fed(comparison.small, small), _fed(comparison.large, large))


def _compounding_stacks(comparison: Comparison) -> Iterator[Cause]:
    small, large = _stack_gains(comparison.small), _stack_gains(comparison.large)

    def change(span: Span) -> float:
        pairs = zip(small.get(span, (1.0, 1.0)), large[span], strict=True)
        return sum(abs(comparison.exponent(*pair)) for pair in pairs)

    if large:
        span = max(large, key=change)
        steps = [step for step in comparison.large.steps if step.stacking.stack == span]
        keeps_shape = steps[0].inputs[0].type == steps[-1].output.type
        fix = "make each copy `Residual(1 / n, branch)`, where n is the number of copies"
        if not keeps_shape or _is_nested(comparison.large.report.model, span):
            fix = (
                "keep the n levels equally wide, put `RMSNorm` after their weights, and divide "
                "any skip that `Concat` joins by `n ** 0.5`"
            )
        yield Cause(span, fix)


def _is_nested(model: ir.Model, span: Span) -> bool:
    """Whether the recursion called here goes down and comes back up, as a U-Net does."""
    calls = (node for node in model.body.walk() if isinstance(node, ir.Call) and node.span == span)
    lets = (node for call in calls if call.recursion for node in call.walk())
    return any(isinstance(node, ir.Let | ir.Parallel | ir.Sum) and node.recursions for node in lets)


def _stack_gains(movements: Movements) -> dict[Span, tuple[float, float]]:
    """What each stack multiplies a size by, and a change, from its first step to its last."""
    ends: dict[Span, list[Step]] = {}
    for step in movements.steps:
        if step.stacking.stack:
            ends.setdefault(step.stacking.stack, [step, step])[1] = step
    gains = {}
    for span, (first, last) in ends.items():
        signals = first.inputs[0], last.output
        entering, leaving = map(movements.typical.size, signals)
        before, after = (movements.reach[x].total if x in movements.reach else 0 for x in signals)
        gains[span] = (leaving / (entering or 1), before / (after or 1))
    return gains
