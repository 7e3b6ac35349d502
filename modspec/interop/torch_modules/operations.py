"""The operations of an exported graph, by name and by kind."""

import operator
import re
from typing import Any

import torch
from torch.fx import Node

MOVEMENTS = frozenset(
    """
    alias chunk clone contiguous expand expand_as flatten flip gather getitem im2col index
    index_select mH mT moveaxis movedim narrow numpy_T permute pixel_shuffle pixel_unshuffle repeat
    repeat_interleave reshape reshape_as roll select slice split split_with_sizes squeeze swapaxes
    swapdims t take_along_dim tensor_split transpose unbind unflatten unfold unsqueeze view view_as
    _unsafe_view
    """.split()  # noqa: SIM905
)
"""These only copy entries of their first argument."""
CASTS = frozenset({"to", "_to_copy", "type_as"})
_READ_ONLY_SHAPES = re.compile(r".*_like|new_.*|_assert.*|sym_.*")


class Unmatched(Exception):
    """The language has nothing for an operation, or for the way that it is used."""


def name_of(node: Node) -> str:
    """Without its overload, and the same whether or not it works in place."""
    if node.target is operator.getitem:
        return "getitem"
    name = getattr(node.target, "__name__", node.op).partition(".")[0]
    if name == "einsum" and len(node.all_input_nodes) == 1:
        same = node.meta["val"].numel() == node.all_input_nodes[0].meta["val"].numel()
        return "permute" if same and "," not in str(node.args[0]) else name
    return name if name.endswith("__") else name.removesuffix("_")


def arguments_of(node: Node) -> dict[str, Any]:
    """By name, with the defaults. The first is always `input`."""
    found = node.normalized_arguments(node.graph.owning_module, normalize_to_only_use_kwargs=True)  # type: ignore[arg-type]
    return dict(found.kwargs) if found else {}


def operands_of(node: Node) -> list[Node]:
    """The arguments whose entries it reads."""
    name = name_of(node)
    if _READ_ONLY_SHAPES.fullmatch(name):
        return []
    return node.all_input_nodes[: 1 if name.endswith("_as") else None]


def shape_of(node: Node) -> tuple[int, ...]:
    return tuple(node.meta["val"].shape)


def called(node: Node, values: Any) -> Any:
    """Run it on `values(argument)` for each argument, and change none of those."""
    arguments: Any
    arguments, named = torch.fx.node.map_arg((node.args, node.kwargs), values)
    if getattr(node.target, "__name__", "").partition(".")[0].endswith("_"):
        arguments = (arguments[0].clone(), *arguments[1:])
    if name_of(node) in ("view", "view_as", "_unsafe_view"):  # Strides need not be the same here.
        arguments = (arguments[0].contiguous(), *arguments[1:])
    return node.target(*arguments, **named)  # type: ignore[operator]
