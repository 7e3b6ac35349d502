"""Carries bounds on a value and on its first two derivatives through a circuit."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from modspec import ir
from modspec.analysis.bounds.wide import Wide, exact
from modspec.analysis.circuit import Path, Signal, Step
from modspec.primitives.base import Bond, Constants, Operand

_ZERO = Wide(0.0)


class Bounds(NamedTuple):
    size: float
    input: float = _ZERO
    """The Lipschitz constant in the inputs."""
    weights: float = _ZERO
    """The same in the weights, under the modular norm."""
    alpha: float = _ZERO
    """With `beta` and `gamma`, second derivatives: in weights twice, in both, in inputs twice."""
    beta: float = _ZERO
    gamma: float = _ZERO


class Range(NamedTuple):
    """How large a weight may be, and how far it moves in a step of modular norm 1."""

    norm: float
    step: float


class ChainRule:
    """Uses true constants, but for the steps that `is_nominal` picks."""

    def __init__(
        self,
        ranges: Mapping[Path, Range],
        is_nominal: Callable[[Step], bool] = lambda _: False,
        *,
        second_order: bool = True,
    ) -> None:
        self._ranges, self._is_nominal, self._second_order = ranges, is_nominal, second_order
        self._values: dict[Signal, Bounds] = {}
        self._gains: list[tuple[Step, Sequence[float]]] = []
        self._leverage: list[tuple[Path, Signal, float]] = []
        self.kinks: dict[int, ir.Apply] = {}
        """The bonds that have no second derivative. With any, the sharpness means nothing."""

    def run(
        self, steps: Sequence[Step], inputs: Mapping[Signal, float], outputs: Sequence[Signal]
    ) -> Bounds:
        """Given the size of each input. Any other value from outside is fixed, at nominal size."""
        self._values = {x: Bounds(Wide(size), input=Wide(1.0)) for x, size in inputs.items()}
        for step in steps:
            self._values[step.output] = self._after(step, [self._of(x) for x in step.inputs])
        return Bounds(*map(sum, zip(*map(self._of, outputs), strict=True)))

    def influences(self, outputs: Sequence[Signal]) -> dict[Path, float]:
        """After `run`: how far the outputs can move for each unit that a weight does."""
        reach: dict[Signal, float] = {}
        for output in outputs:
            reach[output] = reach.get(output, _ZERO) + 1
        for step, gains in reversed(self._gains):
            for source, gain in zip(step.inputs, gains, strict=False):
                reach[source] = reach.get(source, _ZERO) + reach.get(step.output, _ZERO) * gain
        influences: dict[Path, float] = dict.fromkeys(self._ranges, _ZERO)
        for path, signal, leverage in self._leverage:
            influences[path] += reach.get(signal, _ZERO) * leverage
        return influences

    def _of(self, signal: Signal) -> Bounds:
        return self._values.get(signal) or Bounds(Wide(signal.size))

    def _after(self, step: Step, xs: Sequence[Bounds]) -> Bounds:
        node = step.node
        if node is None:
            self._gains.append((step, (1.0,)))
            return xs[0]
        if not isinstance(node, ir.Apply):
            gains = step.sensitivities if self._is_nominal(step) else [step.factor] * len(xs)
            size = sum((x.size * gain for x, gain in zip(xs, gains, strict=True)), _ZERO)
            return self._through(step, xs, Constants(size, tuple(gains)))
        if not isinstance(bond := node.primitive, Bond):
            return self._atom(step, xs[0])
        operands = [Operand(s.type, x.size, s.slices) for s, x in zip(step.inputs, xs, strict=True)]
        constants = (bond.nominal if self._is_nominal(step) else bond.certified)(operands)
        if constants.curvature is None:
            self.kinks[id(node)] = node
        return self._through(step, xs, constants)

    def _through(self, step: Step, xs: Sequence[Bounds], constants: Constants) -> Bounds:
        """The chain rule."""
        self._gains.append((step, constants.sensitivities))
        sums = [_ZERO] * (5 if self._second_order else 2)
        for x, gain in zip(xs, constants.sensitivities, strict=False):
            sums = [total + part * gain for total, part in zip(sums, x[1:], strict=False)]
        found = Bounds(_wide(constants.size), *sums)
        if not (self._second_order and constants.curvature):
            return found
        alpha, beta, gamma = found[3:]
        for x, row in zip(xs, constants.curvature, strict=False):
            for y, second in zip(xs, row, strict=False):
                if exact(second):
                    alpha += x.weights * y.weights * second
                    beta += x.weights * y.input * second
                    gamma += x.input * y.input * second
        return found._replace(alpha=alpha, beta=beta, gamma=gamma)

    def _atom(self, step: Step, x: Bounds) -> Bounds:
        gain = 1.0
        for planned in step.weights:
            path, weight = planned.path, planned.weight
            w, s = self._ranges[path]
            if self._is_nominal(step):
                w = 0.0 if weight.role in ("adds", "recurs") else min(w, planned.norm)
            self._leverage.append((path, step.output, x.size if weight.role == "multiplies" else 1))
            if weight.role in ("adds", "recurs"):
                x = x._replace(size=x.size + w, weights=x.weights + s)
            elif weight.role == "replaces":
                x, gain = Bounds(Wide(w), weights=Wide(s)), 0.0
            else:
                gain = w
                x = Bounds(
                    size=x.size * w,
                    input=x.input * w,
                    weights=x.weights * w + x.size * s,
                    alpha=x.alpha * w + x.weights * (2 * s) if self._second_order else _ZERO,
                    beta=x.beta * w + x.input * s if self._second_order else _ZERO,
                    gamma=x.gamma * w,
                )
        if step.atom.is_recurrent:
            assert isinstance(step.node, ir.Apply)
            self.kinks[id(step.node)] = step.node
            slope = 1.0 if self._is_nominal(step) else math.inf
            x, gain = Bounds(Wide(1.0), x.input * slope, x.weights * slope), gain * slope
            self._leverage += [(each.path, step.output, slope - 1) for each in step.weights]
        self._gains.append((step, (gain,)))
        return x


def _wide(number: float) -> Wide:
    return number if isinstance(number, Wide) else Wide(number)
