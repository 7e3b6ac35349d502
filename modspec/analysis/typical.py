"""Estimates the sizes and gains that a model really has, where the plan has their worst cases.

Random starting weights make unrelated signals, which add in quadrature. What training adds lines
up with the loss, and so adds linearly. Each amount is carried in those two parts.
"""

import math
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple

from modspec import ir
from modspec.analysis.circuit import PlannedWeight, Signal, Signals, Step
from modspec.primitives.base import Function, Response, Typical

# Far past float32's range, and yet small enough to multiply.
_LARGEST = 1e60


class Amount(NamedTuple):
    """The size of a signal, or how far a change in one moves the output."""

    random: float
    learned: float = 0.0
    origin: object = None
    """The last matrix or table that it came through. Amounts of one origin are related."""

    @property
    def total(self) -> float:
        return math.hypot(self.random, self.learned)

    def times(self, factor: float) -> "Amount":
        random, learned, origin = self
        return Amount(min(random * factor, _LARGEST), min(learned * factor, _LARGEST), origin)

    def plus(self, other: "Amount") -> "Amount":
        a, b = self.random, other.random
        random = a + b if self.origin is other.origin else math.hypot(a, b)
        return Amount(random, self.learned + other.learned, (self if a >= b else other).origin)


class TypicalPass:
    """A model after steps of total modular norm `trained`, in which the `stuck` have not moved."""

    def __init__(
        self, inputs: Signals, trained: float = 0.0, stuck: Container[PlannedWeight] = ()
    ) -> None:
        self._trained, self._stuck = trained, stuck
        self._amounts = {signal: Amount(1.0, origin=signal) for signal in inputs}
        self._negative = dict.fromkeys(inputs, 0.5)
        self._responses: dict[Step, Response] = {}

    def size(self, signal: Signal) -> float:
        return self._amounts[signal].total

    def run(self, steps: Iterable[Step]) -> "TypicalPass":
        amounts, negative = self._amounts, self._negative
        for step in steps:
            first = step.inputs[0]
            if step.bond:
                found = self._bond(step, step.bond)
            elif step.weights:
                found = self._atom(step)
            elif step.only_scales:
                flips = type(step.node) is ir.Scaled and step.node.factor < 0
                below = 1 - negative[first] if flips else negative[first]
                found = amounts[first].times(step.factor), below
            else:
                found = self._sum(step)
            amounts[step.output], negative[step.output] = found
        return self

    def _bond(self, step: Step, bond: Function) -> tuple[Amount, float]:
        amounts = [self._amounts[signal] for signal in step.inputs]
        inputs = [
            Typical(signal.type, total, self._negative[signal], total and amount.learned / total)
            for signal, amount in zip(step.inputs, amounts, strict=True)
            for total in (amount.total,)
        ]
        size, gains, negative, _ = self._responses[step] = bond.typical(inputs)
        # The output is as learned as the input that it owes most to.
        main = 0
        if len(gains) > 1:
            main = max(range(len(gains)), key=lambda i: (gains[i] * inputs[i].size, i))
        learned = inputs[main].learned
        unit = Amount(math.sqrt(max(1 - learned * learned, 0)), learned, amounts[main].origin)
        return unit.times(min(size, _LARGEST)), negative

    def _sum(self, step: Step) -> tuple[Amount, float]:
        total, square, below = Amount(0.0), 0.0, 0.0
        for signal in step.inputs:
            total = total.plus(amount := self._amounts[signal])
            square += amount.total**2
            below += amount.total**2 * self._negative[signal]
        return total, below / square if square else 0.5

    def _atom(self, step: Step) -> tuple[Amount, float]:
        (x,) = step.inputs
        amount, negative = self._amounts[x], self._negative[x]
        for weight in step.weights:
            if weight.is_bias:
                bias = min(self._moved(weight), weight.bound or _LARGEST)
                amount = amount._replace(learned=math.hypot(amount.learned, bias))
            elif weight.weight.role != "recurs":
                amount = Amount(1.0) if weight.weight.role == "replaces" else amount
                amount = self._through(weight, amount, step.atom.random_gain(x.type))
                negative = 0.5 if amount.origin is weight else negative
        if step.atom.is_recurrent and amount.total > 1:
            amount = amount.times(1 / amount.total)
        return amount, negative

    def _moved(self, weight: PlannedWeight) -> float:
        return 0.0 if weight in self._stuck else self._trained * weight.scale

    def _through(self, weight: PlannedWeight, amount: Amount, random_gain: float) -> Amount:
        kept, moved, total = weight.start * random_gain, self._moved(weight), amount.total
        origin = weight if len(weight.weight.shape) > 1 else amount.origin
        learned = math.hypot(kept * amount.learned, moved * total)
        after = Amount(kept * amount.random, learned, origin)
        most = max(min(weight.norm, weight.bound or 1.0), weight.start) * total
        return after.times(most / after.total if after.total > most else 1.0)

    def reach(self, steps: Sequence[Step], outputs: Signals) -> Mapping[Signal, Amount]:
        """After `run`: how far the outputs move for each unit that a step moves a signal.

        The learned part of such an amount is there only for a weight that has learned to aim at it.
        """
        reach = dict.fromkeys(outputs, Amount(1.0))
        stacks = {step.output: step.stacking.stack for step in steps}
        for step in reversed(steps):
            if step.output in reach:
                amounts = self._backward(step, reach[step.output])
                for signal, amount in zip(step.inputs, amounts, strict=False):
                    if (others := reach.get(signal)) is not None:
                        # A stack's copies all learn to read the same thing from a value outside.
                        if step.stacking.stack not in (None, stacks.get(signal)):
                            amount = amount._replace(origin=others.origin)
                        amount = others.plus(amount)
                    reach[signal] = amount
        return reach

    def _backward(self, step: Step, onward: Amount) -> Sequence[Amount]:
        if step.bond:
            _, gains, _, aimed = self._responses[step]
            amounts = [onward.times(min(gain, _LARGEST)) for gain in gains]
            for i, gain in enumerate(aimed or ()):
                amounts[i] = amounts[i].plus(Amount(0.0, min(onward.total * gain, _LARGEST)))
            return amounts
        if not step.weights or step.weights[0].is_bias:
            return [onward if step.factor == 1 else onward.times(step.factor)] * len(step.inputs)
        (x,), weight = step.inputs, step.weights[0]
        if weight.weight.role == "replaces" or x.type.kind == "index":
            return ()
        # A step aims at what the last matrix keeps. Earlier ones lose what they do not span.
        narrowing = math.sqrt(x.type.channels / step.output.type.channels)
        gain = step.atom.random_gain(x.type) * narrowing if onward.origin else 1.0
        passed = self._through(weight, onward._replace(learned=0.0), gain)
        learned = onward.learned * min(self._moved(weight), weight.norm)
        return [Amount(math.hypot(passed.total, learned), origin=passed.origin)]
