"""The elaborated model: every number known, every shape inferred, and repeats still rolled."""

import math
from collections.abc import Iterable, Iterator
from fractions import Fraction
from functools import cached_property
from typing import Any, Self

from pydantic import ConfigDict, SkipValidation

from modspec.diagnostics import Span
from modspec.formulas import Formula
from modspec.primitives.base import Atom, AtomWeight, Layer, Primitive
from modspec.shapes import Frozen, Shape, TensorType


class Node(Frozen):
    model_config = ConfigDict(arbitrary_types_allowed=True)

    span: Span
    input: Shape
    output: Shape
    parts: tuple["Node", ...] = ()

    def counted_parts(self) -> Iterator[tuple[int, "Node"]]:
        """Each part, with the number of copies that it stands for."""
        return ((1, part) for part in self.parts)

    @cached_property
    def mass(self) -> float:
        return self._mass_of_parts

    @cached_property
    def _mass_of_parts(self) -> float:
        return sum(copies * part.mass for copies, part in self.counted_parts())

    @cached_property
    def mass_factor(self) -> float:
        """What it multiplies the masses inside it by."""
        return self.mass / self._mass_of_parts if self._mass_of_parts else 0.0

    @cached_property
    def weight_count(self) -> int:
        """The numbers in the weights that it owns: frozen ones too, but not shared ones."""
        return sum(copies * part.weight_count for copies, part in self.counted_parts())

    @cached_property
    def has_layers(self) -> bool:
        """Whether it owns weights or buffers, and so needs a place in the `state_dict`."""
        return any(part.has_layers for part in self.parts)

    @cached_property
    def unrolled_parts(self) -> int:
        return 1 + sum(copies * part.unrolled_parts for copies, part in self.counted_parts())

    @cached_property
    def repeat_depth(self) -> int:
        return isinstance(self, Repeat) + max((part.repeat_depth for part in self.parts), default=0)

    @cached_property
    def recursions(self) -> frozenset[str]:
        """Those that it is, or holds, a level of."""
        own = {self.recursion} if isinstance(self, Call) and self.recursion else ()
        return frozenset(own).union(*(part.recursions for part in self.parts))

    @cached_property
    def needs(self) -> tuple["Read | Shared", ...]:
        """The first mention of each value and shared part that comes from outside."""
        return _distinct(need for part in self.parts for need in part.needs)

    def with_parts(self, parts: Iterable["Node"], **changes: Any) -> Self:
        """A copy, without what was cached about the old parts."""
        fields = {name: getattr(self, name) for name in type(self).model_fields}
        return self.model_validate(fields | {"parts": tuple(parts)} | changes)

    def walk(self) -> Iterator["Node"]:
        pending: list[Node] = [self]
        while pending:
            yield (node := pending.pop())
            pending += reversed(node.parts)


def _distinct(needs: Iterable["Read | Shared"]) -> tuple["Read | Shared", ...]:
    first: dict[str, Read | Shared] = {}
    for need in needs:
        first.setdefault(need.name, need)
    return tuple(first.values())


class Read(Node):
    """An input of the model, or the value of a `Let`. It ignores what it is fed."""

    name: str
    """A local value's has `#` and a number after it, to tell it from others of that name."""
    is_optional: bool = False
    """Whether it is a mask that only some uses of a shared part have."""

    @cached_property
    def needs(self) -> tuple["Read | Shared", ...]:
        return (self,)


class Apply(Node):
    primitive: Primitive
    mask: Read | None = None
    """Its input's padding, documents or experts. That changes no bound, so is not an input."""
    reals: SkipValidation[tuple[tuple[str, Fraction], ...]] = ()
    """The arguments that the primitive holds as floats, with their formulas."""

    @property
    def layer(self) -> Layer:
        assert isinstance(self.primitive, Layer)
        return self.primitive

    @property
    def mask_keyword(self) -> str:
        """What the runtime calls `mask`."""
        assert self.mask is not None
        return (
            "chosen" if self.mask.output[0].kind == "index" else self.mask.output[0].declared_kind
        )

    @cached_property
    def has_layers(self) -> bool:
        return isinstance(self.primitive, Layer)

    @cached_property
    def needs(self) -> tuple["Read | Shared", ...]:
        return (self.mask,) if self.mask else ()

    @cached_property
    def weights(self) -> tuple[AtomWeight, ...]:
        return self.primitive.weights(self.input[0]) if isinstance(self.primitive, Atom) else ()

    @cached_property
    def mass(self) -> float:
        return float(len(self.weights))

    @cached_property
    def weight_count(self) -> int:
        return sum(math.prod(weight.shape) for weight in self.weights)


