"""Gives every weight a key of its own.

A scope is the body of the model, of a label or of a repeat. Its members are the labels, atoms and
repeats in it that hold weights; unlabelled module calls are looked through. These rules decide the
keys of users' checkpoints, so they must never change.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from modspec import ir
from modspec.diagnostics import Note, error
from modspec.python_names import ATTRIBUTES, snake_case


def name_weights(body: ir.Node) -> ir.Node:
    """Label the body of a model, whose shared parts count among its labels."""
    shared = [
        ir.Labelled(
            span=use.span, input=use.input, output=use.output, parts=use.parts, label=use.name
        )
        for use in body.needs
        if isinstance(use, ir.Shared)
    ]
    scope = ir.Parallel(span=body.span, input=body.input, output=body.output, parts=(*shared, body))
    return _label_members(_separate_calls(scope), is_model=True).parts[-1]


def name_shared_weights(body: ir.Node) -> ir.Node:
    return _label_members(_separate_calls(body))


def _is_member(node: ir.Node) -> bool:
    return isinstance(node, ir.Labelled | ir.Repeat | ir.Apply)


def _outermost(node: ir.Node, wanted: Callable[[ir.Node], bool]) -> Iterator[ir.Node]:
    if node.has_layers and wanted(node):
        yield node
    elif node.has_layers:
        for part in node.parts:
            yield from _outermost(part, wanted)


def _labels(node: ir.Node) -> list[str]:
    return [each.label for each in _outermost(node, _is_member) if isinstance(each, ir.Labelled)]


def _replaced(node: ir.Node, replacements: dict[int, ir.Node]) -> ir.Node:
    if id(node) in replacements or not node.has_layers:
        return replacements.get(id(node), node)
    return node.with_parts([_replaced(part, replacements) for part in node.parts])


def _separate_calls(body: ir.Node) -> ir.Node:
    """Label the calls that would otherwise bring the same label into a scope twice."""
    originals = list(_outermost(body, lambda node: _is_member(node) or isinstance(node, ir.Call)))
    _check_labels([node for node in originals if isinstance(node, ir.Labelled)])
    items = [node.with_parts([_separate_calls(part) for part in node.parts]) for node in originals]
    uses = Counter(label for item in items for label in _labels(item))
    stems = {
        index: snake_case(item.name)
        for index, item in enumerate(items)
        if isinstance(item, ir.Call) and any(uses[label] > 1 for label in _labels(item))
    }
    labelled = _with_labels(items, stems, set(uses))
    return _replaced(body, dict(zip(map(id, originals), labelled, strict=True)))


def _label_members(body: ir.Node, *, is_model: bool = False) -> ir.Node:
    """Label the atoms and repeats that have to share their scope with other members."""
    originals = list(_outermost(body, _is_member))
    items = [node.with_parts([_label_members(part) for part in node.parts]) for node in originals]
    if is_model or len(items) > 1:
        stems = {
            index: snake_case(item.primitive.name) if isinstance(item, ir.Apply) else "layers"
            for index, item in enumerate(items)
            if not isinstance(item, ir.Labelled)
        }
        items = _with_labels(items, stems, set(_labels(body)))
    return _replaced(body, dict(zip(map(id, originals), items, strict=True)))


def _with_labels(items: list[ir.Node], stems: dict[int, str], taken: set[str]) -> list[ir.Node]:
    """Label the chosen items with their stems, numbered from 1 where a stem alone will not do."""
    totals, numbers = Counter(stems.values()), Counter[str]()
    labelled = list(items)
    for index, stem in stems.items():
        label, item = stem, items[index]
        while label in taken or label in ATTRIBUTES or (label == stem and totals[stem] > 1):
            numbers[stem] += 1
            label = f"{stem}{numbers[stem]}"
        taken.add(label)
        labelled[index] = ir.Labelled(
            span=item.span, input=item.input, output=item.output, parts=(item,), label=label
        )
    return labelled


def _check_labels(written: Sequence[ir.Labelled]) -> None:
    seen: dict[str, ir.Labelled] = {}
    for node in written:
        if node.label in ATTRIBUTES:
            raise error(
                "reserved-name",
                f"`{node.label}` cannot be a label: Python or `nn.Module` already uses that name",
                node.span,
                f"choose another, such as `{node.label}_layer`",
            )
        if (first := seen.setdefault(node.label, node)) is not node:
            raise error(
                "duplicate",
                f"two parts are labelled `{node.label}`, so their weights would have one key",
                node.span,
                "rename one of them",
                Note(first.span, "the first is here"),
            )
