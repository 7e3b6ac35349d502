"""Operations that copy, select and rearrange entries."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from modspec.interop.adoption import uses
from modspec.interop.adoption.operations import (
    Operation,
    combined,
    mixture,
    rule,
)
from modspec.interop.adoption.values import (
    Activation,
    Pick,
    Value,
    Weights,
)
from modspec.primitives.joining import Concat

RESHAPES = frozenset({"view", "_unsafe_view", "_reshape_alias", "reshape"})


@rule("clone _to_copy detach alias")
def _copy(op: Operation) -> Value:
    return op.operand(0).value


def view(op: Operation) -> list[Value]:
    x = op.operand(0)
    if isinstance(x.value, Weights):
        pieces, start = x.value.pieces, x.tensor.storage_offset()
        offsets = (result.storage_offset() - start for result in op.results)
        return [Weights(tuple(p._replace(offset=p.offset + n) for p in pieces)) for n in offsets]
    if x.value is None:
        return [None] * len(op.results)
    numbers, replayed = x.value.row_numbers, None
    if numbers and op.name in RESHAPES:
        shape = op.result.shape
        replayed = functools.cache(lambda: numbers().reshape(shape))
    elif numbers and op.name != "as_strided" and "view_as" not in op.name:
        function, rest, kwargs = op.function, op.args[1:], op.kwargs
        replayed = functools.cache(lambda: function(numbers(), *rest, **kwargs))
    return [
        viewed(x.value, replayed and functools.partial(nth, replayed, n), is_part)
        for n, result in enumerate(op.results)
        for is_part in [result.numel() < x.tensor.numel() and "view_as" not in op.name]
    ]


def nth(results: Callable[[], Any], number: int) -> Tensor:
    found: Tensor = results() if isinstance(results(), Tensor) else results()[number]
    return found


def viewed(value: Activation, numbers: Callable[[], Tensor] | None, is_part: bool) -> Activation:
    if is_part and numbers and numbers().numel():
        distinct = numbers()[tuple(slice(None) if step else 0 for step in numbers().stride())]
        rows = tuple(torch.bincount(distinct.flatten()).nonzero().flatten().tolist())
        if len(rows) < len(value.rows or range(value.node.width)):
            return value.moved(row_numbers=numbers, rows=rows)
    picks = (*value.picks, Pick(object(), is_routed=False)) if is_part else value.picks
    return value.moved(row_numbers=numbers, picks=picks)


@rule("index index_select gather take masked_select")
def _indexed(op: Operation) -> Value:
    x = op.operand(0)
    if isinstance(x.value, Activation):
        return x.value.moved(picks=(*x.value.picks, Pick(object(), is_routed=True)))
    # A stack of matrices is indexed to choose experts, and anything else to look up rows.
    return lookup(op) if x.value and x.tensor.dim() == 2 else x.value


@rule("embedding _embedding_bag _embedding_bag_forward_only")
def lookup(op: Operation) -> Value:
    table = op.operand(0)
    if not isinstance(table.value, Weights):
        return table.value and table.value.moved()
    use = uses.vector_use(uses.largest_piece(table.value), "lookup", table.tensor)
    return Activation(op.applied(op.graph.input(), table.value, use, table.tensor.shape[-1]))


@rule("copy")
def _overwritten(op: Operation) -> Value:
    source = op.operand(1)
    return source.value.moved() if isinstance(source.value, Activation) else source.value


@rule(
    "stack where masked_fill masked_scatter index_put _index_put_impl index_add index_copy scatter "
    "scatter_add scatter_reduce slice_scatter select_scatter"
)
def side_by_side(op: Operation) -> Value:
    if all(isinstance(x.value, Weights) for x in op.operands):
        return combined(op.operands)
    return mixture(op, op.operands)


@rule("cat")
def _concatenation(op: Operation) -> Value:
    parts, axis = [x for x in op.argument(0) if x.tensor.numel()], op.argument(1, "dim", 0)
    hidden = [x for x in parts if x.is_hidden]
    is_last = axis % op.result.dim() == op.result.dim() - 1
    nodes = [x.value.node for x in hidden if isinstance(x.value, Activation)]
    pairs = zip(hidden, nodes, strict=True)
    along_channels = is_last or all(x.tensor.shape[axis] == node.width for x, node in pairs)
    if not hidden or not along_channels or (len(set(nodes)) == 1 and len(hidden) == len(parts)):
        return side_by_side(op)
    inputs = [op.graph.add(1.0, [op.node(x)], x.tensor.shape[axis]) for x in parts]
    return Activation(op.graph.add(Concat(), inputs, op.result.shape[axis]))
