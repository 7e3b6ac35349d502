"""What the rules that translate operations share."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from modspec.interop.torch_modules.operations import Unmatched
from modspec.interop.torch_modules.tracing import Stored, Trace, is_in_order
from modspec.interop.torch_modules.values import INPUT, SCALE, Scope, Value, applied
from modspec.interop.torch_modules.views import (
    Regrouper,
    Rows,
    View,
    as_ordered_rows,
    as_rows,
    whole,
)


class Context:
    def __init__(self, trace: Trace) -> None:
        self.trace, self.regrouper = trace, Regrouper()
        self.views: dict[Node, Any] = {}
        """A `View` for each tensor so far, and a list for each operation that gives several."""
        for node, source in trace.inputs.items():
            value = Value(INPUT, [], source.type, source=source)
            self.views[node] = whole(value).moved(lambda x, n=node: x.view(n.meta["val"].shape))  # type: ignore[misc]
        self.first: Value = next(iter(self.views.values())).value

    @property
    def scope(self) -> Scope:
        return self.regrouper.scope

    def view(self, argument: Any) -> View:
        """A weight or a constant that is used as an activation becomes a `Parameter`."""
        if isinstance(argument, Node) and argument in self.views:
            found: View = self.views[argument]
            return found
        return self.parameter(self.trace.stored(argument))

    def parameter(self, stored: Stored) -> View:
        index = stored.numbers
        has_batch = index.dim() > 1 and len(index) > 1 and index[0].equal(index[1])
        own = index[0] if has_batch else index
        *count, width = own.squeeze().shape or (1,)
        if len(count) > 1:
            raise Unmatched(f"`{stored.name}` has too many axes to be a `Parameter`")
        state = {"weight": stored.at(own.reshape(*count, width))}
        sizes = dict(zip(("width", "count"), (width, *count), strict=False))
        value = applied("Parameter", [self.first], self.scope, state, **sizes)
        return View(value, torch.arange(index.numel()).view(index.shape), self.scope)

    def apply(
        self, name: str, *inputs: Value, state: Mapping[str, Stored] | None = None, **arguments: Any
    ) -> Value:
        return applied(name, inputs, self.scope, state, **arguments)

    def selected(self, view: View) -> View:
        """As the whole of some value."""
        return self.regrouper.until(view, lambda each: each, "it has only the entries used here")

    def pointwise(self, view: View, name: str, **arguments: Any) -> View:
        view = self.selected(view)
        return view.of(self.apply(name, view.value, **arguments))

    def scaled(self, view: View, factor: float) -> View:
        view = self.selected(view)
        value = view.value
        if value.name == SCALE:
            value, factor = value.inputs[0], factor * value.arguments["factor"]
        if abs(factor - 1) < 1e-7:
            return view._replace(value=value)
        return view.of(Value(SCALE, [value], value.type, self.scope, {"factor": factor}))

    def rows(self, view: View, axis: int = -1, *, any_order: bool = False) -> Rows:
        """With that axis last, as the channels of a value."""
        test = as_rows if any_order else as_ordered_rows
        moved = view.moved(lambda entries: entries.movedim(axis, -1))
        return self.regrouper.until(moved, test, "its channels are the axis used here")

    def image(self, view: View) -> Value:
        """The value that is this tensor, with its channels first."""

        def test(each: View) -> Value | None:
            is_same = each.value.type.kind == "image" and each.value.shape == each.entries.shape
            return each.value if is_same and is_in_order(each.entries) else None

        return self.regrouper.until(view, test, "it is the image used here")

    def uniform(self, argument: Any) -> float | None:
        """The number that a constant has throughout, if it is one."""
        if not self.trace.is_constant(argument):
            return None
        tensor: Tensor = torch.as_tensor(self.trace.constant(argument), dtype=torch.float64)
        return float(tensor.min()) if tensor.min() == tensor.max() else None

    def masked(self, view: View, argument: Any) -> View:
        """Marked with the mask, if any, that this constant is worked out from."""
        mask = self.trace.masks.get(argument) if isinstance(argument, Node) else None
        return view._replace(mask=mask) if mask else view


Rule = Callable[[Context, Node], Any]
"""Gives the `View` of an operation's result, or a list of them. Raises `Unmatched`."""

RULES: dict[str, Rule] = {}


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register
