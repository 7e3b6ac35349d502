"""Keeps the declared state in stacks, and shows it in `optimizer.state` as views of them."""

from collections import defaultdict
from collections.abc import MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..devices import working_dtype
from ..distributed.layout import local, part_for, placed_like, whole
from .batching import Batch, Slot
from .pacing import Pacing, state_shapes
from .passes import ROUNDING_ERROR
from .rules import Buffer

State = MutableMapping[Tensor, dict[str, Any]]


def declared(slot: Slot) -> dict[str, Buffer]:
    """The buffers of its rules, and of its precision."""
    is_half = slot.parameter.dtype != working_dtype(slot.parameter)
    return _of_rules(slot) | ({ROUNDING_ERROR: Buffer()} if is_half else {})


def saved_shapes(slot: Slot) -> dict[str, tuple[int, ...]]:
    """What a checkpoint must hold for a weight, in whatever precision it was trained."""
    whole_shape, buffers = slot.weight.shape, _of_rules(slot).items()
    shapes = {name: whole_shape if shape is None else shape for name, (shape,) in buffers}
    return shapes | state_shapes(slot.row_shape)


def _of_rules(slot: Slot) -> dict[str, Buffer]:
    return {name: b for rule in slot.rules for name, b in rule.state(slot.weight).items()}


class Store:
    def __init__(self, batches: Sequence[Batch], pacing: Pacing, state: State) -> None:
        self.stacks: dict[Batch, dict[str, Tensor]] = defaultdict(dict)
        self.whole_stacks: dict[Batch, list[Tensor]] = defaultdict(list)
        """Those that a batch's owner changes for all ranks."""
        self._views: dict[Slot, dict[str, Tensor]] = defaultdict(dict)
        self._sharded: set[tuple[Slot, str]] = set()
        for slot, name, view in pacing.state():
            self._views[slot][name] = view
        for batch in batches:
            self._allocate(batch)
            # At once, so that the tensors which held this state are freed before the next batch.
            for slot in batch.slots:
                self._adopt(slot, state[slot.parameter])

    def adopt(self, state: State) -> None:
        """Take in whatever has replaced a view. State that has been removed starts again."""
        for slot, views in self._views.items():
            entries = state[slot.parameter]
            if any(entries.get(name) is not view for name, view in views.items()):
                self._adopt(slot, entries)

    def _allocate(self, batch: Batch) -> None:
        part = local(batch.parameters[0])
        for name, (shape,) in declared(batch.slots[0]).items():
            size = (len(batch.slots), *(part.shape if shape is None else shape))
            stack = torch.empty(size, dtype=batch.dtype, device=batch.device)
            self.stacks[batch][name] = stack
            self.whole_stacks[batch] += [] if shape is None else [stack]
            for slot, view in zip(batch.slots, stack, strict=True):
                if shape is None:
                    view = placed_like(slot.parameter, view)
                    self._sharded.add((slot, name))
                self._views[slot][name] = view

    def _adopt(self, slot: Slot, entries: dict[str, Any]) -> None:
        for name, view in self._views[slot].items():
            given = entries.get(name)
            if given is None or given.is_meta:
                local(view).zero_()
            elif given.shape != view.shape:
                shapes = f"{list(given.shape)}, not {list(view.shape)}"
                raise ValueError(f"the state `{name}` of `{slot.weight.key}` has shape {shapes}")
            elif (slot, name) in self._sharded:
                local(view).copy_(part_for(slot.parameter, slot.layout, given))
            else:
                view.copy_(whole(given))
            entries[name] = view
