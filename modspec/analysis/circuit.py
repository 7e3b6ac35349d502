"""The unrolled model as a list of steps between signals, for sums over paths."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from modspec import ir
from modspec.diagnostics import Span
from modspec.primitives.base import Atom, AtomWeight, Function, Operand
from modspec.shapes import TensorType

Path = tuple[str | int, ...]
"""Labels and repeat indices."""


def pattern(path: Path, index: str) -> str:
    """The path's key, with `index` in place of each repeat index."""
    return ".".join(index if isinstance(step, int) else step for step in path)


def key_of(path: Path) -> str:
    return ".".join(map(str, path))


@dataclass(eq=False, slots=True)
class Signal:
    """One tensor of the forward pass, with its planned size."""

    type: TensorType
    size: float = 1.0
    slices: int = 1

    @property
    def operand(self) -> Operand:
        return Operand(self.type, self.size, self.slices)


Signals = tuple[Signal, ...]


@dataclass(eq=False, slots=True)
class PlannedWeight:
    """One weight, over all its uses. Unrolling finds those, and planning its norm and scale."""

    path: Path
    weight: AtomWeight
    site: Hashable
    """The same for all the copies that a stack makes of it, at any value of the params."""
    is_shared: bool
    share: float = 0.0
    """Of the model's mass."""
    bound: float | None = None
    uses: list["Step"] = field(default_factory=list)
    norm: float = 1.0
    """The norm that the scales are planned for."""
    scale: float = 0.0

    @property
    def key(self) -> str:
        return key_of(self.path)

    @property
    def span(self) -> Span:
        return self.uses[0].span

    @property
    def is_bias(self) -> bool:
        return self.weight.role == "adds"

    @property
    def is_confined(self) -> bool:
        """Whether the optimizer keeps it at norm 1 or less."""
        return self.bound is not None and self.bound <= 1

    @property
    def given_start(self) -> float | None:
        return None if self.is_bias else self.uses[0].atom.given_start

    @property
    def planned_at_most(self) -> float:
        """1, but for a gain that starts above that."""
        return max(1.0, min(self.given_start or 1.0, self.bound or math.inf))

    @property
    def start(self) -> float:
        """Its norm before training. A bias has 1 here, which leaves its zeros alone."""
        if self.is_bias:
            return 1.0
        given = self.given_start
        return min(self.norm if given is None else given, self.bound or math.inf)


class Stacking(NamedTuple):
    """How a step is repeated, by a `Repeat` or by recursion."""

    stack: Span | None = None
    """The innermost `Repeat` or recursion that it is in, or else its block among like ones."""
    copies: int = 1
    """Of it, in series on one residual stream."""
    is_nested: bool = False
    """Whether it holds the deeper levels of its recursion, rather than following them."""


@dataclass(eq=False, slots=True)
class Step:
    """Computes one signal. Without a node, it copies its input."""

    node: ir.Apply | ir.Sum | ir.Scaled | None
    inputs: Signals
    output: Signal
    stacking: Stacking = Stacking()  # noqa: RUF009
    bond: Function | None = None
    weights: Sequence[PlannedWeight] = ()
    sensitivities: Sequence[float] = (1.0,)
    """As planned, for each input but a mask."""
    tempered: Sequence[float] | None = None
    """Lower ones, if any, for a change that has come through a weight on its way here."""
    mask: Signal | None = None
    """Of its input's padding, where that is not among the inputs."""
    layer: str | None = None
    """The key of the submodule that computes it."""
    fed: float = 1.0
    """The size that a weight which multiplies is planned to be fed."""

    @property
    def span(self) -> Span:
        assert self.node is not None
        return self.node.span

    @property
    def operands(self) -> Signals:
        """The inputs whose values it computes with, and not just their shapes, ids or masks."""
        if not isinstance(self.node, ir.Apply):
            return self.inputs
        return self.inputs[: self.node.primitive.operand_count(self.node.input)]

    @property
    def atom(self) -> Atom:
        assert isinstance(self.node, ir.Apply)
        assert isinstance(self.node.primitive, Atom)
        return self.node.primitive

    @property
    def factor(self) -> float:
        """What a copy, a multiple or a sum truly multiplies the size of each input by."""
        return abs(float(self.node.factor)) if isinstance(self.node, ir.Scaled) else 1.0

    def cut(self, signal: Signal) -> None:
        """Count no paths from this input."""

        def without(slopes: Sequence[float]) -> list[float]:
            return [0.0 if x is signal else s for x, s in zip(self.inputs, slopes, strict=False)]

        self.sensitivities = without(self.sensitivities)
        self.tempered = self.tempered and without(self.tempered)

    @property
    def only_scales(self) -> bool:
        return self.node is None or type(self.node) is ir.Scaled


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
        fresh = tuple(Signal(signal.type) for signal in signals)
        for signal, copy in zip(signals, fresh, strict=True):
            self.add(Step(None, (signal,), copy, sensitivities=(sensitivity,)))
        return fresh

    def reach(self, region: Region, *, is_stable: bool = False) -> Mapping[Signal, float]:
        """For each signal, the sum over its paths to the outputs of the sensitivities' product.

        Past its first weight, a path takes the tempered sensitivities. `is_stable` assumes that
        those do not compound: relative to its size, no output changes by more than a signal did.
        """
        total = sum(max(output.size, 1.0) for output in region.outputs)
        reach, tempered = defaultdict[Signal, float](float), defaultdict[Signal, float](float)
        for output in region.outputs:
            reach[output] += 1.0
            tempered[output] += 1.0
        # Zeros are skipped to keep 0 × infinity out.
        for entry in reversed(self._entries[region.start : region.stop]):
            if isinstance(entry, Shortcut):
                for sums in (reach, tempered):
                    # The worst case puts all of a change where it counts most.
                    onward = max(sums[target] for target in entry.targets)
                    sums[entry.source] += (
                        entry.sensitivity and onward and entry.sensitivity * onward
                    )
            elif far := tempered[entry.output]:
                if is_stable and (excess := far * entry.output.size / total) > 1:
                    far /= excess
                    reach[entry.output] /= excess
                near = far if entry.weights else reach[entry.output]
                slopes = entry.sensitivities
                for source, slope, lower in zip(
                    entry.inputs, slopes, entry.tempered or slopes, strict=False
                ):
                    reach[source] += slope and slope * near
                    tempered[source] += lower and lower * far
        return reach

    def sensitivity(self, region: Region) -> float:
        reach = self.reach(region)
        return max(reach[signal] for signal in region.inputs)


def leverage(uses: Sequence[Step], weight: PlannedWeight, reach: Mapping[Signal, float]) -> float:
    """How far these uses move the output for each unit of the weight's own norm that it moves."""
    multiplies = weight.weight.role == "multiplies"
    return sum(reach[use.output] * (use.fed if multiplies else 1.0) for use in uses)
