"""Compares a spec at two values of a param. If its steps drift, says how, and what causes it."""

from collections.abc import Iterator
from typing import NamedTuple

from modspec import ir
from modspec.analysis.circuit import Step, pattern
from modspec.analysis.growth.movement import MOST_EXPONENT, Movements, Site, exponent, roughly
from modspec.analysis.growth.variants import Comparison
from modspec.diagnostics import Diagnostic, Note, Span
from modspec.elaboration.arithmetic import show

_POWERS = {-2: "1 / {}", -1: "1 / √{}", 1: "√{}", 2: "{}"}
"""By twice the exponent."""
# Small models have quirks of their own. This is just under the 2 that √n gives over fourfold growth.
_NEAR_TOLERANCE = 1.9
_OUT_OF_RANGE = 1e30


class _Cause(NamedTuple):
    span: Span
    fix: str


def drift(comparison: Comparison) -> Diagnostic | None:
    return _Comparer(comparison).warning()


class _Comparer:
    def __init__(self, comparison: Comparison) -> None:
        self._comparison, self._param = comparison, comparison.param
        self._small, self._large = map(Movements, comparison.reports)

    def _exponent(self, first: float, second: float) -> float:
        return exponent(first, second, self._comparison.growth)

    def _drifts(self, first: float, second: float) -> bool:
        most = MOST_EXPONENT
        if not self._comparison.is_far:
            most = max(most, self._exponent(1, _NEAR_TOLERANCE))
        return abs(self._exponent(first, second)) > most

    def warning(self) -> Diagnostic | None:
        small, large = self._small.sites(), self._large.sites()
        pairs = [(site, large[key]) for key, site in small.items() if key in large]
        if not pairs or not (found := next(self._symptoms(pairs), None)):
            return None
        symptom, first, second = found
        span, fix = next(self._causes(first, second))
        name, weight_span = pattern(first.weight.path[:-1], "*"), first.weight.node.span
        is_elsewhere = "{}" in symptom and weight_span != span
        return Diagnostic(
            "drift",
            f"the best rate is not expected to hold as `{self._param}` grows: "
            + symptom.format(f"`{name}`"),
            span,
            fix,
            (Note(weight_span, f"this is `{name}`"),) * is_elsewhere,
            "warning",
        )

    def _symptoms(self, pairs: list[tuple[Site, Site]]) -> Iterator[tuple[str, Site, Site]]:
        """Each with `{}` for the name of the weight that shows it most, and that weight's sites."""
        first, second = max(pairs, key=lambda pair: abs(self._exponent(*_movements(*pair))))
        outputs = self._small.output_size(), self._large.output_size()
        if outputs[1] > outputs[0] and self._drifts(*outputs):
            yield f"the untrained output grows {self._how(*outputs)}", first, second
        if self._drifts(*_movements(first, second)):
            how = self._how(first.movement, second.movement)
            yield f"a step in {{}} moves the output {how}", first, second

        first, second = max(pairs, key=lambda p: p[1].relative_step / p[0].relative_step)
        steps = first.relative_step, second.relative_step
        if steps[1] > steps[0] and self._drifts(*steps):
            yield f"a step changes {{}}, for its norm, {self._how(*steps)}", first, second

        # What has overflowed at both values no longer seems to change.
        first, second = max(pairs, key=lambda pair: pair[1].imbalance)
        if self._comparison.sets_count and second.imbalance > _OUT_OF_RANGE:
            yield "what a step in {} does to the output leaves float32's range", first, second

    def _how(self, first: float, second: float) -> str:
        power = self._exponent(first, second)
        if abs(2 * power - round(2 * power)) < MOST_EXPONENT and round(2 * power) in _POWERS:
            return f"in proportion to {_POWERS[round(2 * power)].format(self._param)}"
        low, high = map(show, self._comparison.values)
        factor = self._comparison.growth ** min(abs(power), 60)
        return f"{roughly(factor, 2)} times {'more' if power > 0 else 'less'} at {high} than at {low}"

    def _causes(self, first: Site, second: Site) -> Iterator[_Cause]:
        """From the likeliest. What the spec states comes before what follows from its structure."""
        param, is_starved = self._param, self._drifts(first.share, second.share)
        for old, new in self._changed_nodes():
            match old, new:
                case ir.WithMass(), ir.WithMass() if is_starved and old.total != new.total:
                    yield _Cause(new.span, f"give it a `mass` that does not depend on `{param}`")
                case ir.WithSensitivity(), ir.WithSensitivity() if (
                    old.sensitivity != new.sensitivity
                ):
                    yield _Cause(new.span, "remove `sensitivity`, so that it is worked out")
                case ir.Apply(weights=(_, *_)), ir.Apply() if _init(old) != _init(new):
                    yield _Cause(new.span, "remove `init`, so that it is worked out")
        if is_starved:
            yield _Cause(
                second.weight.node.span, f"use `mass` to keep its share the same at every `{param}`"
            )
        yield from self._drifting_steps()
        if self._comparison.sets_count:
            yield from self._compounding_stacks()
        yield _Cause(second.weight.node.span, "put `RMSNorm` before it, and after what follows it")

    def _changed_nodes(self) -> Iterator[tuple[ir.Node, ir.Node]]:
        small, large = (
            {(type(node), node.span): node for node in report.model.body.walk()}
            for report in self._comparison.reports
        )
        return ((node, large[key]) for key, node in small.items() if key in large)

    def _drifting_steps(self) -> Iterator[_Cause]:
        """Factors and bonds whose output drifts where their input does not, or less."""
        small, large = (
            {
                (type(step.node), step.node.span): step
                for step in movements.steps
                if step.node and not (step.stacking.stack and self._comparison.sets_count)
            }
            for movements in (self._small, self._large)
        )
        for key, old in small.items():
            if (
                not (new := large.get(key))
                or old.weights
                or (old.bond and old.bond.least_normalized)
            ):
                continue
            sizes = self._small.typical.size(old.output), self._large.typical.size(new.output)
            gains = _size_gain(self._small, old), _size_gain(self._large, new)
            if not (self._drifts(*sizes) and self._drifts(*gains)):
                continue
            if isinstance(new.node, ir.Scaled):
                yield _Cause(key[1], f"use a factor that does not depend on `{self._param}`")
            elif new.bond:
                fix = f"in place of `{new.bond.name}`, use a bond that keeps sizes, such as `ReLU`"
                yield _Cause(key[1], fix)

    def _compounding_stacks(self) -> Iterator[_Cause]:
        small, large = _stack_gains(self._small), _stack_gains(self._large)

        def change(span: Span) -> float:
            pairs = zip(small.get(span, (1.0, 1.0)), large[span], strict=True)
            return sum(abs(self._exponent(*pair)) for pair in pairs)

        if large:
            span = max(large, key=change)
            steps = [step for step in self._large.steps if step.stacking.stack == span]
            keeps_shape = steps[0].inputs[0].type == steps[-1].output.type
            fix = "make each copy `Residual(1 / n, branch)`, where n is the number of copies"
            if not keeps_shape or _is_nested(self._large.report.model, span):
                fix = (
                    "keep the n levels equally wide, put `RMSNorm` after their weights, and divide "
                    "any skip that `Concat` joins by `n ** 0.5`"
                )
            yield _Cause(span, fix)


def _is_nested(model: ir.Model, span: Span) -> bool:
    """Whether the recursion called here goes down and comes back up, as a U-Net does."""
    calls = (node for node in model.body.walk() if isinstance(node, ir.Call) and node.span == span)
    lets = (node for call in calls if call.recursion for node in call.walk())
    return any(isinstance(node, ir.Let | ir.Parallel | ir.Sum) and node.recursions for node in lets)


def _movements(first: Site, second: Site) -> tuple[float, float]:
    """A movement that rises, and yet stays within its share, is only catching up with the plan."""
    is_catching_up = first.movement < second.movement <= second.share
    return first.movement, first.movement if is_catching_up else second.movement


def _init(node: ir.Apply) -> object:
    return getattr(node.primitive, "init", None)


def _size_gain(movements: Movements, step: Step) -> float:
    fed = max(map(movements.typical.size, step.inputs))
    return movements.typical.size(step.output) / fed if fed else 1.0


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
