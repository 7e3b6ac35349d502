"""Cuts a step into batches of equal-shaped weights, and shares those out among the ranks."""

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from ..devices import tuning_for, upload, working_dtype
from ..distributed.layout import Layout
from ..plan import Weight


@dataclass(frozen=True, eq=False)
class Slot:
    """A weight of the plan, with the live parameter that it stands for."""

    weight: Weight
    parameter: Tensor
    layout: Layout


class Batch:
    """Weights of one shape and norm, which one rank stacks and dualizes together."""

    def __init__(self, slots: Sequence[Slot]) -> None:
        weight, parameter = slots[0].weight, slots[0].parameter
        self.parameters = [slot.parameter for slot in slots]
        self.shape, self.norm, self.radius = weight.shape, weight.norm, weight.radius
        self.device, self.dtype = parameter.device, working_dtype(parameter)
        sizes = [slot.weight.scale * self.radius for slot in slots]
        self.step_sizes = upload(sizes, self.dtype, self.device)
        """What each weight's update of plain norm 1 is multiplied by, at learning rate 1."""
        bounds = {i: slot.weight.bound for i, slot in enumerate(slots) if slot.weight.bound}
        limits = [bound * self.radius for bound in bounds.values()]
        self.limits = upload(limits, self.dtype, self.device) if len(limits) == len(slots) else None
        """The largest plain norm of each, if all have a bound."""
        self.agility = max((slots[i].weight.scale / b for i, b in bounds.items()), default=0.0)
        """The most that a step at learning rate 1 moves any, as a share of its bound."""


@dataclass(frozen=True)
class Round:
    """Work that shares one exchange: for each rank, replica by replica, the batches it owns."""

    layout: Layout
    owned: Sequence[Sequence[Batch]]


def schedule(slots: Sequence[Slot], *, dualize: bool) -> list[Round]:
    """The same rounds on every rank, each within the device's cap on elements."""
    families = defaultdict(list)
    for slot in slots:
        layout, weight = slot.layout, slot.weight
        whole_rows = layout.shards is None or layout.axis < weight.norm.row_axes(weight.shape)
        if dualize and weight.norm.rowwise and whole_rows:
            layout = Layout()  # Cheaper to do in place than to send anywhere.
        families[layout, slot.parameter.device, slot.parameter.dtype].append(slot)

    rounds = []
    for (layout, device, _), family in families.items():
        # A rank holds its part of every replica's batches at once.
        cap = tuning_for(device).batch_elements // layout.replica_count
        shares = [_batched(share, cap) for share in _balanced(family, layout.rank_count)]
        rounds += [Round(layout, owned) for owned in itertools.zip_longest(*shares, fillvalue=())]
    return rounds


def _cost(slot: Slot) -> int:
    rows, columns = slot.weight.shape[0], math.prod(slot.weight.shape[1:])
    return rows * columns * (1 if slot.weight.norm.rowwise else min(rows, columns))


def _kind(slot: Slot) -> tuple[tuple[int, ...], str]:
    return slot.weight.shape, repr(slot.weight.norm)


def _balanced(slots: Sequence[Slot], ranks: int) -> list[list[Slot]]:
    """Give the costliest weight left to the rank with the least work, until none is left."""
    shares: list[list[Slot]] = [[] for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]
    for slot in sorted(slots, key=lambda slot: (-_cost(slot), _kind(slot))):
        load, rank = loads[0]
        shares[rank].append(slot)
        heapq.heapreplace(loads, (load + _cost(slot), rank))
    return shares


def _batched(share: Sequence[Slot], cap: int) -> Iterator[list[Batch]]:
    """One rank's batches, round by round."""
    rounds: list[list[Slot]] = []
    room = 0
    for slot in share:
        elements = math.prod(slot.weight.shape)
        if elements > room:
            rounds.append([])
            room = cap
        rounds[-1].append(slot)
        room -= elements
    for slots in rounds:
        yield [Batch(list(equal)) for _, equal in itertools.groupby(slots, _kind)]
