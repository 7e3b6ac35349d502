"""Stretches of a graph that have no weights, and can be run by themselves."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.fx import Node

from modspec.interop.torch_modules.operations import called, name_of, operands_of
from modspec.interop.torch_modules.tracing import Trace

_LONGEST = 60
_OPAQUE = frozenset({"scaled_dot_product_attention", "dropout", "batch_norm", "linear_scan"})


def sources_of(trace: Trace, node: Node) -> Iterator[tuple[Node, list[Node]]]:
    """Each earlier tensor that alone decides it, nearest first, with the operations between."""
    frontier, between = {node}, list[Node]()
    while len(between) < _LONGEST:
        latest = max(frontier, key=trace.order.__getitem__)
        if between and len(frontier) == 1 and isinstance(latest.meta.get("val"), Tensor):
            yield latest, between[::-1]
        operands = operands_of(latest)
        has_weights = any(each in trace.weights for each in operands)
        active = {each for each in operands if each in trace.activations}
        if has_weights or not active or name_of(latest) in _OPAQUE:
            return
        between.append(latest)
        frontier = frontier - {latest} | active


def run(trace: Trace, nodes: Sequence[Node], given: Mapping[Node, Any]) -> Any:
    """The result of the last of the nodes."""
    values = dict(given)
    for node in nodes:
        values[node] = called(node, lambda x: values[x] if x in values else trace.constant(x))
    return values[nodes[-1]]


def as_function(trace: Trace, source: Node, nodes: Sequence[Node]) -> Callable[[Tensor], Tensor]:
    def function(x: Tensor) -> Tensor:
        result: Tensor = run(trace, nodes, {source: x})
        return result.reshape(x.shape).float()

    return function
