"""Follows a value through reshapes, slices and transposes, and finds the bonds that they come to.

Such an operation is simply run on a tensor of the entries' numbers. So any way of writing heads,
patches or a split is recognised by what it does.
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from modspec.interop.torch_modules.inputs import Input
from modspec.interop.torch_modules.operations import Unmatched
from modspec.interop.torch_modules.values import Scope, Value, applied
from modspec.runtime.nn.attention import merge_heads, split_heads
from modspec.runtime.nn.functional import patches, unpatches

Found = TypeVar("Found")
_Move = tuple[str, dict[str, Any], Callable[[Tensor], Tensor]]
_MOST_REGROUPINGS = 3
_ROWS = "rows"
"""A move that is no bond: it puts the rows of a `Linear` in another order."""


class View(NamedTuple):
    """A tensor of the module, as entries of a value."""

    value: Value
    entries: Tensor
    """The number of each in the value's batch, or -1 where it has none."""
    scope: Scope
    """Where it was last rearranged."""
    mask: Input | None = None
    """One that it has been masked with."""

    def moved(self, move: Callable[[Tensor], Tensor]) -> "View":
        return self._replace(entries=move(self.entries))

    def of(self, value: Value) -> "View":
        """The same arrangement of another value of that type."""
        return self._replace(value=value, scope=value.scope)

    @property
    def is_whole(self) -> bool:
        """Whether it has all the value's entries, and no others."""
        size, entries = self.value.size, self.entries.flatten()
        if entries.min() < 0:
            return False
        if self.value.is_uniform:
            entries = entries % (size := size // self.value.shape[0])
        return len(entries) >= size and bool(torch.zeros(size).index_fill_(0, entries, 1).all())

    def coordinate(self, axis: int) -> Tensor:
        """Where each entry lies on one axis of the value's batch."""
        shape = self.value.shape
        return self.entries // _stride(shape, axis) % shape[axis]


def _stride(shape: tuple[int, ...], axis: int) -> int:
    return torch.Size(shape[axis:][1:]).numel()


def whole(value: Value) -> View:
    return View(value, value.numbered(), value.scope)


class Rows(NamedTuple):
    """A view whose last axis runs over the channels of one position."""

    view: View
    order: Tensor
    """The channel at each place of a row."""

    @property
    def is_in_order(self) -> bool:
        return self.order.equal(torch.arange(len(self.order)))

    def of(self, value: Value) -> View:
        """The same positions of a value with other channels, which are in order."""
        old, new = self.view.value, value
        stride = _stride(old.shape, old.type.channel_axis)
        first = self.view.entries[..., :1]
        outer, inner = first // (stride * old.type.channels), first % stride
        entries = (outer * new.type.channels + torch.arange(new.type.channels)) * stride + inner
        return View(new, entries, new.scope, self.view.mask)


def as_rows(view: View) -> Rows | None:
    value = view.value
    if view.entries.shape[-1:] != (value.type.channels,):
        return None
    channels = view.coordinate(value.type.channel_axis)
    order = channels.reshape(-1, value.type.channels)[0]
    positions = view.entries - order * _stride(value.shape, value.type.channel_axis)
    is_rows = (channels == order).all() and (positions == positions[..., :1]).all()
    return Rows(view, order) if is_rows and len(torch.unique(order)) == len(order) else None


def as_ordered_rows(view: View) -> Rows | None:
    rows = as_rows(view)
    return rows if rows and rows.is_in_order else None


class Regrouper:
    def __init__(self) -> None:
        self._made: dict[object, Value] = {}
        self.scope: Scope = ()
        """Of the operation in hand."""

    def until(self, view: View, test: Callable[[View], Found | None], need: str) -> Found:
        """What `test` finds in the nearest regrouping that passes it. Raises `Unmatched`."""
        for each in self.regroupings(view):
            if (found := test(each)) is not None:
                return found
        raise Unmatched(f"no bond arranges {view.value.type} so that {need}")

    def regroupings(self, view: View, most: int = _MOST_REGROUPINGS) -> Iterator[View]:
        """The same tensor as the whole of other values, with the fewest bonds first."""
        if view.entries.min() < 0:
            return
        waiting = deque([(view, 0)])
        while waiting:
            view, depth = waiting.popleft()
            if (selected := self._selected(view)) is not None:
                yield selected
            if depth < most:
                start = selected or view
                moved = (self._after(start, move) for move in _regroupings(start))
                waiting += ((each, depth + 1) for each in moved if each)

    def _selected(self, view: View) -> View | None:
        """With the channels and positions that it leaves out dropped from its value."""
        if view.is_whole:
            return view
        for move in _selections(view):
            if narrower := self._after(view, move):
                return self._selected(narrower)
        return None

    def _after(self, view: View, move: _Move) -> View | None:
        (name, arguments, function), old = move, view.value
        # A bond belongs to the module that holds both the rearranging and the use.
        pairs = zip(view.scope, self.scope, strict=False)
        scope = tuple(a for a, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
        key = old, name, scope, *arguments.items()
        if key not in self._made:
            try:
                self._made[key] = (
                    _with_rows_moved(old, function)
                    if name == _ROWS
                    else applied(name, [old], scope, **arguments)
                )
            except Unmatched:
                return None
        new = self._made[key]
        numbers = torch.full((old.size,), -1)
        numbers[function(old.numbered()).flatten()] = torch.arange(new.size)
        return view._replace(value=new, entries=numbers[view.entries])


def _with_rows_moved(linear: Value, move: Callable[[Tensor], Tensor]) -> Value:
    order = move(torch.arange(linear.type.channels))
    return replace(linear, state={name: x.at(x.numbers[order]) for name, x in linear.state.items()})


def _selections(view: View) -> Iterator[_Move]:
    x = view.value.type
    if x.kind not in ("float", "image"):
        return
    axis, count = x.channel_axis, x.channels
    start, last = map(int, view.coordinate(axis).aminmax())
    if (kept := last + 1 - start) < count:

        def narrowed(numbers: Tensor) -> Tensor:
            return numbers.narrow(axis, start, kept)

        if count % kept == 0 and start % kept == 0:
            yield "Chunk", {"index": start // kept, "count": count // kept}, narrowed
        yield "Slice", {"start": start, "stop": last + 1}, narrowed
    if x.kind == "float" and len(x.axes) == 2 and (length := int(x.axes[0])) > 1:
        time, latest = map(int, view.coordinate(1).aminmax())
        if time == latest:
            masked = {"mask": view.mask} if view.mask else {}
            index = time - length if 2 * time >= length else time
            yield "Select", {"index": index, **masked}, lambda numbers: numbers[:, time]


def _regroupings(view: View) -> Iterator[_Move]:
    """Those that the tensor's own shape hints at."""
    x, shape = view.value.type, view.entries.shape
    if x.kind not in ("float", "image"):
        return
    count = x.channels
    if x.kind == "image" and len(x.axes) == 3:
        for size in range(1, int(min(x.axes[1:])) + 1):
            if size == 1 or (count * size * size in shape and size < max(map(int, x.axes[1:]))):
                yield "Patches", {"size": size}, _with(patches, size, size)
    if x.has_heads:
        yield "MergeHeads", {}, merge_heads
    elif x.kind == "float" and len(x.axes) > 1:
        widths = {length * fused for length in shape[-2:] for fused in (1, 2, 3)}
        for width in sorted(each for each in widths if count % each == 0 and each < count):
            yield "Heads", {"n": count // width}, _with(split_heads, width)
    if len(x.axes) > 1:
        yield "Flatten", {}, lambda numbers: numbers
    if x.kind == "float" and len(x.axes) == 1 and len(shape) == 4:
        yield "Unflatten", {"height": shape[2], "width": shape[3]}, lambda numbers: numbers
    if x.kind == "float" and len(x.axes) == 2 and len(shape) == 4:
        size = max(1, round((count / shape[1]) ** 0.5))
        rows = shape[2] // size
        oblong = {} if shape[2] == shape[3] else {"rows": rows}
        if rows * (shape[3] // size) == x.axes[0]:
            yield "Unpatches", {"size": size, **oblong}, _with(unpatches, rows, size, size)
            if (
                view.value.name == "Linear" and size > 1
            ):  # It may give each pixel's colours together.
                yield _ROWS, {}, lambda x: torch.unflatten(x, -1, (size * size, -1)).mT.flatten(-2)
    if x.kind == "float" and len(x.axes) > 1:
        yield "Transpose", {}, lambda numbers: numbers.mT


def _with(function: Callable[..., Tensor], *arguments: int) -> Callable[[Tensor], Tensor]:
    return lambda numbers: function(numbers, *arguments)
