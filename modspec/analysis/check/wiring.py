"""Questions about how a circuit is wired, which no size or weight affects."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from modspec import ir
from modspec.analysis.circuit import Signal, Signals, Step
from modspec.primitives.base import Operand


class Residual(NamedTuple):
    stream: Signal
    skip: Signal
    """The term that carries the stream on, multiplied by `factor`."""
    factor: float
    entries: Sequence[Step]
    """Where the branches read the stream."""
    is_normalized: bool
    """Whether a branch has a normalisation."""


class Wiring:
    def __init__(self, steps: Sequence[Step], outputs: Signals) -> None:
        self._steps, self._outputs = steps, set(outputs)
        self._positions = {step.output: position for position, step in enumerate(steps)}
        self._readers = defaultdict[Signal, list[Step]](list)
        self._residuals: dict[Step, Residual | None] = {}
        self._onward_sums: dict[Signal, int] = {}
        self.least_normalized = defaultdict[Signal, float](float)
        """For a signal that some normalisation follows, the size below which one stops working."""
        for step in reversed(steps):
            least = self.least_normalized[step.output]
            least = max(least, step.bond.least_normalized) if step.bond else least
            for signal in step.operands:
                self._readers[signal].append(step)
                self.least_normalized[signal] = max(self.least_normalized[signal], least)

    def position(self, step: Step) -> int:
        return self._positions[step.output]

    def factor_after(self, signal: Signal) -> float:
        """The product of the numbers that are written on a signal before anything else reads it."""
        factor = 1.0
        while self._has_one_reader(signal) and (step := self._readers[signal][0]).only_scales:
            factor, signal = factor * step.factor, step.output
        return factor

    def residual(self, total: Step) -> Residual | None:
        """How a sum is of the form `a·x + f(x)`, if it is."""
        if total not in self._residuals:
            terms = () if total.stacking.is_nested else total.inputs
            found = (self._residual(total, term) for term in terms)
            self._residuals[total] = next(filter(None, found), None)
        return self._residuals[total]

    def _residual(self, total: Step, skip: Signal) -> Residual | None:
        stream, factor = skip, 1.0
        while self._has_one_reader(stream) and (step := self._writer(stream)):
            if step.only_scales:
                stream, factor = step.inputs[0], factor * step.factor
            elif type(step.node) is ir.Sum and (inner := self.residual(step)):
                # The first two terms of `(x + f(x)) + g(x)`.
                stream, factor = inner.stream, factor * inner.factor
            else:
                return None
        # A value that every copy of a stack adds in is an input to each, and not their stream.
        if not factor or self._sums_fed_by(stream) != 1:
            return None
        steps = self._since(stream, [term for term in total.inputs if term is not skip])
        entries = [step for step in steps if stream in step.inputs]
        is_normalized = any(step.bond and step.bond.least_normalized for step in steps)
        return Residual(stream, skip, factor, entries, is_normalized) if entries else None

    def _sums_fed_by(self, signal: Signal) -> int:
        if signal not in self._onward_sums:
            count, pending = 0, list(self._readers[signal])
            while pending:
                step = pending.pop()
                count += type(step.node) is ir.Sum
                pending += self._readers[step.output] if step.only_scales else ()
            self._onward_sums[signal] = count
        return self._onward_sums[signal]

    def _since(self, stream: Signal, ends: list[Signal]) -> list[Step]:
        """The steps on the way to `ends` that come after `stream`."""
        earliest, seen, steps = self._positions.get(stream, -1), set(), []
        while ends:
            if (signal := ends.pop()) not in seen and self._positions.get(signal, -1) > earliest:
                seen.add(signal)
                step = self._steps[self._positions[signal]]
                ends += step.inputs
                steps.append(step)
        return steps

    def tail(self, signal: Signal) -> list[Step] | None:
        """The steps from a signal's last weights to it, if it alone shrinks when those do."""
        tail, pending = [], [signal]
        while pending:
            signal = pending.pop()
            if not self._has_one_reader(signal) or not (step := self._writer(signal)):
                return None
            tail.append(step)
            if step.bond:
                if not (source := next(_proportional_inputs(step), None)):
                    return None
                pending.append(source)
            elif type(step.node) is ir.Sum and self.residual(step):
                return None
            elif not step.weights or step.weights[0].is_bias:
                pending += step.inputs
            elif step.atom.is_recurrent:
                return None
        return sorted(tail, key=self.position)

    def _writer(self, signal: Signal) -> Step | None:
        position = self._positions.get(signal)
        return None if position is None else self._steps[position]

    def _has_one_reader(self, signal: Signal) -> bool:
        return len(self._readers[signal]) == 1 and signal not in self._outputs


def _proportional_inputs(step: Step) -> Iterator[Signal]:
    """The inputs of a bond whose vanishing takes its output with them."""
    assert step.bond is not None
    for signal in () if step.bond.least_normalized else step.operands:
        operands = [Operand(each.type, float(each is not signal)) for each in step.inputs]
        if not step.bond.nominal(operands).size:
            yield signal
