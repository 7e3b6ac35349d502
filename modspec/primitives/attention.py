"""Attention, and the rotation that tells it about positions."""

import math
from collections.abc import Sequence

from modspec.primitives.base import (
    Bond,
    Constants,
    Decoding,
    Flag,
    Misfit,
    Natural,
    Operand,
    Positive,
    Response,
    Typical,
    require_mask,
    time_axes,
)
from modspec.shapes import Shape, TensorType

# What is left of unrelated values when a query shares its attention among four of them.
_AVERAGING = 1 / 2


class Rope(Bond):
    """Rotary positions: turns channels i and i + d/2 by time · base^(-2i/d) radians."""

    mixes_channels = True
    positions = "masked"
    kinds = ("float",)
    base: Positive = 10000.0

    def output(self, inputs: Shape) -> TensorType:
        time_axes(inputs[0])
        if inputs[0].channels % 2:
            raise Misfit("turns channels in pairs", "feed it an even number of channels")
        return inputs[0]

    def decoding(self, inputs: Shape, axis: str) -> Decoding:
        return "cached" if inputs[0].axes[-2] == axis else "local"

    def true(self, inputs: Sequence[Operand]) -> Constants:
        return Constants(inputs[0].size, (1.0,))

    def typical(self, inputs: Sequence[Typical]) -> Response:
        return Response(inputs[0].size, (1.0,))

    def is_splittable(self, inputs: Shape) -> bool:
        return inputs[0].has_heads

    def emit(self, inputs: Shape, arguments: Sequence[str]) -> str:
        return f"rope({', '.join(arguments)}{self.keywords('base')})"


class Attend(Bond):
    """Softmax attention on a tuple (q, k, v), with logits scale · q·k / d. k and v may have fewer
    heads than q, and another length. A query sees the keys that `mask` keeps and, if `window` is
    not 0, that are fewer than `window` of those away."""

    mixes_channels = True
    positions = "masked"
    masked_operand = 1
    arity = 3
    kinds = ("float",)
    takes_mask = True
    attained = _AVERAGING
    causal: Flag = False
    scale: Positive = 1.0
    window: Natural = 0

    def output(self, inputs: Shape) -> TensorType:
        q, k, v, *masks = inputs
        (*outer, time), (*key_outer, key_time) = time_axes(q), time_axes(k)
        if q.has_heads and k.has_heads and int(outer[-1]) % int(key_outer[-1]) == 0:
            key_outer[-1] = outer[-1]
        if (outer, q.has_heads) != (key_outer, k.has_heads):
            fix = "give all three the same `Heads`, or q a multiple of the others'"
            raise Misfit("cannot match the heads of q to those of k", fix)
        if q.channels != k.channels or v != k.with_channels(v.channels):
            raise Misfit(
                "needs q and k of one width, and a v that differs from k at most in its width",
                "make q and k equally wide in each head, and take k and v from the same sequence",
            )
        if (self.causal or self.window) and time != key_time:
            fix = "remove `causal` and `window` from attention across two sequences"
            raise Misfit("can compare positions only within one sequence", fix)
        for mask in masks:
            require_mask(mask, key_time)
        return q.with_channels(v.channels)

    def decoding(self, inputs: Shape, axis: str) -> Decoding:
        if inputs[1].axes[-2] != axis:
            return "local"
        return "cached" if self.causal else "acausal"

    def multiply_adds(self, inputs: Shape, length: int) -> int:
        q, k, v = inputs[:3]
        keys = length if isinstance(k.axes[-2], str) else k.axes[-2]
        return q.positions(length) * keys * (k.channels + v.channels)

    def true(self, inputs: Sequence[Operand]) -> Constants:
        q, k, v = (x.size for x in inputs[:3])
        # A logit moves by by_q·|Δq| + by_k·|Δk|. The softmax's first and second derivatives are at
        # most 1 and 2, from the largest logit to the sum of the probabilities.
        by_q, by_k = self.scale * k, self.scale * q
        both = 2 * v * by_q * by_k + self.scale * v
        curvature = [
            [2 * v * by_q * by_q, both, by_q],
            [both, 2 * v * by_k * by_k, by_k],
            [by_q, by_k, 0],
        ]
        return Constants(v, (v * by_q, v * by_k, 1.0), curvature)

    def typical(self, inputs: Sequence[Typical]) -> Response:
        q, k, v = inputs[:3]
        # Unrelated vectors have a mean product of 1/√d times their sizes.
        unrelated = 1 / math.sqrt(q.type.channels)
        logits = self.scale * q.size * k.size * unrelated
        size = _AVERAGING * v.size
        # Once the logits spread, only about one query in `logits` is still undecided.
        slope = self.scale * size / math.sqrt(1 + logits)
        by_q, by_k = slope * k.size, slope * q.size
        gains = (unrelated * by_q, unrelated * by_k, _AVERAGING)
        return Response(size, gains, v.negative, (v.learned * by_q, v.learned * by_k, 0.0))

    def is_splittable(self, inputs: Shape) -> bool:
        return inputs[0].has_heads

    def emit(self, inputs: Shape, arguments: Sequence[str]) -> str:
        scale = f"{self.scale!r} / {inputs[0].channels}".replace(".0 /", " /")
        q, k = inputs[:2]
        group = int(q.axes[-3]) // int(k.axes[-3]) if q.has_heads else 1
        options = self.keywords("causal", "window") + (f", group={group}" if group > 1 else "")
        return f"attend({', '.join(arguments)}, scale={scale}{options})"
