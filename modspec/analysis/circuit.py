"""The unrolled model as a graph of values, for sums over paths."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from modspec.diagnostics import Note


@dataclass(eq=False, slots=True)
class Signal:
    """One tensor of the forward pass."""

    size: float
    growth: Note | None = None
    """What took its nominal size above 1."""


Signals = tuple[Signal, ...]


class _Wire(NamedTuple):
    source: Signal
    targets: Signals
    sensitivity: float


class Circuit:
    def __init__(self) -> None:
        self._wires: list[_Wire] = []

    @property
    def position(self) -> int:
        """A mark from which later wires can be told from earlier ones."""
        return len(self._wires)

    def connect(self, source: Signal, targets: Signals, sensitivity: float) -> None:
        """A change in `source` moves `targets` by `sensitivity` times as much, between them."""
        self._wires.append(_Wire(source, targets, sensitivity))

    def copies(self, signals: Signals) -> Signals:
        """Fresh signals that follow these, so that a part's paths can be summed alone."""
        fresh = detached(signals)
        for signal, copy in zip(signals, fresh, strict=True):
            self.connect(signal, (copy,), 1.0)
        return fresh

    def reach(self, outputs: Sequence[Signal], since: int = 0) -> Mapping[Signal, float]:
        """For each signal, the sum over its paths to `outputs` of the sensitivities' product."""
        reach = defaultdict[Signal, float](float)
        for output in outputs:
            reach[output] += 1.0
        for source, targets, sensitivity in reversed(self._wires[since:]):
            # The worst case puts all of a change where it counts most. Skipping zeros keeps
            # 0 × infinity out.
            if sensitivity and (onward := max(map(reach.__getitem__, targets))):
                reach[source] += sensitivity * onward
        return reach

    def sensitivity(self, inputs: Signals, outputs: Signals, since: int) -> float:
        reach = self.reach(outputs, since)
        return max(reach[signal] for signal in inputs)


def detached(signals: Signals) -> Signals:
    return tuple(Signal(signal.size, signal.growth) for signal in signals)
