"""Finds residual blocks and stacks of like layers from a circuit's wiring alone."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from modspec import ir
from modspec.analysis.check.wiring import Wiring
from modspec.analysis.circuit import Signal, Signals, Stacking, Step

Blocks = tuple[Step, ...]
"""The sums of nested residual blocks, from the outermost."""


class _Chain(NamedTuple):
    """The layers that lead to a signal, going by the skip connection of each residual block."""

    length: int
    latest: Hashable
    """The kind of the last one."""
    stacks: Mapping[Hashable, set[Hashable]]
    """The layers of each kind."""
    has_blocks: bool = False
    is_later_stage: bool = False
    """Whether a matrix has ended an earlier residual stream."""


class Stacks:
    """A stack is all the layers of one kind on a chain, up to a matrix of another kind.

    Residual blocks are of one kind if they are as wide and as deep, and both or neither mix
    positions or read a second input. Matrices outside them are if they have one shape. A gain or
    a bias goes by the layer before it. So names, activations and dropout make no difference.
    """

    def __init__(self, steps: Sequence[Step], outputs: Signals, wiring: Wiring) -> None:
        self._wiring = wiring
        self.sums = {s for s in steps if type(s.node) is ir.Sum and wiring.residual(s)}
        """Those that end a residual block."""
        self.blocks = self._enclosing_blocks(steps, outputs)
        """For each step, the residual blocks whose branches it alone serves."""
        self.branches: dict[Step, list[Step]] = {total: [] for total in self.sums}
        """The steps of each block's branch, without those of any block inside it."""
        for step in steps:
            if self.blocks[step]:
                self.branches[self.blocks[step][-1]].append(step)
        self._stacks: dict[Step, set[Hashable]] = {}
        self._chains: dict[Signal, _Chain] = {}
        for step in steps:
            self._chains[step.output] = self._extended(step)

    def is_stacked(self, total: Step) -> bool:
        """Whether a residual block is planned as in a `Repeat`.

        One on the first stream always is, so that depth 1 is like any other. A lone block of a
        later stage is not, or the steps before it would grow with every stage.
        """
        return self.copies(total) > 1 or not self._chains[total.output].is_later_stage

    def copies(self, step: Step) -> int:
        """How many layers its own stack has."""
        return len(self._stacks.get(step, ())) or 1

    def all_copies(self, step: Step) -> int:
        """The same, times the number in each stack around it."""
        return math.prod(map(self.copies, (*self.blocks[step], step)))

    def _enclosing_blocks(self, steps: Sequence[Step], outputs: Signals) -> dict[Step, Blocks]:
        needed_by: dict[Signal, Blocks] = dict.fromkeys(outputs, ())
        found = {}
        for step in reversed(steps):
            found[step] = around = needed_by.get(step.output, ())
            for x in step.operands:
                own = (*around, step) if self._skip(step) not in (None, x) else around
                pairs = zip(own, needed_by.get(x, own), strict=False)
                needed_by[x] = tuple(block for block, other in pairs if block is other)
        return found

    def _skip(self, step: Step) -> Signal | None:
        residual = self._wiring.residual(step) if step in self.sums else None
        return residual.skip if residual else None

    def _extended(self, step: Step) -> _Chain:
        sources: Iterable[Signal] = [skip] if (skip := self._skip(step)) else step.operands
        before = (self._chains[x] for x in sources if x in self._chains)
        chain = max(before, key=lambda each: each.length, default=_Chain(0, None, {}))
        if not (skip or step.weights):
            return chain
        kind = self.blocks[step], self._kind(step, chain)
        ends_stream = is_matrix(step) and not self.blocks[step]
        stacks = {} if ends_stream and kind != chain.latest else chain.stacks
        self._stacks[step] = stack = stacks.get(kind, set())
        # A weight that is applied again and again is a recurrence, and still one layer.
        stack.add(step if skip else step.weights[0])
        return _Chain(
            chain.length + 1,
            kind if skip or is_matrix(step) else chain.latest,
            stacks if kind in stacks else {**stacks, kind: stack},
            chain.has_blocks or bool(skip),
            chain.is_later_stage or (ends_stream and chain.has_blocks),
        )

    def _kind(self, step: Step, chain: _Chain) -> Hashable:
        if step in self.sums:
            return step.output.type.channels, *self._outline(self.branches[step])
        if not is_matrix(step):
            return chain.latest, step.weights[0].is_bias
        return step if self.blocks[step] else step.weights[0].weight.shape

    @staticmethod
    def _outline(branch: Sequence[Step]) -> tuple[int, bool, int]:
        """The fewest matrices on a way through, whether it mixes positions, and how many inputs."""
        depths: dict[Signal, int] = {}
        depth, inputs = 0, set[Signal]()
        for step in branch:
            inputs.update(x for x in step.operands if x not in depths)
            depth = min((depths.get(x, 0) for x in step.operands), default=depth)
            depths[step.output] = depth = depth + is_matrix(step)
        mixes = any(s.bond and len(s.operands) > 1 and s.bond.positions != "alone" for s in branch)
        return depth, mixes, len(inputs)


def is_matrix(step: Step) -> bool:
    """Whether it multiplies its input by a matrix or a kernel."""
    if not step.weights or step.inputs[0].type.kind == "index":
        return False
    return step.weights[0].weight.role == "multiplies" and len(step.weights[0].weight.shape) > 1


def mark_unrolled_stacks(steps: Sequence[Step], outputs: Signals) -> None:
    """Plan like residual blocks that a spec writes out one by one as it would plan a `Repeat`'s."""
    sums = [step for step in steps if type(step.node) is ir.Sum and not step.stacking.stack]
    if len(sums) < 2:
        return
    stacks = Stacks(steps, outputs, wiring := Wiring(steps, outputs))
    for total in sums:
        # Averaging sums keep their exact sensitivities, which do not compound.
        residual, copies = wiring.residual(total), stacks.copies(total)
        if residual and copies > 1 and residual.factor * wiring.factor_after(total.output) >= 1:
            total.stacking = Stacking(total.span, copies)
            for step in (step for step in stacks.branches[total] if not step.stacking.stack):
                step.stacking = step.stacking._replace(stack=total.span)
