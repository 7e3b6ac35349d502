"""The elaborated model: every number known, every shape inferred, and repeats still rolled."""

import math
from collections.abc import Iterator
from fractions import Fraction
from functools import cached_property

from modspec.diagnostics import Span
from modspec.primitives.base import Atom, AtomWeight, Primitive
from modspec.shapes import Frozen, Shape, TensorType


class Node(Frozen):
    span: Span
    input: Shape
    output: Shape
    parts: tuple["Node", ...] = ()

    def counted_parts(self) -> Iterator[tuple[int, "Node"]]:
        """Each part, with the number of copies that it stands for."""
        return ((1, part) for part in self.parts)

    @cached_property
    def mass(self) -> float:
        return sum(copies * part.mass for copies, part in self.counted_parts())

    @cached_property
    def weight_count(self) -> int:
        """The numbers in all the weights inside, frozen ones too."""
        return sum(copies * part.weight_count for copies, part in self.counted_parts())

    @cached_property
    def unrolled_parts(self) -> int:
        return 1 + sum(copies * part.unrolled_parts for copies, part in self.counted_parts())

    @cached_property
    def repeat_depth(self) -> int:
        return isinstance(self, Repeat) + max((part.repeat_depth for part in self.parts), default=0)


class Apply(Node):
    primitive: Primitive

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

    counts: tuple[int, ...]

    def counted_parts(self) -> Iterator[tuple[int, Node]]:
        return zip(self.counts, self.parts, strict=True)

    def runs(self) -> Iterator[tuple[range, Node]]:
        """Each part, with the indices of its copies."""
        start = 0
        for copies, part in self.counted_parts():
            yield range(start, start + copies), part
            start += copies


class Wrapper(Node):
    """A node with one part."""

    @property
    def body(self) -> Node:
        return self.parts[0]


class Scaled(Wrapper):
    factor: Fraction


class Labelled(Wrapper):
    label: str


class Call(Wrapper):
    """One mention of a module, or of a module's argument."""

    name: str
    is_argument: bool = False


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
    params: tuple[tuple[str, bool | Fraction], ...]
    input_name: str
    input: TensorType
    body: Node
