"""Bonds that apply one function to every entry."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from modspec.primitives.base import Bond, Constants, Flag
from modspec.shapes import Shape


class Elementwise(Bond):
    @property
    @abstractmethod
    def slope(self) -> float:
        """The largest that the derivative gets, rounded up."""

    @property
    @abstractmethod
    def call(self) -> str:
        """The Python call, with `{}` for the input."""

    def size(self, input_size: float) -> float:
        """The default suits a function that never exceeds its input in magnitude."""
        return input_size

    def true(self, inputs: Shape, sizes: Sequence[float]) -> Constants:
        return Constants(self.size(sizes[0]), (self.slope,))

    def emit(self, inputs: Shape, arguments: Sequence[str]) -> str:
        return self.call.format(*arguments)


class ReLU(Elementwise):
    """max(x, 0)."""

    slope: ClassVar[float] = 1.0
    call: ClassVar[str] = "F.relu({})"


class Abs(Elementwise):
    """The absolute value."""

    slope: ClassVar[float] = 1.0
    call: ClassVar[str] = "torch.abs({})"


class GELU(Elementwise):
    """x·Φ(x), or with `tanh = true` its usual approximation."""

    tanh: Flag = False

    @property
    def slope(self) -> float:
        return 1.128994 if self.tanh else 1.128905

    @property
    def call(self) -> str:
        return 'F.gelu({}, approximate="tanh")' if self.tanh else "F.gelu({})"


class SiLU(Elementwise):
    """x·sigmoid(x)."""

    slope: ClassVar[float] = 1.09984
    call: ClassVar[str] = "F.silu({})"


class Tanh(Elementwise):
    """The hyperbolic tangent."""

    slope: ClassVar[float] = 1.0
    call: ClassVar[str] = "torch.tanh({})"

    def size(self, input_size: float) -> float:
        return math.tanh(input_size)


class Sigmoid(Elementwise):
    """1 / (1 + exp(-x))."""

    slope: ClassVar[float] = 0.25
    call: ClassVar[str] = "torch.sigmoid({})"

    def size(self, input_size: float) -> float:
        return 1 / (1 + math.exp(-input_size))