class Series(Node):
    """Its parts in the order that data flows. With no parts, it is the identity."""


class Parallel(Node):
    """Its parts' outputs, as one flat tuple."""


class Sum(Node):
    """The sum of its parts' outputs."""


class Repeat(Node):
    """`counts[i]` copies of each `parts[i]` in turn. A copy that changes the shape stands alone."""

    counts: SkipValidation[tuple[int, ...]]

    @cached_property
    def mass(self) -> float:
        """One copy's, so that a deeper stack takes nothing from the weights around it."""
        return self._mass_of_parts / max(sum(self.counts), 1)

    def counted_parts(self) -> Iterator[tuple[int, Node]]:
        return zip(self.counts, self.parts, strict=True)

    def runs(self) -> Iterator[tuple[range, Node]]:
        """Each part, with the indices of its copies."""
        start = 0
        for copies, part in self.counted_parts():
            yield range(start, start + copies), part
            start += copies


def written_name(value_name: str) -> str:
    """A value's name as the spec has it."""
    return value_name.partition("#")[0]


class Let(Node):
    """Feeds both parts its input, and gives the second's output. That may read the first's."""

    name: str

    @cached_property
    def needs(self) -> tuple["Read | Shared", ...]:
        value, body = self.parts
        return _distinct([*value.needs, *(need for need in body.needs if need.name != self.name)])


class Wrapper(Node):
    """A node with one part."""

    @property
    def body(self) -> Node:
        return self.parts[0]


class Scaled(Wrapper):
    factor: SkipValidation[Fraction]


class Labelled(Wrapper):
    label: str


class Call(Wrapper):
    """One mention of a module, or of a module's argument."""

    name: str
    is_argument: bool = False
    recursion: str | None = None
    """If the module can call itself: the first name among the modules that call one another."""
    numbers: SkipValidation[tuple[Formula, ...]] = ()
    """Its arguments that are numbers, under their names."""
    words: tuple[str, ...] = ()
    """The modules that it is given, and the arguments that are true."""


class Copy(Wrapper):
    """A piece of one of a recursion's `count` like levels, which share one level's mass."""

    count: int
    pattern: tuple[str, ...]
    """The primitives that such a level applies."""
    offset: int
    """How many of those come before this piece."""

    @cached_property
    def mass(self) -> float:
        return self._mass_of_parts / self.count


class Shared(Wrapper):
    """One use of a shared part. Its weights belong to the model, under the label `name`."""

    name: str
    masks: tuple[tuple[str, Read | None], ...] = ()
    """What this use gives for each optional mask inside."""

    @cached_property
    def weight_count(self) -> int:
        return 0

    @cached_property
    def has_layers(self) -> bool:
        return False

    @cached_property
    def needs(self) -> tuple["Read | Shared", ...]:
        given = dict(self.masks)
        return (self, *_distinct(filter(None, (given.get(n.name, n) for n in self.body.needs))))


class WithBound(Wrapper):
    bound: float


class WithMass(Wrapper):
    total: float

    @cached_property
    def mass(self) -> float:
        return self.total


class WithSensitivity(Wrapper):
    sensitivity: float


class Model(Frozen):
    name: str
    span: Span
    params: SkipValidation[tuple[tuple[str, bool | Fraction], ...]]
    inputs: tuple[tuple[str, TensorType], ...]
    """The first is what `body` is fed."""
    body: Node

    @property
    def input(self) -> TensorType:
        return self.inputs[0][1]

    @property
    def shared(self) -> list[Shared]:
        """The first use of each shared part."""
        return [need for need in self.body.needs if isinstance(need, Shared)]

    @property
    def weight_count(self) -> int:
        return self.body.weight_count + sum(use.body.weight_count for use in self.shared)
