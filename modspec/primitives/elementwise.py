"""Bonds that apply one function to every entry."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from modspec.primitives.base import (
    Bond,
    Constants,
    Flag,
    Operand,
    Positive,
    Probability,
    Response,
    Typical,
)
from modspec.primitives.gaussian import gaussian_response
from modspec.shapes import Shape

_TANH_CURVATURE = 0.769801
_LARGEST_EXPONENT, _LARGEST_NOMINAL = 700, 1e100


def _sigmoid(x: float) -> float:
    return (1 + math.tanh(x / 2)) / 2


class Elementwise(Bond):
    @property
    @abstractmethod
    def slope(self) -> float:
        """The largest that the derivative gets, rounded up."""

    @property
    @abstractmethod
    def curvature(self) -> float | None:
        """The same for the second derivative; None at a kink."""

    @property
    @abstractmethod
    def call(self) -> str:
        """The Python call, with `{}` for the input."""

    @abstractmethod
    def at(self, x: float) -> float:
        """The function itself."""

    def size(self, input_size: float) -> float:
        """The default suits a function that never exceeds its input in magnitude."""
        return input_size

    def certified(self, inputs: Sequence[Operand]) -> Constants:
        return self._constants(inputs[0], math.sqrt(inputs[0].type.channels))

    def nominal(self, inputs: Sequence[Operand]) -> Constants:
        return self._constants(inputs[0], 1.0)

    def typical(self, inputs: Sequence[Typical]) -> Response:
        found = gaussian_response(self.at, inputs[0].size, inputs[0].negative)
        # torch takes the slope at a kink to be 0.
        at_kink = self.curvature is None and not inputs[0].size
        return found._replace(gains=(0.0,)) if at_kink else found

    def _constants(self, x: Operand, peak_over_rms: float) -> Constants:
        curvature = None if self.curvature is None else [[peak_over_rms * self.curvature]]
        return Constants(self.size(x.size), (self.slope,), curvature, x.slices)

    def is_splittable(self, inputs: Shape) -> bool:
        return True

    def emit(self, inputs: Shape, arguments: Sequence[str]) -> str:
        return self.call.format(*arguments)


class ReLU(Elementwise):
    """max(x, 0)."""

    slope: ClassVar[float] = 1.0
    curvature: ClassVar[None] = None
    call: ClassVar[str] = "F.relu({})"

    def at(self, x: float) -> float:
        return max(x, 0.0)


class LeakyReLU(Elementwise):
    """max(x, leak·x)."""

    leak: Probability = 0.01
    slope: ClassVar[float] = 1.0
    curvature: ClassVar[None] = None

    @property
    def call(self) -> str:
        return f"F.leaky_relu({{}}, {self.leak!r})"

    def at(self, x: float) -> float:
        return max(x, self.leak * x)


class ELU(Elementwise):
    """x where that is above 0, and else exp(x) - 1."""

    slope: ClassVar[float] = 1.0
    curvature: ClassVar[float] = 1.0
    call: ClassVar[str] = "F.elu({})"

    def at(self, x: float) -> float:
        return x if x > 0 else math.expm1(x)


class Mish(Elementwise):
    """x·tanh(log(1 + exp(x)))."""

    slope: ClassVar[float] = 1.088499
    curvature: ClassVar[float] = 0.644205
    call: ClassVar[str] = "F.mish({})"

    def at(self, x: float) -> float:
        return x * math.tanh(math.log1p(_exp(x)))


class Abs(Elementwise):
    """The absolute value."""

    slope: ClassVar[float] = 1.0
    curvature: ClassVar[None] = None
    call: ClassVar[str] = "torch.abs({})"

    def at(self, x: float) -> float:
        return abs(x)


class GELU(Elementwise):
    """x·Φ(x), or with `tanh = true` its usual approximation."""

    tanh: Flag = False
    curvature: ClassVar[float] = 0.797885

    @property
    def slope(self) -> float:
        return 1.128994 if self.tanh else 1.128905

    @property
    def call(self) -> str:
        return 'F.gelu({}, approximate="tanh")' if self.tanh else "F.gelu({})"

    def at(self, x: float) -> float:
        return x * math.erfc(-x / math.sqrt(2)) / 2


class SiLU(Elementwise):
    """x·sigmoid(x)."""

    slope: ClassVar[float] = 1.09984
    curvature: ClassVar[float] = 0.5
    call: ClassVar[str] = "F.silu({})"

    def at(self, x: float) -> float:
        return x * _sigmoid(x)


class Tanh(Elementwise):
    """The hyperbolic tangent."""

    slope: ClassVar[float] = 1.0
    curvature: ClassVar[float] = _TANH_CURVATURE
    call: ClassVar[str] = "torch.tanh({})"

    def at(self, x: float) -> float:
        return math.tanh(x)

    def size(self, input_size: float) -> float:
        return math.tanh(input_size) if input_size > 1e-9 else input_size


class Softcap(Elementwise):
    """cap·tanh(x / cap)."""

    cap: Positive
    slope: ClassVar[float] = 1.0

    @property
    def curvature(self) -> float:
        return _TANH_CURVATURE / self.cap

    @property
    def call(self) -> str:
        return f"softcap({{}}, {self.cap!r})"

    def at(self, x: float) -> float:
        return self.cap * math.tanh(x / self.cap)

    def size(self, input_size: float) -> float:
        return self.cap * Tanh().size(input_size * (1 / self.cap))


class Sigmoid(Elementwise):
    """1 / (1 + exp(-x))."""

    slope: ClassVar[float] = 0.25
    curvature: ClassVar[float] = 0.096226
    call: ClassVar[str] = "torch.sigmoid({})"

    def at(self, x: float) -> float:
        return _sigmoid(x)

    def size(self, input_size: float) -> float:
        return 1 / (1 + math.exp(-input_size))


class Sin(Elementwise):
    """The sine."""

    slope: ClassVar[float] = 1.0
    curvature: ClassVar[float] = 1.0
    call: ClassVar[str] = "torch.sin({})"

    def at(self, x: float) -> float:
        return math.sin(x)

    def size(self, input_size: float) -> float:
        return min(input_size, 1.0)

    def typical(self, inputs: Sequence[Typical]) -> Response:
        # A quadrature would miss the turns of a large input.
        mean_cosine = math.expm1(-2 * inputs[0].size ** 2)
        return Response(math.sqrt(-mean_cosine / 2), (math.sqrt(1 + mean_cosine / 2),))


class Exp(Bond):
    """The exponential."""

    def certified(self, inputs: Sequence[Operand]) -> Constants:
        root = math.sqrt(inputs[0].type.channels)
        peak = _exp(root * inputs[0].size)
        return Constants(peak, (peak,), [[root * peak]])

    def nominal(self, inputs: Sequence[Operand]) -> Constants:
        peak = min(_exp(inputs[0].size), _LARGEST_NOMINAL)
        return Constants(peak, (peak,), [[peak]])

    def typical(self, inputs: Sequence[Typical]) -> Response:
        size = min(_exp(inputs[0].size), _LARGEST_NOMINAL)
        return Response(size, (size,), negative=0.0)

    def assumptions(self, inputs: Sequence[Operand]) -> tuple[str, ...]:
        return ("no channel dominates the input of `Exp`",) * (inputs[0].type.channels > 1)

    def is_splittable(self, inputs: Shape) -> bool:
        return True

    def emit(self, inputs: Shape, arguments: Sequence[str]) -> str:
        return f"torch.exp({arguments[0]})"


def _exp(x: float) -> float:
    return math.exp(x) if x < _LARGEST_EXPONENT else math.inf


class Offset(Bond):
    """Adds a number. A spec writes it as `1 + part`."""

    is_public = False
    operator = "+"
    value: float

    def certified(self, inputs: Sequence[Operand]) -> Constants:
        return Constants(inputs[0].size + abs(self.value), (1.0,), slices=inputs[0].slices)

    def typical(self, inputs: Sequence[Typical]) -> Response:
        x = inputs[0]
        size = math.hypot(x.size, self.value)
        below = x.negative * x.size**2 + (self.value < 0) * self.value**2
        return Response(size, (1.0,), below / size**2 if size else 0.5)

    def is_splittable(self, inputs: Shape) -> bool:
        return True

    def emit(self, inputs: Shape, arguments: Sequence[str]) -> str:
        return f"{self.value!r} + {arguments[0]}"


class Step(Elementwise):
    """1 where x > 0, and else 0. It has no Lipschitz constant, so the check rejects it."""

    slope: ClassVar[float] = math.inf
    curvature: ClassVar[None] = None
    call: ClassVar[str] = "F.relu(torch.sign({}))"

    def at(self, x: float) -> float:
        return float(x > 0)

    def size(self, input_size: float) -> float:
        return 1.0


class SquaredReLU(Bond):
    """max(x, 0)²."""

    def certified(self, inputs: Sequence[Operand]) -> Constants:
        root, size = math.sqrt(inputs[0].type.channels), inputs[0].size
        return Constants(root * size * size, (2 * root * size,), [[2 * root]])

    def nominal(self, inputs: Sequence[Operand]) -> Constants:
        size = inputs[0].size
        return Constants(size * size, (2 * size,), [[2.0]])

    def typical(self, inputs: Sequence[Typical]) -> Response:
        size, positive = inputs[0].size, math.sqrt(1 - inputs[0].negative)
        return Response(math.sqrt(3) * positive * size * size, (2 * positive * size,), negative=0.0)

    def assumptions(self, inputs: Sequence[Operand]) -> tuple[str, ...]:
        return ("no channel dominates the input of `SquaredReLU`",)

    def is_splittable(self, inputs: Shape) -> bool:
        return True

    def emit(self, inputs: Shape, arguments: Sequence[str]) -> str:
        return f"F.relu({arguments[0]}).square()"


class Dropout(Bond):
    """In training, zeroes each entry with probability `p`, and divides the rest by 1 - p."""

    p: Probability

    def certified(self, inputs: Sequence[Operand]) -> Constants:
        gain = 1 / (1 - self.p)
        return Constants(gain * inputs[0].size, (gain,), slices=inputs[0].slices)

    def nominal(self, inputs: Sequence[Operand]) -> Constants:
        return Constants(inputs[0].size, (1.0,), slices=inputs[0].slices)

    def assumptions(self, inputs: Sequence[Operand]) -> tuple[str, ...]:
        return ("`Dropout` is off, as it is in evaluation",) if self.p else ()

    def is_splittable(self, inputs: Shape) -> bool:
        return True

    def emit(self, inputs: Shape, arguments: Sequence[str]) -> str:
        return f"F.dropout({arguments[0]}, {self.p!r}, self.training)"
