"""Makes the levels of a recursion count as a `Repeat`'s copies do."""

from collections import Counter
from collections.abc import Iterator

from modspec import ir

Pattern = tuple[str, ...]
"""The primitives that a level applies itself, in order. Levels with the same are copies."""


def mark_copies(node: ir.Node) -> ir.Node:
    """Wrap what each level of a recursion does, apart from recurring, in an `ir.Copy`."""
    if not node.recursions:
        return node
    if not (isinstance(node, ir.Call) and node.recursion):
        return node.with_parts(map(mark_copies, node.parts))
    levels = (each for each in node.walk() if _is_level(each, node.recursion))
    return _marked(node, node.recursion, Counter(map(_pattern, levels)))


def _marked(level: ir.Node, recursion: str, counts: Counter[Pattern]) -> ir.Node:
    pattern, applied = _pattern(level), 0

    def wrapped(node: ir.Node) -> ir.Node:
        nonlocal applied
        if _is_level(node, recursion):
            return _marked(node, recursion, counts)
        if recursion in node.recursions:
            return node.with_parts(map(wrapped, node.parts))
        first, applied = applied, applied + len(list(_applied(node)))
        return ir.Copy(
            span=node.span,
            input=node.input,
            output=node.output,
            parts=(mark_copies(node),),
            count=counts[pattern],
            pattern=pattern,
            offset=first,
        )

    return level.with_parts(map(wrapped, level.parts))


def _is_level(node: ir.Node, recursion: str) -> bool:
    return isinstance(node, ir.Call) and node.recursion == recursion


def _pattern(level: ir.Node) -> Pattern:
    return tuple(each.primitive.name for each in _applied(level.parts[0]))


def _applied(node: ir.Node) -> Iterator[ir.Apply]:
    if isinstance(node, ir.Apply):
        yield node
    elif not (isinstance(node, ir.Call) and node.recursion):
        for part in node.parts:
            yield from _applied(part)
