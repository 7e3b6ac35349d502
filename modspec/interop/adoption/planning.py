"""Gives an observed circuit its masses, and runs the planner on it."""

import math
from collections import Counter, defaultdict
from typing import NamedTuple

from torch import nn

from modspec.analysis.check.planning import Planner
from modspec.analysis.check.wiring import Wiring
from modspec.analysis.circuit import Stacking, leverage
from modspec.analysis.roles import Role, mass, roles
from modspec.analysis.stacks import Stacks
from modspec.diagnostics import START
from modspec.interop.adoption.circuits import ObservedCircuit
from modspec.interop.adoption.observing import Observation
from modspec.interop.adoption.parameters import ModuleWeight, Part, by_likeness, laid_on
from modspec.interop.adoption.uses import rms

# A tied head or a twin tower is a second use. Any more are a recurrence, which is still one layer.
_MOST_USES = 2


class Plan(NamedTuple):
    weights: list[ModuleWeight]
    stacks: Counter[int]
    """How many stacks of residual blocks there are of each length."""
    fused: list[str]
    tied: list[str]
    unreached: list[str]
    unknown: set[str]
    """The names of the operations that became opaque nodes."""


def plan(module: nn.Module, observation: Observation) -> Plan:
    parameters = {k: p for k, p in module.named_parameters() if p.is_floating_point() and p.numel()}
    found = ObservedCircuit(observation)
    steps, whole, weights = found.steps, found.whole, list(found.weights.values())
    wiring = Wiring(steps, whole.outputs)
    stacks = Stacks(steps, whole.outputs, wiring)
    role_of = roles(steps, whole.outputs, stacks)
    for total in stacks.sums:
        total.stacking = Stacking(START if stacks.is_stacked(total) else None, stacks.copies(total))

    masses, own_roles = {}, {}
    for weight in weights:
        first = weight.uses[0]
        role = Role.BIAS if weight.is_bias else role_of[first]
        is_zero = role is Role.BRANCH_END and rms(module.get_parameter(weight.key)) == 0
        own = mass(role, weight.weight.shape, starts_at_zero=is_zero)
        shares = [own / stacks.all_copies(use) for use in weight.uses]
        experts = [found.experts.get(use, 1) for use in weight.uses]
        weight.share = sum(shares)
        if first in found.lstms:  # Their gates pass on little, so their effects add in quadrature.
            weight.share *= math.sqrt(stacks.copies(first))
        counted = sum(share / count for share, count in zip(shares, experts, strict=True))
        masses[weight] = min(counted, _MOST_USES * own)
        own_roles[weight] = Role.EXPERT if experts[0] > 1 and role is Role.HIDDEN else role
        # A factor on a table, such as √width, makes up for its small start, as on a tied one.
        weight.is_shared |= role is Role.TABLE and wiring.factor_after(first.output) > 1
    Planner(steps, whole, weights)
    reach = found.circuit.reach(whole, is_stable=True)

    parts = defaultdict(list)
    for weight in weights:
        moved = leverage(weight.uses, weight, reach)
        if 0 < moved < math.inf and weight.key in parameters:
            weight.scale = weight.share / moved
            parts[weight.key].append(Part(weight, found.uses[weight], masses[weight]))
    planned = {
        key: laid_on(parameters[key], each, own_roles[each[0].weight])
        for key, each in parts.items()
    }
    unreached = [key for key in parameters if key not in planned]
    planned |= by_likeness(module, unreached, planned)
    lengths = Counter(stacks.copies(total) for total in stacks.sums)
    kinds = {key: {u.kind for part in each for u in part.uses} for key, each in parts.items()}
    return Plan(
        [planned[key] for key in parameters],
        Counter({length: count // length for length, count in lengths.items()}),
        [key for key, each in parts.items() if len(each) > 1 and not planned[key].is_bias],
        [key for key, each in kinds.items() if {"lookup", "matrix"} <= each],
        unreached,
        observation.unknown,
    )
