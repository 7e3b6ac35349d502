"""Finds how a model splits over ranks, for tensor and sequence parallelism (arXiv 2205.05198).

A *region* is a stretch of activations that matrices start, that other matrices end, and in which
nothing mixes channels or heads. Each rank can hold a slice of its channels.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from modspec import ir
from modspec.analysis.circuit import Signal, Step, pattern
from modspec.analysis.report import Report
from modspec.primitives.atoms import Linear, Parameter
from modspec.primitives.base import Primitive
from modspec.primitives.pairs import Dot, Mix
from modspec.primitives.routing import Choose
from modspec.primitives.selecting import Expand

_WHOLE_ONLY = (Choose, Dot, Expand, Mix, Parameter)


@dataclass
class Parallelism:
    """As the runtime's class of this name describes."""

    roles: dict[str, str] = field(default_factory=dict)
    divisor: int = 0
    entries: list[str] = field(default_factory=list)
    sequence_obstacle: str = ""


@dataclass(eq=False)
class _Region:
    signals: list[Signal]
    roles: list[tuple[Step, str]] = field(default_factory=list)
    is_closed: bool = True


def parallelism_of(report: Report) -> Parallelism:
    steps = report.circuit.steps(report.whole)
    regions = _consistent(_regions(steps, {*report.whole.inputs, *report.whole.outputs}), steps)
    plan = Parallelism({_layer(step): role for each in regions for step, role in each.roles})
    for region in regions:
        heads = [int(x.type.axes[-3]) for x in region.signals if x.type.has_heads]
        channels = [x.type.channels for x in region.signals if not x.type.has_heads]
        plan.divisor = math.gcd(plan.divisor, *heads, *channels)
    _split_sequence(plan, steps, {x for region in regions for x in region.signals}, report)
    return plan


def _primitive(step: Step) -> Primitive | None:
    return step.node.primitive if isinstance(step.node, ir.Apply) else None


def _layer(step: Step) -> str:
    return pattern(step.weights[0].path[:-1], "*")


def _operands(step: Step) -> list[Signal]:
    return [x for x in step.inputs if x.type.kind != "mask" or x is step.inputs[0]]


def _regions(steps: Sequence[Step], ends: set[Signal]) -> list[_Region]:
    """In the order in which they end, so that a branch comes before the stream around it."""
    owners = {x: _Region([x], is_closed=False) for x in ends}
    order: dict[_Region, None] = {}
    for step in steps:
        primitive, operands = _primitive(step), _operands(step)
        own = owners.setdefault(step.output, _Region([step.output]))
        if primitive is None or primitive.is_splittable(tuple(x.type for x in step.inputs)):
            for other in dict.fromkeys(owners[x] for x in operands):
                own = _merged(own, other, owners)
            own.roles += [(step, "heads")] * bool(step.weights)
        elif type(primitive) is Linear and not step.output.type.has_heads:
            own.roles.append((step, "column"))
            (fed := owners[operands[0]]).roles.append((step, "row"))
            order.pop(fed, None)
            order[fed] = None
        else:
            for signal in (*operands, step.output):
                owners[signal].is_closed = False
    return [each for each in dict.fromkeys(owners[r.signals[0]] for r in order) if each.is_closed]


def _merged(first: _Region, second: _Region, owners: dict[Signal, _Region]) -> _Region:
    small, large = sorted((first, second), key=lambda region: len(region.signals))
    if small is not large:
        large.signals += small.signals
        large.roles += small.roles
        large.is_closed &= small.is_closed
        owners.update(dict.fromkeys(small.signals, large))
    return large


def _consistent(regions: list[_Region], steps: Sequence[Step]) -> list[_Region]:
    """Those that can be split together: each layer has one role, in all its copies and uses."""
    roles: dict[str, str] = {}
    chosen = []
    # Attention goes first, since an adapter inside it would claim one of its matrices.
    for region in sorted(regions, key=lambda each: not any(x.type.has_heads for x in each.signals)):
        wanted = {(_layer(step), role) for step, role in region.roles}
        is_clear = len(dict(wanted)) == len(wanted)
        if is_clear and all(roles.get(layer, role) == role for layer, role in wanted):
            roles |= dict(wanted)
            chosen.append(region)
    while True:
        served = {step for region in chosen for step, _ in region.roles}
        spoiled = {_layer(step) for step in steps if step.weights and step not in served}
        kept = [r for r in chosen if not any(_layer(step) in spoiled for step, _ in r.roles)]
        if len(kept) == len(chosen):
            return kept
        chosen = kept


def _split_sequence(
    plan: Parallelism, steps: Sequence[Step], in_regions: set[Signal], report: Report
) -> None:
    """Outside the regions, each rank holds a run of positions, from the first layer on."""
    split: set[Signal] = set()
    found = defaultdict[str, set[tuple[str, bool]]](set)
    for step in steps:
        primitive, fed = _primitive(step), [x in split for x in _operands(step)]
        role = plan.roles.get(_layer(step)) if step.weights else None
        if step.output in in_regions and role != "column":
            continue
        obstacle = _obstacle(step, fed, has_role=bool(role))
        if obstacle:
            plan.sequence_obstacle = obstacle
            return
        if primitive and step.weights and step.output.type.time and primitive.name != "Unembed":
            role = role or ("position" if primitive.positions == "alone" else "sequence")
            found[_layer(step)].add((role, role == "row" or fed[0]))
        elif primitive and step.weights and not fed[0]:
            found[_layer(step)].add(("whole", False))
        elif primitive and step.weights:
            found.setdefault(_layer(step), set())
        if (any(fed) or (role and step.output.type.time)) and role != "column":
            split.add(step.output)

    if mixed := [layer for layer, uses in found.items() if len(uses) > 1]:
        plan.sequence_obstacle = f"`{mixed[0]}` is fed both whole and split sequences"
    elif not split.issuperset(report.whole.outputs):
        plan.sequence_obstacle = "an output is not a sequence that a layer has made"
    else:
        for layer, uses in found.items():
            role, is_fed_split = uses.pop() if uses else ("position", True)
            if role != "whole":
                plan.roles[layer] = role
                plan.entries += [] if is_fed_split else [layer]


def _obstacle(step: Step, fed: Sequence[bool], *, has_role: bool) -> str | None:
    primitive, output = _primitive(step), step.output.type
    if primitive and isinstance(primitive, _WHOLE_ONLY):
        return f"`{primitive.name}` needs the whole sequence"
    if any(fed) and not all(fed):
        return "an input joins the sequence before any layer has split it"
    if primitive is None:
        return None
    if output.kind == "image" or (has_role and not output.time):
        return f"`{primitive.name}` does not give a sequence"
    gathers = step.weights and output.time == step.inputs[0].type.time
    is_alone = primitive.positions == "alone" and primitive.name != "Custom"
    if (any(fed) or step.weights) and not is_alone and not gathers:
        return f"`{primitive.name}` needs the whole sequence"
    return None
