"""Nests a graph of primitives by the module calls that they were made in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from modspec.interop.torch_modules.values import INPUT, Call, Value, ancestry, users_of

_CONTAINERS = "torch.nn.modules.container."


@dataclass(eq=False)
class Item:
    """A primitive or a module call, with the values that it reads and the one that it gives."""

    output: Value
    inputs: list[Value]
    call: Call | None = None
    items: list["Item"] = field(default_factory=list)


def nested(outputs: Sequence[Value]) -> list[Item]:
    values = ancestry(outputs)
    return _items([x for x in values if x.name != INPUT], 0, users_of(values), outputs)


def _items(
    values: Sequence[Value],
    depth: int,
    users: Mapping[Value, list[Value]],
    outputs: Sequence[Value],
) -> list[Item]:
    """A call is opened up if a spec's module could not stand for it, or would add nothing."""
    groups: dict[Call | Value, list[Value]] = {}
    for value in values:
        groups.setdefault(value.scope[depth] if value.scope[depth:] else value, []).append(value)
    items = []
    for call, members in groups.items():
        if isinstance(call, Value):
            items.append(Item(call, call.inputs))
            continue
        inner, inside = _items(members, depth + 1, users, outputs), set(members)
        results = [x for x in members if x in outputs or not inside.issuperset(users[x])]
        # A `Parameter` reads nothing of what it is fed.
        read = [x for each in members if each.name != "Parameter" for x in each.inputs]
        inputs = list(dict.fromkeys(x for x in read if x not in inside))
        is_trivial = len(inner) == 1 or (
            call.kind.startswith("torch.") and not any(x.state for x in members)
        )
        if len(results) != 1 or not inputs or is_trivial or call.kind.startswith(_CONTAINERS):
            items += inner
        else:
            items.append(Item(results[0], inputs, call, inner))
    return sorted(items, key=lambda item: item.output.serial)
