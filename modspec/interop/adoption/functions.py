"""What the planner is told of the operations that an observed module has and the language lacks."""

import math
from collections.abc import Sequence
from typing import ClassVar

from modspec.primitives.base import Constants, Function, Operand, Response, Treatment, Typical

# The planner asks only whether there is a curvature, which an unbounded one says.
_NONLINEAR = None


class Opaque(Function):
    """Any operation, assumed to keep the size of its largest input and to pass on changes."""

    def certified(self, inputs: Sequence[Operand]) -> Constants:
        return Constants(max(x.size for x in inputs), (1.0,) * len(inputs))


class Curve(Function):
    """A function of each entry, with constants that were measured on a grid."""

    slope: float
    gain: float = 1.0
    offset: float = 0.0
    """With `gain`: the magnitude at x is at most `offset + gain·|x|`."""
    ceilings: tuple[float, ...] = (1.0,)
    """The largest magnitude within each multiple of `spacing` of zero. The last holds beyond."""
    spacing: float = 1.0
    is_lipschitz: bool = True
    """If not, the slope is that on inputs of size 1, and larger inputs count as of that size."""

    def certified(self, inputs: Sequence[Operand]) -> Constants:
        size = inputs[0].size
        slope = self.slope if self.is_lipschitz else self.slope / max(size, 1.0)
        ceiling = self.ceilings[int(min(size / self.spacing + 1, len(self.ceilings) - 1))]
        return Constants(min(self.offset + self.gain * size, ceiling), (slope,), _NONLINEAR)


class Probabilities(Function):
    """A softmax. Its size is the sum of a row, and its slope that which `Attend` usually meets."""

    def certified(self, inputs: Sequence[Operand]) -> Constants:
        return Constants(1.0, (1 / 2,), _NONLINEAR)


class Contraction(Function):
    """A matrix product of two activations, each of whose entries is a sum of so many `terms`."""

    positions: ClassVar[Treatment] = "mixed"
    terms: int

    def certified(self, inputs: Sequence[Operand]) -> Constants:
        a, b = (x.size for x in inputs)
        return Constants(
            a and b and self.terms * a * b, (self.terms * b, self.terms * a), _NONLINEAR
        )

    def typical(self, inputs: Sequence[Typical]) -> Response:
        a, b = (x.size for x in inputs)
        root = math.sqrt(self.terms)
        return Response(root * a * b, (root * b, root * a))


class Selection(Function):
    """One of `count` reads of different positions of a tensor, as experts and time steps make.

    A size is the largest at any position, so their effects do not add up.
    """

    count: int

    def certified(self, inputs: Sequence[Operand]) -> Constants:
        return Constants(inputs[0].size, (1 / self.count,))
