"""The graph that an observed run leaves: who computes what from whom, with no tensors."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from modspec.primitives.base import Function
from modspec.runtime.norms import Norm

Rows = tuple[int, ...]
"""Some of a layer's outputs, in rising order."""
_serials = itertools.count()


class Use(NamedTuple):
    """One application of a parameter."""

    key: str
    kind: Literal["matrix", "recurrent", "lookup", "vector", "gain", "bias"]
    """A `vector` stands in place of an activation, as a class token or learned positions do."""
    norm: Norm
    fan_in: int = 1
    fan_out: int = 1
    """The outputs of the whole parameter: of one group, or of one expert."""
    rows: Rows | None = None
    """Those that this use computes, if not all."""
    factor: float = 1.0
    """What the module multiplies the parameter by, before it applies it."""
    size: float | None = None
    """The RMS of the entries of a gain or a table, or of the input of a tied head."""


@dataclass(eq=False)
class Node:
    operation: Function | float | Literal["input", "sum"] | tuple[Use, ...]
    """A number is a factor. Several uses are one recurrent layer's."""
    inputs: tuple["Node", ...]
    width: int
    is_scalar: bool = False
    is_recurrent: bool = False
    is_routed: bool = False
    """For a `Selection`: whether it picks positions by a tensor of indices."""
    serial: int = field(default_factory=lambda: next(_serials), init=False)
    has_weights: bool = field(init=False)
    """Whether any parameter comes before it."""
    _parts: dict[Rows, "Node"] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        self.has_weights = bool(self.uses) or any(x.has_weights for x in self.inputs)
        self.is_divisible = self._is_divisible()

    def __repr__(self) -> str:
        return f"Node({self.operation}, {[x.serial for x in self.inputs]})"

    @property
    def uses(self) -> tuple[Use, ...]:
        return self.operation if isinstance(self.operation, tuple) else ()

    def part(self, rows: Rows) -> "Node":
        """What computes these outputs alone, as if a fused layer had been several."""
        if rows not in self._parts:
            inputs, operation = self.inputs, self.operation
            if self.uses:
                (use,) = self.uses
                operation = (
                    use._replace(rows=tuple(use.rows[i] for i in rows) if use.rows else rows),
                )
            if not self.uses or self.uses[0].kind == "bias":
                inputs = tuple(x.part(rows) for x in inputs)
            self._parts[rows] = replace(self, operation=operation, inputs=inputs, width=len(rows))
        return self._parts[rows]

    def _is_divisible(self) -> bool:
        """Whether each of its outputs comes from a row of its own in matrices and biases."""
        if self.uses:
            use = self.uses[0]
            if self.is_recurrent or len(use.rows or range(use.fan_out)) != self.width:
                return False
            if use.kind != "bias":
                return use.kind == "matrix"
        elif self.operation != "sum" and not isinstance(self.operation, float):
            return False
        return all(x.is_divisible and x.width == self.width for x in self.inputs)


def ancestors(ends: Iterable[Node], known: set[Node] | frozenset[Node] = frozenset()) -> set[Node]:
    """These nodes and all that they are computed from, apart from the `known`."""
    found, pending = set(), list(ends)
    while pending:
        if (node := pending.pop()) not in found and node not in known:
            found.add(node)
            pending += node.inputs
    return found


def outputs_among(candidates: Iterable[Node]) -> list[Node]:
    """Each that depends on a parameter which none before it does.

    That leaves out a loss, which is a scalar, and hidden states and caches beside the logits.
    """
    outputs, seen, keys = [], set[Node](), set[str]()
    for node in candidates:
        if node.has_weights and not node.is_scalar:
            seen |= (new := ancestors([node], seen))
            if fresh := {use.key for each in new for use in each.uses} - keys:
                outputs.append(node)
                keys |= fresh
    return outputs
