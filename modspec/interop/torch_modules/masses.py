"""The masses that an imported spec is given. They were tuned on small GPTs and ResNets."""

import math
from collections.abc import Sequence

from modspec.interop.torch_modules.values import SUM, Value, users_of

_VECTOR = 1 / 4
_BRANCH_END = 3


def masses(values: Sequence[Value]) -> dict[Value, float]:
    """For each layer whose mass is not the default."""
    users, found = users_of(values), dict[Value, float]()
    for value in values:
        weights = [each for name, each in value.state.items() if not name.startswith("running")]
        if weights and not any(each.learns for each in weights):
            found[value] = 0
        elif value.name in ("Gain", "Bias"):
            found[value] = _VECTOR  # A block has as many of these as matrices.
        elif value.name == SUM:
            stream, end = sorted(value.inputs, key=lambda each: each.serial)
            while len(end.inputs) == len(users[end]) == 1 and "out" not in end.arguments:
                end = end.inputs[0]
            if "out" in end.arguments and end not in found and _reads(end, stream):
                # It starts small, and has the furthest to go. A narrowing one drops more, too.
                narrowing = max(end.inputs[0].type.channels / end.type.channels, 1)
                found[end] = round(_BRANCH_END * math.sqrt(narrowing)) + ("bias" in end.state)
    return found


def _reads(value: Value, stream: Value) -> bool:
    seen, waiting = {value}, [value]
    while waiting:
        new = {x for x in waiting.pop().inputs if x.serial >= stream.serial} - seen
        seen |= new
        waiting += new
    return stream in seen
