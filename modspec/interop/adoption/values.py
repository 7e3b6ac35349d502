"""What is known of each tensor of an observed run, and how that becomes nodes of the graph.

A node is made only when a tensor meets a weight or another activation. Until then it is a function
of one earlier node, so that a hand-written GELU, normalisation or rotation is one operation.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from modspec.interop.adoption.curves import GRID, as_operation, at_one
from modspec.interop.adoption.functions import Selection
from modspec.interop.adoption.graph import Node, Rows, Use


class Pick(NamedTuple):
    """A read of some positions."""

    identity: object
    is_routed: bool


@dataclass(frozen=True, eq=False)
class Activation:
    node: Node
    curve: Tensor = GRID
    """What has since been done to each entry. Moving and averaging entries leave it as it is."""
    layout: object = field(default_factory=object)
    """Equal for tensors whose entries line up."""
    row_numbers: Callable[[], Tensor] | None = None
    """Works out which of the node's outputs each entry is, while that can be told."""
    rows: Rows | None = None
    """The node's outputs that it depends on, if not all."""
    picks: tuple[Pick, ...] = ()
    is_statistic: bool = False
    """Whether it is a mean, sum or norm along an axis."""
    sums_to_one: bool = False
    """Whether it holds the weights of a softmax, so that a sum of it is an average."""

    def moved(self, **changes: Any) -> "Activation":
        """After an operation that rearranges its entries."""
        changes.setdefault("row_numbers", None)
        return replace(self, layout=object(), **changes)


class Piece(NamedTuple):
    key: str
    parameter: Tensor
    offset: int = 0
    """Of a slice of it, in entries."""
    factor: float = 1.0
    use: Use | None = None
    """Known already if it has been multiplied by another parameter."""


@dataclass(frozen=True, eq=False)
class Weights:
    """A parameter, or a tensor that is computed from parameters and constants alone."""

    pieces: tuple[Piece, ...]

    def times(self, factor: float) -> "Weights":
        return Weights(tuple(p._replace(factor=p.factor * abs(factor)) for p in self.pieces))


Value = Activation | Weights | None
"""None is a constant."""


class Graph:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.tables: set[str] = set()
        """The keys of the parameters that rows have been looked up in."""
        self._made: dict[Hashable, tuple[Node, Tensor]] = {}

    def add(self, operation: Any, inputs: Sequence[Node], width: int = 0, **flags: bool) -> Node:
        width = width or max(x.width for x in inputs)
        self.nodes.append(node := Node(operation, tuple(inputs), width, **flags))
        self.tables.update(use.key for use in node.uses if use.kind == "lookup")
        return node

    def input(self) -> Node:
        return self.add("input", (), 1)

    def node_of(self, value: Activation) -> Node:
        """The same for all rearrangements of a tensor. Data are taken to have size 1."""
        node = value.node
        if not node.has_weights:
            return node
        key = node, value.rows, value.picks, id(value.curve)
        if key not in self._made:
            node = node.part(value.rows) if value.rows else node
            if value.picks:
                is_routed = any(pick.is_routed for pick in value.picks)
                picked = self.add(Selection(count=1), [node], is_routed=is_routed)
                node = self._made.setdefault((node, value.picks), (picked, GRID))[0]
            if (operation := as_operation(value.curve)) != 1:
                node = self.add(operation, [node], is_scalar=node.is_scalar)
            self._made[key] = node, value.curve  # Keeping the curve keeps its id unique.
        return self._made[key][0]


def fresh(node: Node, tensor: Tensor, axis: int = -1) -> Activation:
    """The output of a new node, whose channels lie along `axis`."""
    shape = tensor.shape
    if not (node.is_divisible and shape and shape[axis] == node.width):
        return Activation(node)

    def row_numbers() -> Tensor:
        numbers = torch.arange(node.width, dtype=torch.int32, device="cpu")
        return numbers.view(-1, *[1] * (len(shape) - 1 - axis % len(shape))).expand(shape)

    return Activation(node, row_numbers=functools.cache(row_numbers))


def merged(values: Sequence[Activation]) -> Activation:
    """For different entries of one node, as in `x - x.mean()` or a rotation: the largest term."""
    largest = max(values, key=lambda x: (round(at_one(x.curve), 6), not x.is_statistic))
    rows = None
    if all(x.rows for x in values):
        rows = tuple(sorted({row for x in values for row in x.rows or ()}))
    columns = zip(*(x.picks for x in values), strict=False)
    picks = tuple(each[0] for each in columns if len(set(each)) == 1)
    is_whole = rows is None or len(rows) == largest.node.width
    return largest.moved(rows=None if is_whole else rows, picks=picks)
