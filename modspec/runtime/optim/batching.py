"""Cuts a step into batches of equal weights, and shares those out among the ranks."""

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from ..devices import tuning_for, working_dtype
from ..distributed.layout import Layout
from ..plan import Weight

if TYPE_CHECKING:
    from .rules import Rule


@dataclass(frozen=True, eq=False)
class Slot:
    """A weight of the plan, with the live parameter that it stands for and how that is trained."""

    weight: Weight
    parameter: Tensor
    layout: Layout
    group: int = 0
    rules: tuple["Rule", ...] = ()

    @property
    def row_shape(self) -> tuple[int, ...]:
        return self.weight.shape[: self.weight.norm.row_axes(self.weight.shape)]


class Batch:
    """Weights of one shape, norm and group, and with the same rules, which are stacked."""

    def __init__(self, slots: Sequence[Slot]) -> None:
        first = slots[0]
        self.slots, self.parameters = slots, [slot.parameter for slot in slots]
        self.shape, self.norm = first.weight.shape, first.weight.norm
        self.layout, self.group, self.rules = first.layout, first.group, first.rules
        self.device, self.dtype = first.parameter.device, working_dtype(first.parameter)
        self.is_bounded = bool(first.weight.bound)
        self.is_large = math.prod(self.shape) >= tuning_for(self.device).large_weight
        self.each_shape = (-1, *[1] * len(self.shape))
        """Of a number for each weight, to broadcast over a stack."""
        self.row_shape, self.row_axes = first.row_shape, len(first.row_shape)

    def own_rows(self, rows: Tensor) -> Tensor:
        """From a vector over all the rows, a view that broadcasts over this rank's stack."""
        ones = [1] * (len(self.shape) - self.row_axes)
        rows = rows.view(len(self.slots), *self.row_shape, *ones)
        return rows[:, *self.layout.block(self.row_shape, self.layout.shard)]


@dataclass(frozen=True)
class Round:
    """Work that shares one exchange: for each rank, replica by replica, the batches it owns."""

    layout: Layout
    owned: Sequence[Sequence[Batch]]


def rounds_of(slots: Sequence[Slot]) -> list[Round]:
    """The same rounds on every rank, each within the device's cap on elements."""
    families = defaultdict(list)
    for slot in slots:
        # Where rows can be done in place, that is cheaper than sending them anywhere.
        exchange = Layout() if _is_separable(slot) else slot.layout
        families[exchange, slot.layout, slot.parameter.device, slot.parameter.dtype].append(slot)

    rounds = []
    for (layout, _, device, _), family in families.items():
        # A rank holds its part of every replica's batches at once.
        cap = tuning_for(device).batch_elements // layout.replica_count
        shares = [_batched(share, cap) for share in _balanced(family, layout.rank_count)]
        rounds += [Round(layout, owned) for owned in itertools.zip_longest(*shares, fillvalue=())]
    return rounds


def _is_separable(slot: Slot) -> bool:
    layout, weight = slot.layout, slot.weight
    has_whole_rows = all(cut.axis < len(slot.row_shape) for cut in layout.cuts)
    return has_whole_rows and not any(rule.needs_whole(weight) for rule in slot.rules)


def _cost(slot: Slot) -> int:
    shape, norm = slot.weight.shape, slot.weight.norm
    return math.prod(shape) * (1 if norm.rowwise else min(shape[0], math.prod(shape[1:])))


def _kind(slot: Slot) -> tuple[object, ...]:
    weight, rules = slot.weight, [type(rule).__name__ for rule in slot.rules]
    return weight.shape, repr(weight.norm), bool(weight.bound), slot.group, rules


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
