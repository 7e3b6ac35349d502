"""What each weight does in a circuit, and the mass that goes with that where no spec gives one."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import StrEnum

from modspec import ir
from modspec.analysis.check.wiring import Wiring
from modspec.analysis.circuit import Signal, Signals, Step
from modspec.analysis.report import Report
from modspec.analysis.stacks import Stacks, is_matrix
from modspec.primitives.base import Operand


class Role(StrEnum):
    TABLE = "embedding table"
    HIDDEN = "hidden matrix"
    BRANCH_END = "residual projection"
    EXPERT = "expert matrix"
    ADAPTER = "adapter matrix"
    HEAD = "output matrix"
    GAIN = "gain"
    BIAS = "bias"


def roles(steps: Sequence[Step], outputs: Signals, stacks: Stacks) -> dict[Step, Role]:
    """For each step that has weights."""
    writers = {step.output: step for step in steps}
    found = {step: _plain_role(step) for step in steps if step.weights}
    for output in outputs:
        heads = _last_matrices(output, writers, lambda step: step not in stacks.sums)
        found |= dict.fromkeys(heads, Role.HEAD)
    for total in stacks.sums:
        branch = {step.output: step for step in (*stacks.branches[total], total)}
        found |= dict.fromkeys(_last_matrices(total.output, branch, _keeps_zero), Role.BRANCH_END)
    for step in steps:
        if type(step.node) is ir.Sum and step not in stacks.sums:
            found |= dict.fromkeys(_adapters(step, writers), Role.ADAPTER)
    return found


def mass(role: Role, shape: Sequence[int], *, starts_at_zero: bool = False) -> float:
    """Of a weight in one copy of a stack. A spec's weights all have 1 unless it says otherwise.

    A branch's last matrix is planned small, and so has further to go. One that starts at zero has
    the furthest, the more so if it narrows, since a step then passes on less of its input.
    """
    if role is not Role.BRANCH_END:
        return 1.0
    return 3 * math.sqrt(max(math.prod(shape[1:]) / shape[0], 1)) if starts_at_zero else 2.0


def usual_masses(report: Report) -> dict[Step, float]:
    """For a spec that gives no masses: those that make its plan follow its wiring.

    Only the layers that learn, are not shared, and need another mass than they have are listed.
    """
    steps, outputs = report.circuit.steps(report.whole), report.whole.outputs
    stacks = Stacks(steps, outputs, Wiring(steps, outputs))
    found = {}
    for step, role in roles(steps, outputs, stacks).items():
        first = step.weights[0]
        if first.share and not first.is_shared:
            # Under a `Repeat`, the language has divided by the number of copies already.
            folded = first.share * report.model.body.mass
            own = sum(mass(Role.BIAS if w.is_bias else role, w.weight.shape) for w in step.weights)
            if not math.isclose(
                wanted := own / stacks.all_copies(step) / folded, len(step.weights)
            ):
                found[step] = wanted
    return found


def _plain_role(step: Step) -> Role:
    weight = step.weights[0].weight
    if is_matrix(step):
        return Role.EXPERT if weight.norm.batch_axes else Role.HIDDEN
    if weight.role == "adds":
        return Role.BIAS
    return Role.GAIN if weight.norm.kind == "MaxAbs" else Role.TABLE


def _last_matrices(
    end: Signal, writers: Mapping[Signal, Step], passes: Callable[[Step], bool]
) -> Iterator[Step]:
    """Those that reach `end` through no other matrix, and only through steps that `passes`."""
    seen, pending = {end}, [end]
    while pending:
        if (step := writers.get(pending.pop())) and is_matrix(step):
            yield step
        elif step and passes(step):
            pending += (fresh := [x for x in step.operands if x not in seen])
            seen.update(fresh)


def _keeps_zero(step: Step) -> bool:
    """A sigmoid or a softmax does not: what comes before it is a gate."""
    return not step.bond or not step.bond.nominal([Operand(x.type, 0.0) for x in step.inputs]).size


def _adapters(total: Step, writers: Mapping[Signal, Step]) -> list[Step]:
    """The two matrices of a narrower path that is added to a matrix with the same input."""

    def source(step: Step) -> Signal:
        x = step.inputs[0]
        while (writer := writers.get(x)) and writer.only_scales:
            x = writer.inputs[0]
        return x

    ends = list(
        _last_matrices(total.output, writers, lambda step: step is total or step.only_scales)
    )
    for up in ends:
        if (down := writers.get(source(up))) and is_matrix(down) and down not in ends:
            is_beside = any(source(end) is source(down) for end in ends)
            if is_beside and down.output.type.channels < up.output.type.channels:
                return [down, up]
    return []
