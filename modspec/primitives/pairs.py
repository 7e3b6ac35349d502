"""Products of two activations. What belongs to a pair of positions has both their axes."""

import math
from collections.abc import Sequence
from typing import ClassVar

from modspec.primitives.base import (
    Bond,
    Constants,
    Decoding,
    Flag,
    Misfit,
    Operand,
    Response,
    Typical,
)
from modspec.shapes import Kind, Shape, TensorType

_BILINEAR = ((0, 1), (1, 0))


class _Pairwise(Bond):
    arity = 2
    kinds: ClassVar[tuple[Kind, ...]] = ("float",)

    def decoding(self, inputs: Shape, axis: str) -> Decoding:
        return "acausal"

    suits_experts = False


class Dot(_Pairwise):
    """The mean product of the channels of a pair (a, b). Two sequences give `float[n, m, 1]`, for
    each pair of their positions. Two vectors give `float[1]`, or with `across_batch = true` one for
    each b of the batch: the logits of a contrastive loss."""

    mixes_channels = True
    across_batch: Flag = False

    def output(self, inputs: Shape) -> TensorType:
        a, b = inputs
        if a.channels != b.channels or len(a.axes) != len(b.axes) or len(a.axes) > 2:
            fix = "feed it two of `float[channels]`, or two of `float[?time, channels]`"
            raise Misfit("needs two vectors, or two sequences, of one width", fix)
        if self.across_batch and len(a.axes) > 1:
            raise Misfit("compares only vectors across the batch", "put `Mean` or `Select` on each")
        leading = ("examples",) if self.across_batch else (*a.axes[:-1], *b.axes[:-1])
        return TensorType(kind="float", axes=(*leading, 1))

    def position_sources(self, inputs: Shape, output: TensorType) -> Sequence[int]:
        return () if self.across_batch else (1,)

    def multiply_adds(self, inputs: Shape, length: int) -> int:
        return self.output(inputs).positions(length) * inputs[0].channels

    def certified(self, inputs: Sequence[Operand]) -> Constants:
        a, b = inputs[0].size, inputs[1].size
        return Constants(a and b and a * b, (b, a), _BILINEAR)

    def typical(self, inputs: Sequence[Typical]) -> Response:
        a, b = inputs
        # Unrelated vectors have a mean product of 1/√d times their sizes. Training lines them up.
        share = min(math.hypot(1 / math.sqrt(a.type.channels), max(a.learned, b.learned)), 1)
        return Response(a.size * b.size * share, (b.size, a.size))

    def emit(self, inputs: Shape, arguments: Sequence[str]) -> str:
        if len(inputs[0].axes) == 1 and not self.across_batch:
            return f"torch.mul({', '.join(arguments)}).mean(-1, keepdim=True)"
        return f"similarity({', '.join(arguments)})"


class Mix(_Pairwise):
    """Passes messages along a graph. For a pair (values, edges), with `float[m, channels]` and
    `mask[n, m]`, it gives each of the n the mean of the values that it has an edge to, or 0. With
    weights of `float[n, m, 1]` it gives their weighted sum."""

    kinds = ("float", "mask")

    is_trusted = True

    def operand_count(self, inputs: Shape) -> int:
        return 1 if inputs[1].kind == "mask" else 2

    def output(self, inputs: Shape) -> TensorType:
        values, edges = inputs
        pair = edges.axes[:-1] if edges.kind == "float" and edges.channels == 1 else edges.axes
        is_edges = edges.kind == "mask" or pair != edges.axes
        if values.kind != "float" or not is_edges or len(pair) != 2 or values.axes[:-1] != pair[1:]:
            fix = "feed it `float[?m, channels]`, and then `mask[?n, ?m]` or `float[?n, ?m, 1]`"
            raise Misfit("needs values, and an edge or a weight for each pair", fix)
        return TensorType(kind="float", axes=(pair[0], values.channels))

    def multiply_adds(self, inputs: Shape, length: int) -> int:
        return self.output(inputs).positions(length) * math.prod(
            length if isinstance(axis, str) else axis for axis in inputs[0].axes
        )

    def certified(self, inputs: Sequence[Operand]) -> Constants:
        values, edges = inputs
        if edges.type.kind == "mask":
            return Constants(values.size, (1.0,))
        a, b = values.size, edges.size
        return Constants(a and b and a * b, (b, a), _BILINEAR)

    def assumptions(self, inputs: Sequence[Operand]) -> tuple[str, ...]:
        if inputs[1].type.kind == "mask":
            return ()
        return ("a row of the weights of `Mix`, or of a change in them, sums to its size or less",)

    def emit(self, inputs: Shape, arguments: Sequence[str]) -> str:
        return f"mix({', '.join(arguments)})"
