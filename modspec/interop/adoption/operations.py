"""One call of an operation of torch's, as a rule sees it, and the rule for unknown ones."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from modspec.interop.adoption import uses
from modspec.interop.adoption.functions import Opaque
from modspec.interop.adoption.graph import Node, Use
from modspec.interop.adoption.values import (
    Activation,
    Graph,
    Value,
    Weights,
    merged,
)


class Operand(NamedTuple):
    tensor: Any
    """Or a Python number, or None."""
    value: Value = None

    @property
    def has_weights(self) -> bool:
        return isinstance(self.value, Weights) or bool(self.value and self.value.node.has_weights)

    @property
    def is_hidden(self) -> bool:
        """Whether it depends on both the data and a parameter."""
        return isinstance(self.value, Activation) and self.value.node.has_weights

    @property
    def number(self) -> float | None:
        """Its value, if it is one constant."""
        x = self.tensor
        if not isinstance(x, Tensor):
            return float(x) if isinstance(x, int | float) else None
        is_readable = x.numel() == 1 and not (x.is_meta or x.is_complex() or x.dtype == torch.bool)
        return float(x) if is_readable and self.value is None else None


@dataclass
class Operation:
    """One call that has a parameter somewhere before it."""

    name: str
    function: Any
    args: list[Any]
    """With an `Operand` in place of each tensor."""
    kwargs: dict[str, Any]
    operands: list[Operand]
    """All its tensors that are not constants."""
    results: list[Tensor]
    graph: Graph
    is_understood: bool = True

    def argument(self, position: int, name: str = "", default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def operand(self, position: int, name: str = "") -> Operand:
        found = self.argument(position, name)
        return found if isinstance(found, Operand) else Operand(found)

    @property
    def result(self) -> Tensor:
        return self.results[0]

    def node(self, x: Operand) -> Node:
        """For a tensor that is used as an activation, whatever it is made from."""
        if isinstance(x.value, Activation):
            return self.graph.node_of(x.value)
        if x.value is None:
            return self.graph.input()
        use = uses.vector_use(uses.largest_piece(x.value), "vector")
        width = x.tensor.shape[-1] if x.tensor.dim() else 1
        return self.applied(self.graph.input(), x.value, use, width)

    def applied(self, node: Node, weights: Weights, use: Use, width: int = 0) -> Node:
        for each in uses.in_series(weights, use):
            node = self.graph.add((each,), [node], width, is_scalar=self._is_scalar)
        return node

    def joined(self, operation: Any, operands: Sequence[Operand], width: int = 0) -> Activation:
        inputs = [self.node(x) for x in operands]
        node = self.graph.add(operation, inputs, width, is_scalar=self._is_scalar)
        return Activation(node)

    @property
    def _is_scalar(self) -> bool:
        return not self.result.dim()


Rule = Callable[[Operation], Value | Sequence[Value]]
"""Gives the value of all the results, or of each."""
_Rule = TypeVar("_Rule", bound=Rule)
RULES: dict[str, Rule] = {}
# Words in the names of operations for which an opaque node's assumption is no guess.
_REARRANGING = re.compile(
    "pool|upsample|pad|repeat|flip|roll|shuffle|im2col|col2im|dropout|tril|triu|log_softmax|sort|"
    "topk|fill|grid_sampler|view_as|_copy|squeeze|transpose|as_strided"
)


def rule(names: str) -> Callable[[_Rule], _Rule]:
    def register(function: _Rule) -> _Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def unknown(op: Operation) -> Value:
    """An opaque node. Parameters are taken to be matrices if their shapes allow it."""
    op.is_understood = bool(_REARRANGING.search(op.name))
    activations = [x for x in op.operands if isinstance(x.value, Activation)]
    if not activations:
        op.is_understood = True  # It only computes a weight.
        return combined(op.operands)
    value = mixture(op, activations)
    given = [x for x in op.operands if isinstance(x.value, Weights)]
    matrices = [x for x in given if not uses.is_vector(x.tensor)]
    for x in given:
        assert isinstance(x.value, Weights)
        piece, width = uses.largest_piece(x.value), 0
        if uses.is_vector(x.tensor):
            use = uses.vector_use(piece, "bias" if matrices else "gain")
        else:
            reads_rows = x.tensor.shape[-1:] == activations[0].tensor.shape[-1:]
            use = uses.matrix_use(piece, x.tensor.mT if reads_rows else x.tensor)
            width = use.fan_out
        value = Activation(op.applied(op.graph.node_of(value), x.value, use, width))
    return value


def combined(operands: Sequence[Operand]) -> Weights:
    given = (x.value for x in operands if isinstance(x.value, Weights))
    return Weights(tuple({p.key: p for each in given for p in each.pieces}.values()))


def mixture(op: Operation, operands: Sequence[Operand]) -> Activation:
    """Of tensors that are put side by side, or chosen among. Data count as constants here."""
    operands = [x for x in operands if x.has_weights] or operands[:1]
    values = [x.value for x in operands if isinstance(x.value, Activation)]
    if len(values) == len(operands) and len({x.node for x in values}) == 1:
        return merged(values)
    return op.joined(Opaque(), operands)
