"""Recognises the operators that only generated models have: `Scan` and `Experts`."""

from collections.abc import Callable
from typing import NamedTuple

from torch.fx import Node

from modspec.interop.torch_modules.attention import sequences
from modspec.interop.torch_modules.context import Context
from modspec.interop.torch_modules.operations import name_of, operands_of, shape_of
from modspec.interop.torch_modules.rules.arithmetic import aligned
from modspec.interop.torch_modules.tracing import Trace
from modspec.interop.torch_modules.values import DISPATCH, EXPERTS, Value
from modspec.interop.torch_modules.views import View, whole


class Operator(NamedTuple):
    operands: list[Node]
    view: Callable[[Context], View]


def operator_at(trace: Trace, node: Node) -> Operator | None:
    name, operands = name_of(node), operands_of(node)
    if name == "linear_scan":
        return _scan(trace, node)
    if name == "expert_products":
        return _expert_linear(node, None)
    if name == "add" and name_of(operands[0]) == "expert_products":
        return _expert_linear(operands[0], _before(operands[1], "index_select"))
    if name not in ("index_select", "index_add") or name_of(operands[1]) != "floor_divide":
        return None
    if not any(name_of(each) == "expert_products" for each in trace.nodes):
        return None
    choice = _before(operands[1], "topk")
    return _dispatch(operands[0], choice) if name == "index_select" else _combine(node, choice)


def _before(node: Node, name: str) -> Node:
    while name_of(node) != name:
        node = operands_of(node)[0]
    return node


def _scan(trace: Trace, node: Node) -> Operator:
    """The operator takes sigmoid(z), and (1 - sigmoid(z))·v."""
    kept, added = node.all_input_nodes
    while name_of(kept) != "sigmoid":
        kept = next(each for each in operands_of(kept) if each in trace.activations)
    operands = [added.all_input_nodes[1], kept.all_input_nodes[0]]

    def view(context: Context) -> View:
        values, logits = aligned(context, *(sequences(context, context.view(x)) for x in operands))
        return values.of(context.apply("Scan", values.value, logits.value))

    return Operator(operands, view)


def _dispatch(flattened: Node, choice: Node) -> Operator:
    """The order of the rows does not matter to an expert, so each token is only repeated."""
    (tokens,) = operands_of(flattened)  # The router reads these, and a spec feeds both alike.

    def view(context: Context) -> View:
        found = context.rows(context.view(tokens)).view
        value = Value(DISPATCH, [found.value], found.value.type, context.scope)
        active = int(str(choice.args[1]))
        return found.of(value).moved(lambda x: x.flatten(0, -2).repeat_interleave(active, 0))

    return Operator([tokens], view)


def _expert_linear(product: Node, biases: Node | None) -> Operator:
    rows, matrices, _ = product.all_input_nodes

    def view(context: Context) -> View:
        weight, found = context.trace.stored(matrices), context.rows(context.view(rows))
        state = {"weight": weight.at(weight.numbers.mT)}
        state |= {"bias": context.trace.stored(biases.args[0])} if biases else {}
        sizes = {"out": weight.shape[-1], "bias": biases is not None}
        return found.of(context.apply("Linear", found.view.value, state=state, **sizes))

    return Operator([rows], view)


def _combine(total: Node, choice: Node) -> Operator:
    (logits,), (outputs, gates) = operands_of(choice), operands_of(operands_of(total)[-1])
    is_normalized = name_of(operands_of(_before(gates, "softmax"))[0]) == "gather"

    def view(context: Context) -> View:
        inputs = [context.rows(context.view(each)).view.value for each in (logits, outputs)]
        sizes = {
            "count": shape_of(logits)[-1],
            "active": choice.args[1],
            "normalize": is_normalized,
        }
        value = Value(EXPERTS, inputs, inputs[1].type, context.scope, sizes)
        return whole(value).moved(lambda entries: entries.view(shape_of(total)))

    return Operator([logits, outputs], view)
