"""Decides which node of a label's or a repeat's body becomes a Python object."""

from modspec import ir


def holder_in(body: ir.Node) -> ir.Node:
    """The smallest node that holds all the weights, or the user's module that is around it.

    What lies outside has no weights, and goes into the caller's `forward`. So a residual block
    is a class for its branch, and a line of arithmetic in its parent.
    """
    node, module = body, None
    while not isinstance(node, ir.Apply | ir.Repeat):
        if isinstance(node, ir.Call) and not node.is_argument:
            module = node
        holding = [part for part in node.parts if part.weight_count]
        if isinstance(node, ir.Labelled) or len(holding) > 1:
            return module or node
        (node,) = holding
    return node
