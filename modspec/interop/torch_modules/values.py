"""The graph of primitives that a module is translated into."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from pydantic import ValidationError
from torch import Tensor

from modspec.interop.torch_modules.inputs import BATCH, Input
from modspec.interop.torch_modules.operations import Unmatched
from modspec.interop.torch_modules.tracing import Stored
from modspec.primitives import PRIMITIVES
from modspec.primitives.base import Misfit
from modspec.shapes import TensorType

# What a value may be besides a primitive.
SUM, SCALE, OFFSET, INPUT = "+", "*", "number +", "input"
UNEMBED, EXPERTS, DISPATCH = "Unembed", "Experts", "dispatch"

_serial = itertools.count()


class Call(NamedTuple):
    """One call of a torch module."""

    key: str
    path: str
    kind: str
    """The full name of its class."""


Scope = tuple[Call, ...]


@dataclass(eq=False)
class Value:
    name: str
    inputs: list["Value"]
    type: TensorType
    scope: Scope = ()
    arguments: dict[str, Any] = field(default_factory=dict)
    state: dict[str, Stored] = field(default_factory=dict)
    """What its layer holds, by the names that the generated layer has."""
    label: str | None = None
    """If its weight's own name will not do."""
    source: Input | None = None
    serial: float = field(default_factory=lambda: next(_serial))
    """Larger than those of its inputs."""

    @property
    def shape(self) -> tuple[int, ...]:
        return (BATCH, *map(int, self.type.axes))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def numbered(self) -> Tensor:
        return torch.arange(self.size).view(self.shape)

    @property
    def is_uniform(self) -> bool:
        """Whether it is the same for every example."""
        if self.name == INPUT or len(self.inputs) > 1:
            return False
        return self.name == "Parameter" or self.inputs[0].is_uniform


def applied(
    name: str,
    inputs: Sequence[Value],
    scope: Scope,
    state: Mapping[str, Stored] | None = None,
    **arguments: Any,
) -> Value:
    """A primitive on these inputs, by its own shape rule. Raises `Unmatched`."""
    kind, types = PRIMITIVES[name], tuple(each.type for each in inputs)
    try:
        primitive = kind.model_validate({k: v for k, v in arguments.items() if k != "mask"})
        if any(each.kind not in kind.kinds for each in types):
            raise Misfit(f"does not take {types[0]}", "")
        output = primitive.output(types)
    except Misfit as misfit:
        raise Unmatched(f"`{name}` {misfit.problem}") from None
    except ValidationError as invalid:
        argument = invalid.errors()[0]["loc"][0]
        raise Unmatched(f"`{name}` cannot have {argument} = {arguments[str(argument)]}") from None
    return Value(name, list(inputs), output, scope, arguments, dict(state or {}))


def ancestry(outputs: Sequence[Value]) -> list[Value]:
    """These and all that they come from, each after its inputs."""
    found, waiting = set(outputs), list(outputs)
    while waiting:
        new = set(waiting.pop().inputs) - found
        found |= new
        waiting += new
    return sorted(found, key=lambda value: value.serial)


def users_of(values: Sequence[Value]) -> dict[Value, list[Value]]:
    users: dict[Value, list[Value]] = {value: [] for value in values}
    for value in values:
        for each in dict.fromkeys(value.inputs):
            users[each].append(value)
    return users


def downstream(value: Value, users: Mapping[Value, list[Value]]) -> Iterator[tuple[Value, Value]]:
    """Each step, from and to, for as long as there is only one way on."""
    while len(users[value]) == 1:
        yield value, (value := users[value][0])
