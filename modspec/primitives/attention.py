"""Attention, and the rotation that tells it about positions."""

from collections.abc import Sequence

from modspec.primitives.base import Bond, Constants, Flag, Misfit, Positive
from modspec.primitives.reshaping import time_axes
from modspec.shapes import Shape, TensorType

_ROPE_BASE = 10000.0


class Rope(Bond):
    """Rotary positions: turns channels i and i + d/2 by time · base^(-2i/d) radians."""

    kinds = ("float",)
    base: Positive = _ROPE_BASE

    def output(self, inputs: Shape) -> TensorType:
        time_axes(inputs[0])
        if inputs[0].channels % 2:
            raise Misfit("turns channels in pairs", "feed it an even number of channels")
        return inputs[0]

    def true(self, inputs: Shape, sizes: Sequence[float]) -> Constants:
        return Constants(sizes[0], (1.0,))

    def emit(self, inputs: Shape, arguments: Sequence[str]) -> str:
        base = "" if self.base == _ROPE_BASE else f", base={self.base!r}"
        return f"rope({arguments[0]}{base})"


class Attend(Bond):
    """Softmax attention on a tuple (q, k, v), with logits scale · q·k / d."""

    arity = 3
    kinds = ("float",)
    causal: Flag = False
    scale: Positive = 1.0

    def output(self, inputs: Shape) -> TensorType:
        q, k, v = inputs
        time_axes(q)
        if q != k or v != q.with_channels(v.channels):
            raise Misfit(
                "needs q and k of one shape, and a v that differs at most in its channels",
                "give all three the same `Heads`, and q and k the same width",
            )
        return v

    def true(self, inputs: Shape, sizes: Sequence[float]) -> Constants:
        q, k, v = sizes
        return Constants(v, (self.scale * v * k, self.scale * v * q, 1.0))

    def nominal(self, inputs: Shape, sizes: Sequence[float]) -> Constants:
        at_least_one = [max(size, 1.0) for size in sizes]
        return Constants(sizes[2], self.true(inputs, at_least_one).sensitivities)

    def emit(self, inputs: Shape, arguments: Sequence[str]) -> str:
        causal = ", is_causal=True" if self.causal else ""
        scale = f"{self.scale!r} / {inputs[0].channels}".replace(".0 /", " /")
        return f"F.scaled_dot_product_attention({', '.join(arguments)}{causal}, scale={scale})"
