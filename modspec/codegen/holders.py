"""Decides which node of a label's or a repeat's body becomes a Python object."""

from modspec import ir
from modspec.primitives.atoms import TiedHead


def holder_in(body: ir.Node) -> ir.Node:
    """The smallest node that holds all the weights, or the user's module that is around it.

    What lies outside has no weights, and goes into the caller's `forward`. So a residual block
    is a class for its branch, and a line of arithmetic in its parent.
    """
    node, module = body, None
    while not isinstance(node, ir.Apply | ir.Repeat):
        if isinstance(node, ir.Call) and not node.is_argument:
            module = node
        holding = [part for part in node.parts if part.has_layers]
        if isinstance(node, ir.Labelled) or len(holding) > 1:
            return module or node
        (node,) = holding
    return node


def undivided_head(scaled: ir.Scaled) -> ir.Node | None:
    """For `width * Unembed(table)`, a head that neither divides by the width nor multiplies."""

    def undivided(node: ir.Node) -> ir.Node | None:
        if isinstance(node, ir.Apply) and isinstance(head := node.primitive, TiedHead):
            whole = head.model_copy(update={"divides": False})
            return node.with_parts((), primitive=whole) if head.width == scaled.factor else None
        is_around = isinstance(node, ir.Call | ir.Shared | ir.WithMass | ir.WithBound)
        inner = undivided(node.parts[0]) if is_around else None
        return node.with_parts([inner]) if inner else None

    return undivided(scaled.body)
