"""Layers that carry a state through time."""

import math
from collections.abc import Sequence
from typing import ClassVar

from modspec.primitives.base import (
    ROW_RMS,
    Atom,
    AtomWeight,
    Bond,
    Constants,
    Count,
    Decoding,
    Flag,
    Misfit,
    Norm,
    Operand,
    Primitive,
    Response,
    Treatment,
    Typical,
    time_axes,
)
from modspec.shapes import Kind, Shape, TensorType


class Recurrence(Primitive):
    positions: ClassVar[Treatment] = "masked"
    kinds: ClassVar[tuple[Kind, ...]] = ("float",)
    reads_the_past = True

    def decoding(self, inputs: Shape, axis: str) -> Decoding:
        return "cached" if inputs[0].axes[-2] == axis else "local"

    def takes_documents(self, inputs: Shape) -> bool:
        return True


class Scan(Recurrence, Bond):
    """A gated linear recurrence on a pair (v, z): h ← a·h + (1 - a)·v at each time, from h = 0,
    with a = sigmoid(z). It is the core of minGRU (arXiv 2410.01201), HGRN and Griffin."""

    arity = 2

    def output(self, inputs: Shape) -> TensorType:
        time_axes(inputs[0])
        if inputs[0] != inputs[1]:
            raise Misfit("needs values and gates of one shape", "make both equally wide")
        return inputs[0]

    def certified(self, inputs: Sequence[Operand]) -> Constants:
        # Each channel is an average over time, and may hold on to that channel's largest value.
        root, size = math.sqrt(inputs[0].type.channels), inputs[0].size
        by_gates = size * (2 * root * root)
        # The weights of that average are a softmax of sums of many gates, so only the first
        # derivative is bounded at every length.
        return Constants(size * root, (root, by_gates), curvature=None)

    def nominal(self, inputs: Sequence[Operand]) -> Constants:
        size = inputs[0].size
        return Constants(size, (1.0, size), curvature=None)

    def assumptions(self, inputs: Sequence[Operand]) -> tuple[str, ...]:
        return ("the channels of `Scan` do not each hold on to their own largest value",)

    def typical(self, inputs: Sequence[Typical]) -> Response:
        # An even gate leaves 1/√3 of unrelated values. Large logits make most gates flat.
        v, z = inputs[:2]
        gain = 1 / math.sqrt(3)
        return Response(
            gain * v.size, (gain, gain * v.size / 2 / math.sqrt(1 + z.size)), v.negative
        )

    def is_splittable(self, inputs: Shape) -> bool:
        return True

    def emit(self, inputs: Shape, arguments: Sequence[str]) -> str:
        return f"scan({', '.join(arguments)})"


class GRU(Recurrence, Atom):
    """torch's gated recurrent unit, which gives its state of `width` channels at each time. Each of
    the three gates' matrices has a norm of its own."""

    is_recurrent = True
    width: Count
    bias: Flag = True

    def output(self, inputs: Shape) -> TensorType:
        if len(time_axes(inputs[0])) > 1:
            raise Misfit("takes one axis besides the channels", "feed it `float[?time, channels]`")
        return inputs[0].with_channels(self.width)

    def weights(self, input: TensorType) -> tuple[AtomWeight, ...]:
        gates, rows = Norm(kind="Spectral", slices=3), 3 * self.width
        biases = (AtomWeight(f"bias_{to}_l0", (rows,), ROW_RMS, "adds") for to in ("ih", "hh"))
        return (
            AtomWeight("weight_ih_l0", (rows, input.channels), gates),
            AtomWeight("weight_hh_l0", (rows, self.width), gates, "recurs"),
            *(biases if self.bias else ()),
        )

    def random_gain(self, input: TensorType) -> float:
        return math.sqrt(min(self.width / input.channels, 1) / 3)

    def multiply_adds(self, inputs: Shape, length: int) -> int:
        return inputs[0].positions(length) * 3 * self.width * (inputs[0].channels + self.width)

    def build(self, input: TensorType) -> str:
        return f"GRU({input.channels}, {self.width}{self.keywords('bias')})"
