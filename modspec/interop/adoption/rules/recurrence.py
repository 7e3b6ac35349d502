"""torch's recurrent layers and cells, each taken as one operation."""

import itertools

from modspec.interop.adoption import uses
from modspec.interop.adoption.functions import Opaque
from modspec.interop.adoption.graph import Node
from modspec.interop.adoption.operations import Operand, Operation, rule
from modspec.interop.adoption.values import (
    Activation,
    Value,
    Weights,
)
from modspec.primitives.joining import Concat
from modspec.runtime.norms import Spectral


@rule("lstm gru rnn_tanh rnn_relu")
def _recurrent_layers(op: Operation) -> Value:
    """As torch's functions of these names take them, with or without a packed sequence."""
    is_packed = not isinstance(op.args[3], bool)
    states, given, has_biases, count, _, _, is_bidirectional = op.args[1 + is_packed :][:7]
    directions = 1 + is_bidirectional
    node = _with_states(op, states)
    cells = iter(_batched(given, len(given) // (count * directions)))
    for _ in range(count):
        ends = [_cell(op, node, cell, has_biases) for cell in itertools.islice(cells, directions)]
        node = op.graph.add(Concat(), ends, 2 * ends[0].width) if is_bidirectional else ends[0]
    return Activation(node)


@rule("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell")
def _recurrent_cell(op: Operation) -> Value:
    cell = [op.operand(position) for position in range(2, 6)]
    return Activation(_cell(op, _with_states(op, op.args[1]), cell, has_biases=True))


def _with_states(op: Operation, states: Operand | list[Operand]) -> Node:
    """The input, and any first state that earlier layers or time steps have computed."""
    states = [x for x in (states if isinstance(states, list) else [states]) if x.has_weights]
    nodes = list(dict.fromkeys(map(op.node, [op.operand(0), *states])))
    return op.graph.add(Opaque(), nodes) if nodes[1:] else nodes[0]


def _batched(items: list[Operand], size: int) -> list[list[Operand]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def _cell(op: Operation, node: Node, cell: list[Operand], has_biases: bool) -> Node:
    gates = {"lstm": 4, "gru": 3}.get(op.name.removesuffix("_cell"), 1)
    found, width = [], cell[0].tensor.shape[0] // gates
    for number, x in enumerate(cell[: 2 + 2 * has_biases]):
        if isinstance(x.value, Weights):
            piece = uses.largest_piece(x.value)
            use = uses.vector_use(piece, "bias")
            if number < 2:
                use = uses.matrix_use(piece)._replace(norm=Spectral(slices=gates), fan_out=width)
                use = use._replace(kind="recurrent") if number else use
            found += uses.in_series(x.value, use)
    node = op.graph.add(tuple(found) or Opaque(), [node], width, is_recurrent=True)
    for x in cell[2 + 2 * has_biases :]:  # An LSTM's projection.
        if isinstance(x.value, Weights):
            use = uses.matrix_use(uses.largest_piece(x.value))
            node = op.applied(node, x.value, use, use.fan_out)
    return node
