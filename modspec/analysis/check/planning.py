"""Carries planned sizes forward through a circuit, and chooses the norm that each weight starts at.

A weight is planned at norm 1 unless that would make a size grow past 1. Then the last weight
before the growth starts smaller, by just enough. docs/mathematics.md has the reasons.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

from modspec.analysis.check.wiring import Residual, Wiring
from modspec.analysis.circuit import PlannedWeight, Region, Signal, Step
from modspec.analysis.typical import TypicalPass
from modspec.diagnostics import Span
from modspec.primitives.base import Function, Operand

# In units of √eps. A normalisation still gives a size of 0.9 there.
_CLEAR_OF_EPS = 2.0
# Of what a residual sum drops from its stream, the least that its branches must put back.
_LEAST_REFILL = 1 / 4
_ROUNDING = 1 + 1e-9
_LEAST_SIZE = 1e-9
# A shared weight's norm depends on all its uses, and each pass settles one more that rests on it.
_MOST_PASSES = 4

_TYPICAL_INPUT = "a weight's input has its typical size, and not the largest that it could have"
_ALONG_THE_SKIP = "a residual branch does not strengthen a change that passes along its stream"
_UNRELATED_ROWS = "no input of a tied head lines up with most of its table's rows at once"
_TYPICAL_SLOPES = "changes meet a bond's usual slope, and not its steepest"


class Planner:
    """Sets each signal's size, each step's sensitivities and each weight's norm."""

    def __init__(
        self, steps: Sequence[Step], whole: Region, weights: Sequence[PlannedWeight]
    ) -> None:
        self._steps, self._whole = steps, whole
        self._wiring = Wiring(steps, whole.outputs)
        # With every weight confined, the worst case is kept, so that the verdict can be certified.
        self._estimates = not all(weight.is_confined for weight in weights)
        self.assumptions = defaultdict[str, set[Span]](set)
        self._is_settled = False
        for number in range(_MOST_PASSES):
            self._pass(weights, is_first=not number)
            if self._is_settled:
                break
        for residual in self._cuts:
            for entry in residual.entries:
                entry.cut(residual.stream)

    def _pass(self, weights: Sequence[PlannedWeight], *, is_first: bool) -> None:
        self._is_settled = True
        self.assumptions.clear()
        self._typical, self._typical_to = TypicalPass(self._whole.inputs), 0
        for weight in weights:
            weight.norm = (
                weight.norm if weight.is_shared and not is_first else weight.planned_at_most
            )
        self._entered: dict[Signal, float] = {}
        """For a plain residual stream, its size before any branch was added."""
        self._cuts: list[Residual] = []
        for step in self._steps:
            self._plan(step)

    def _plan(self, step: Step) -> None:
        if step.bond:
            self._bond(step, step.bond)
        elif step.weights:
            self._atom(step, step.weights[0])
        elif step.only_scales:
            (x,), factor = step.inputs, step.factor
            step.output.size, step.output.slices = factor and factor * x.size, x.slices
            step.sensitivities = (factor,) if step.node else step.sensitivities
            if x in self._entered:
                self._entered[step.output] = factor * self._entered[x]
        else:
            self._sum(step)

    def _counted(self, signal: Signal, reader: Step) -> float:
        """A size under 1 counts as 1, as in the paper, unless a normalisation will restore it."""
        is_restored = self._wiring.least_normalized[reader.output] and signal.size
        return max(signal.size, _LEAST_SIZE if is_restored else 1.0)

    def _bond(self, step: Step, bond: Function) -> None:
        operands = [signal.operand for signal in step.inputs]
        for assumption in bond.assumptions(operands):
            self.assumptions[assumption].add(step.span)
        size, slopes, curvature, slices = bond.nominal(operands)
        if curvature and not bond.least_normalized and any(x.size < 1 for x in operands):
            counted = [Operand(x.type, self._counted(x, step), x.slices) for x in step.inputs]
            slopes = bond.nominal(counted).sensitivities
        step.output.size, step.output.slices, step.sensitivities = size, slices, slopes

        # Steepest slopes would compound from layer to layer, where real ones follow the sizes.
        step.tempered = None
        compounds = step.stacking.stack or self._wiring.least_normalized[step.output]
        if self._estimates and compounds and curvature != ():
            pairs = zip(slopes, operands, strict=False)
            lower = [
                min(s, size / x.size) if x.size and size > _LEAST_SIZE else s for s, x in pairs
            ]
            if any(a * _ROUNDING < b < math.inf for a, b in zip(lower, slopes, strict=True)):
                step.tempered = lower
                step.sensitivities = [
                    max(low, bond.attained * slope)
                    for low, slope in zip(lower, slopes, strict=True)
                ]
                self.assumptions[_TYPICAL_SLOPES].add(step.span)

    def _atom(self, step: Step, weight: PlannedWeight) -> None:
        (x,), output, role = step.inputs, step.output, weight.weight.role
        output.slices = step.atom.output_slices(x.operand)
        if role == "adds":
            output.size = x.size
            return
        fed, step.fed = (1.0, 1.0) if role == "replaces" else (x.size, self._counted(x, step))
        if fed > _ROUNDING:
            # A factor above 1, such as He's √2, first makes up for what the bonds typically lose.
            fed = step.fed = min(max(self._typical_size(x, step), 1.0), fed)
            if fed * _ROUNDING < x.size:
                self.assumptions[_TYPICAL_INPUT].add(step.span)
        kept, gain = fed / x.size if x.size > fed else 1.0, 1.0
        if weight.is_shared and fed * self._wiring.factor_after(output) > _ROUNDING:
            fed, gain = self._offset_factor(step, weight, fed)
        elif fed > _ROUNDING and weight.share:
            self._lower(weight, 1 / fed)
        output.size = 1.0 if step.atom.is_recurrent else gain * weight.norm * fed
        step.sensitivities = (0.0 if role == "replaces" else gain * weight.norm * kept,)

    def _offset_factor(self, use: Step, weight: PlannedWeight, fed: float) -> tuple[float, float]:
        """Bring one use of a shared weight, with the factor on it, back to size 1.

        The factor is there to set that use apart from the others, as `width * Unembed` does, and
        not to make the output large. So the weights that feed the use start smaller, or else the
        shared one does. Return the size that it is then fed, and the gain that it is planned for.
        """
        (x,), size = use.inputs, fed * self._wiring.factor_after(use.output)
        gain = 1.0 if weight.is_confined else max(use.atom.usual_gain, 1 / size)
        if gain < 1:
            self.assumptions[_UNRELATED_ROWS].add(use.span)
        excess = gain * size * weight.norm
        tail = self._free_tail(x) if excess > _ROUNDING and fed == x.size else None
        if tail and not any(each.is_shared for each in _last_weights(tail)):
            self._shrink(tail, 1 / excess)
            excess, fed = excess * x.size / fed, x.size
            use.fed = fed
        self._lower(weight, weight.norm / excess)
        use.fed *= gain
        return fed, gain

    def _typical_size(self, signal: Signal, reader: Step) -> float:
        """Before training. Few models need it, so it is worked out only as far as is asked."""
        position = self._wiring.position(reader)
        self._typical.run(self._steps[self._typical_to : position])
        self._typical_to = position
        return self._typical.size(signal)

    def _sum(self, step: Step) -> None:
        terms, residual = step.inputs, self._wiring.residual(step)
        step.sensitivities = (1.0,) * len(terms)
        if not residual:
            self._match_shared_terms(step)
        elif self._estimates and (step.stacking.stack or _total(terms) > _ROUNDING):
            self._residual(step, residual)
        step.output.size, step.output.slices = _total(terms), math.gcd(*(x.slices for x in terms))

    def _residual(self, step: Step, residual: Residual) -> None:
        after = self._wiring.factor_after(step.output)
        kept = residual.factor * after
        lift = self._shrink_branches(step, residual.skip) if kept >= 1 else 1.0
        dropped = (1 - kept) * residual.stream.size
        added = after * _total([x for x in step.inputs if x is not residual.skip])
        # Unless the stream is dying away, in which case changes do too.
        if kept and added >= _LEAST_REFILL * dropped:
            # A branch is unrelated to a change in the stream, so it adds next to nothing to it.
            along = lift / min(kept, 1)
            if residual.is_normalized and not step.stacking.stack and residual.skip.size:
                # Outside a stack nothing compounds, and a change keeps its share of the stream.
                along = max(along, _total(step.inputs) / residual.skip.size)
            step.sensitivities = [along if x is residual.skip else 1.0 for x in step.inputs]
            self._cuts.append(residual)
            self.assumptions[_ALONG_THE_SKIP].add(step.span)

    def _shrink_branches(self, step: Step, skip: Signal) -> float:
        """All the copies of a branch add, between them, the size that the stream came in with.

        A stream too small for the normalisations after it is first lifted to what they need, by a
        branch that starts larger. Return the factor that it is lifted by.
        """
        entered = self._entered.get(skip, skip.size)
        least = _CLEAR_OF_EPS * self._wiring.least_normalized[step.output]
        limit = max(entered / step.stacking.copies, least - skip.size)
        for term in step.inputs if limit else ():
            is_large = term is not skip and limit * _ROUNDING < term.size < math.inf
            if is_large and (tail := self._free_tail(term)):
                self._shrink(tail, limit / term.size)
        lifted = min(least, _total(step.inputs))
        self._entered[step.output] = max(entered, lifted)
        return lifted / entered if 0 < entered < lifted else 1.0

    def _match_shared_terms(self, step: Step) -> None:
        """What is added to a shared weight's output starts as small, so as not to drown it."""
        tails = [tail for term in step.inputs if (tail := self._free_tail(term))]
        shared = [[w.norm for w in _last_weights(tail) if w.is_shared] for tail in tails]
        if (least := min((norm for norms in shared for norm in norms), default=1.0)) < 1:
            for tail, norms in zip(tails, shared, strict=True):
                if not norms and (norm := max(w.norm for w in _last_weights(tail))) > least:
                    self._shrink(tail, least / norm)

    def _free_tail(self, signal: Signal) -> list[Step] | None:
        tail = self._wiring.tail(signal)
        return tail if tail and not any(w.is_confined for w in _last_weights(tail)) else None

    def _shrink(self, tail: Sequence[Step], factor: float) -> None:
        for weight in set(_last_weights(tail)):
            self._lower(weight, weight.norm * factor)
        for step in tail:
            self._plan(step)
        self._typical_to = min(self._typical_to, self._wiring.position(tail[0]))

    def _lower(self, weight: PlannedWeight, norm: float) -> None:
        """No lower than a start that the spec gives. A confined weight keeps its worst case."""
        norm = max(norm, weight.given_start or _LEAST_SIZE)
        if not weight.is_confined and norm * _ROUNDING < weight.norm:
            weight.norm = norm
            self._is_settled &= not weight.is_shared


def _total(terms: Sequence[Signal]) -> float:
    return sum(term.size for term in terms)


def _last_weights(tail: Sequence[Step]) -> list[PlannedWeight]:
    return [step.weights[0] for step in tail if step.weights and not step.weights[0].is_bias]
