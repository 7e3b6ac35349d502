"""Finds the weights that several layers share, and the layers that are several in one."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch

from modspec.diagnostics import UsageError
from modspec.interop.torch_modules.tracing import Stored
from modspec.interop.torch_modules.values import UNEMBED, Value, ancestry, downstream, users_of

_MATRICES = ("Linear", "Conv1d", "Conv2d")


def split_fused(outputs: Sequence[Value]) -> None:
    """A matrix whose output is only ever cut up becomes a matrix for each piece.

    q, k and v then get their own scales.
    """
    values = ancestry(outputs)
    users, uses = users_of(values), _uses(values)
    for value in values:
        pieces = users[value]
        is_cut = pieces[1:] and all(each.name in ("Chunk", "Slice") for each in pieces)
        if value.name not in _MATRICES or not is_cut or value in outputs:
            continue
        spans = {piece: _span(piece) for piece in sorted(pieces, key=_span)}
        starts, stops = zip(*spans.values(), strict=True)
        is_partition = (0, *stops) == (*starts, value.type.channels)
        weight = value.state["weight"]
        is_shared = any(
            x is not value and _overlap(x, value, weight.name) for x in uses[weight.name]
        )
        is_stacked = value.arguments.get("groups", 1) > 1 or (value.name, len(weight.shape)) == (
            "Linear",
            3,
        )
        if not is_partition or is_shared or is_stacked:
            continue
        for number, (piece, (start, stop)) in enumerate(spans.items(), 1):
            piece.label = _role(piece, users) or str(number)
            piece.name, piece.inputs, piece.scope = value.name, value.inputs, value.scope
            piece.arguments = value.arguments | {"out": stop - start}
            piece.state = {name: x.at(x.numbers[start:stop]) for name, x in value.state.items()}
    # Cross-attention in torch cuts the weight itself.
    for group in uses.values():
        for value in group if len({_entries(each.state) for each in group}) > 1 else ():
            value.label = value.label or _role(value, users)


def _span(piece: Value) -> tuple[int, int]:
    start = piece.arguments.get("start") or piece.arguments.get("index", 0) * piece.type.channels
    return start, start + piece.type.channels


def _role(value: Value, users: Mapping[Value, list[Value]]) -> str | None:
    for before, after in downstream(value, users):
        if after.name == "Attend":
            return "qkv"[after.inputs.index(before)]
    return None


def shared_layers(outputs: Sequence[Value]) -> dict[Value, Value]:
    """For each layer that shares its weights, the first that has them. Tied heads are turned."""
    values = ancestry(outputs)
    first: dict[Value, Value] = {}
    for name, group in _uses(values).items():
        for a, b in itertools.combinations(group, 2):
            if b in first or not any(each.name == name for each in b.state.values()):
                continue
            if a.name == "Embed" and b.name == "Linear" and _is_same(a, b, ["weight"]):
                b = _turn(b)
            elif (a.name, a.arguments) != (b.name, b.arguments) or not _is_same(a, b, a.state):
                if _overlap(a, b, name):
                    raise UsageError(
                        f"a spec cannot share `{name}` as its `{a.name}` and `{b.name}` do"
                    )
                continue
            first[b] = first.setdefault(a, a)
    return first


def _turn(head: Value) -> Value:
    """Make a `Linear` a tied head. Any bias takes its place, and so keeps its users."""
    if bias := head.state.pop("bias", None):
        product = dataclasses.replace(head, serial=head.serial - 0.5)
        head.name, head.inputs, head.arguments, head.state = "Bias", [product], {}, {"bias": bias}
        head = product
    head.name, head.arguments = UNEMBED, {}
    return head


def _uses(values: Sequence[Value]) -> dict[str | None, list[Value]]:
    uses = defaultdict(list)
    for value in values:
        for name in {each.name for each in value.state.values() if each.name}:
            uses[name].append(value)
    return uses  # type: ignore[return-value]


def _entries(state: Mapping[str, Stored]) -> int:
    return int(next(iter(state.values())).numbers.flatten()[0])


def _is_same(a: Value, b: Value, names: Sequence[str] | Mapping[str, Stored]) -> bool:
    def is_same(x: Stored, y: Stored) -> bool:
        return x.name == y.name and (x.entries is y.entries or x.numbers.equal(y.numbers))

    return all(name in b.state and is_same(a.state[name], b.state[name]) for name in names)


def _overlap(a: Value, b: Value, name: str | None) -> bool:
    ours, theirs = (next(x for x in each.state.values() if x.name == name) for each in (a, b))
    return ours.learns and bool(torch.isin(ours.numbers.flatten(), theirs.numbers.flatten()).any())
