"""Operations that copy entries: reshaping, slicing, choosing by a constant, and joining."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from modspec.interop.torch_modules.context import Context, rule
from modspec.interop.torch_modules.operations import (
    CASTS,
    MOVEMENTS,
    Unmatched,
    arguments_of,
    called,
    name_of,
    operands_of,
    shape_of,
)
from modspec.interop.torch_modules.rules.layers import embedding
from modspec.interop.torch_modules.tracing import is_in_order
from modspec.interop.torch_modules.views import View, as_ordered_rows


@rule(*MOVEMENTS)
def movement(context: Context, node: Node) -> Any:
    trace, (source, *others) = context.trace, operands_of(node)
    if name_of(node) == "index" and source in trace.weights and len(others) == 1:
        return embedding(context, node)
    if not all(map(trace.is_constant, others)):
        raise Unmatched("the entries that it takes depend on the data")
    if isinstance(view := context.views[source], list):
        return view[node.args[1]]  # type: ignore[index]
    for each in others:
        view = context.masked(view, each)
    entries = called(node, lambda x: view.entries if x is source else trace.constant(x))
    if not isinstance(entries, Tensor):
        return [view._replace(entries=each, scope=context.scope) for each in entries]
    return _settled(context, view._replace(entries=entries, scope=context.scope))


def _settled(context: Context, view: View) -> View:
    """An image that is laid out as tokens is made a sequence here, and not in its first block."""
    if view.value.type.kind == "image" and view.entries.dim() == 3:
        for each in context.regrouper.regroupings(view, most=1):
            if each.value.name == "Patches" and each.value.shape == each.entries.shape:
                return each if is_in_order(each.entries) else view
    return view


@rule(*CASTS)
def cast(context: Context, node: Node) -> View:
    view = context.view(node.args[0])
    if not node.meta["val"].is_floating_point() and view.value.type.kind != "index":
        raise Unmatched("it rounds to whole numbers")
    return view


@rule("pad", "constant_pad_nd")
def pad(context: Context, node: Node) -> View:
    """Only a convolution can take the padding."""
    given = arguments_of(node)
    if given.get("mode", "constant") != "constant" or given.get("value"):
        raise Unmatched("it pads with something other than zeros")
    padding = given["pad"]
    return context.view(node.args[0]).moved(lambda x: torch.constant_pad_nd(x, padding, -1))


@rule("where", "masked_fill")
def choice(context: Context, node: Node) -> View:
    given, is_where = arguments_of(node), name_of(node) == "where"
    condition = given["condition" if is_where else "mask"]
    holds, is_fixed = context.uniform(condition), context.trace.is_constant(condition)
    if holds is None and is_fixed and is_where and context.uniform(given["other"]) == 0:
        view = context.masked(context.view(given["input"]), condition)
        return view.moved(lambda entries: entries.where(context.trace.constant(condition), -1))
    if holds is None or (holds and not is_where):
        raise Unmatched("it chooses some entries and not others")
    view = context.masked(
        context.view(given["other" if is_where and not holds else "input"]), condition
    )
    return view.moved(lambda entries: entries.expand(shape_of(node)))


@rule("cat", "concat", "concatenate", "stack")
def join(context: Context, node: Node) -> View:
    given = arguments_of(node)
    axis, parts = given["dim"], [x for x in given["tensors"] if all(shape_of(x))]
    joined = torch.stack if name_of(node) == "stack" else torch.cat
    values = {context.views[x].value for x in parts if x in context.views}
    zeros = [x for x in parts if context.uniform(x) == 0]
    if len(values) == 1 and all(x in context.views or x in zeros for x in parts):
        entries = [
            torch.full(shape_of(x), -1) if x in zeros else context.views[x].entries for x in parts
        ]
        view = context.view(next(x for x in parts if x not in zeros))
        return view._replace(entries=joined(entries, axis), scope=context.scope)
    if joined is torch.stack:
        raise Unmatched("it makes a new axis")

    views = [context.selected(context.view(x)) for x in parts]
    is_merged = len(shape_of(node)) < 4 and any(x.value.type.has_heads for x in views)
    if is_merged or len({x.value.type.kind for x in views}) > 1:
        channels = axis if len(shape_of(node)) == 2 else -1
        views = [_as_floats(context, each, channels) for each in views]
    is_along_channels = all(as_ordered_rows(x.moved(lambda e: e.movedim(axis, -1))) for x in views)
    if not is_along_channels and len(shape_of(node)) == 2:
        views, is_along_channels = [_as_floats(context, each, axis) for each in views], True
    value = context.apply("Concat" if is_along_channels else "Append", *(x.value for x in views))
    along = value.type.channel_axis if is_along_channels else 1
    lengths = [x.value.size * value.shape[along] // value.size for x in views]
    places = value.numbered().split_with_sizes(lengths, along)
    entries = [place.take(view.entries) for place, view in zip(places, views, strict=True)]
    return View(value, torch.cat(entries, axis), context.scope)


def _as_floats(context: Context, view: View, axis: int) -> View:
    def test(each: View) -> View | None:
        is_rows = as_ordered_rows(each.moved(lambda entries: entries.movedim(axis, -1)))
        return each if each.value.type.kind == "float" and is_rows else None

    return context.regrouper.until(view, test, "it can be joined to the others")
