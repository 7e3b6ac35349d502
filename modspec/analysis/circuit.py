"""The unrolled model as a list of steps between signals, for sums over paths."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from modspec import ir
from modspec.diagnostics import Note
from modspec.primitives.base import Operand
from modspec.shapes import TensorType

Path = tuple[str | int, ...]
"""Labels and repeat indices."""


@dataclass(eq=False, slots=True)
class Signal:
    """One tensor of the forward pass, with its nominal size."""

    type: TensorType
    size: float
    slices: int = 1
    growth: Note | None = None
    """What took its size above 1."""

    @property
    def operand(self) -> Operand:
        return Operand(self.type, self.size, self.slices)


Signals = tuple[Signal, ...]


class Step(NamedTuple):
    """Computes one signal. Without a node, it copies its input."""

    node: ir.Apply | ir.Sum | ir.Scaled | None
    inputs: Signals
    output: Signal
    sensitivities: Sequence[float]
    """Nominal, for each input but a mask."""
    path: Path = ()
    """For an atom, where its weights are."""


class Shortcut(NamedTuple):
    """A declared sensitivity: a change in `source` moves `targets` by so much, between them."""

    source: Signal
    targets: Signals
    sensitivity: float


class Region(NamedTuple):
    """A stretch of the circuit that computes `outputs`, given `inputs` and any earlier values."""

    inputs: Signals
    outputs: Signals
    start: int
    stop: int


class Circuit:
    def __init__(self) -> None:
        self._entries: list[Step | Shortcut] = []

    @property
    def position(self) -> int:
        return len(self._entries)

    def add(self, entry: Step | Shortcut) -> None:
        self._entries.append(entry)

    def steps(self, region: Region) -> list[Step]:
        return [e for e in self._entries[region.start : region.stop] if isinstance(e, Step)]

    def single_steps(self) -> Iterator[tuple[Step, Region]]:
        for position, entry in enumerate(self._entries):
            if isinstance(entry, Step):
                yield entry, Region(entry.inputs, (entry.output,), position, position + 1)

    def copies(self, signals: Signals, sensitivity: float = 1.0) -> Signals:
        """Fresh signals that follow these, so that a part's paths can be summed alone."""
        fresh = tuple(Signal(s.type, s.size, s.slices, s.growth) for s in signals)
        for signal, copy in zip(signals, fresh, strict=True):
            self.add(Step(None, (signal,), copy, (sensitivity,)))
        return fresh

    def reach(self, region: Region) -> Mapping[Signal, float]:
        """For each signal, the sum over its paths to the outputs of the sensitivities' product."""
        reach = defaultdict[Signal, float](float)
        for output in region.outputs:
            reach[output] += 1.0
        # Zeros are skipped to keep 0 × infinity out.
        for entry in reversed(self._entries[region.start : region.stop]):
            if isinstance(entry, Shortcut):
                # The worst case puts all of a change where it counts most.
                onward = max(reach[target] for target in entry.targets)
                reach[entry.source] += entry.sensitivity and onward and entry.sensitivity * onward
            elif onward := reach[entry.output]:
                for source, sensitivity in zip(entry.inputs, entry.sensitivities, strict=False):
                    reach[source] += sensitivity and sensitivity * onward
        return reach

    def sensitivity(self, region: Region) -> float:
        reach = self.reach(region)
        return max(reach[signal] for signal in region.inputs)
