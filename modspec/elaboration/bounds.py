"""Starts each weight inside its `bound`, so that the guarantees hold before the first step."""

import math

from modspec import ir


def start_within_bounds(body: ir.Node) -> ir.Node:
    shared: dict[str, float] = {}

    def limited(node: ir.Node, bound: float) -> ir.Node:
        if isinstance(node, ir.WithBound):
            bound = min(bound, node.bound)
        elif isinstance(node, ir.Shared):
            bound = shared[node.name] = min(bound, shared.get(node.name, math.inf))
        elif isinstance(node, ir.Apply) and getattr(node.primitive, "init", 0) > bound:
            return node.with_parts((), primitive=node.primitive.model_copy(update={"init": bound}))
        return node.with_parts(limited(part, bound) for part in node.parts) if node.parts else node

    if not any(isinstance(node, ir.WithBound) and node.bound < 1 for node in body.walk()):
        return body
    # The first pass finds each shared part's tightest bound, and the second gives it to all uses.
    return limited(limited(body, math.inf), math.inf)
