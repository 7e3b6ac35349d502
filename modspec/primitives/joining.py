"""Bonds that make one tensor of several."""

import math
from collections.abc import Sequence

from modspec.primitives.base import Bond, Constants, Decoding, Misfit, Operand, Response, Typical
from modspec.shapes import Shape, TensorType


class Multiply(Bond):
    """The elementwise product of a pair. `a * b` is short for `(a, b) >> Multiply`."""

    arity = 2
    operator = "*"

    def output(self, inputs: Shape) -> TensorType:
        if inputs[0] != inputs[1]:
            raise Misfit(
                "needs two tensors of one shape",
                "make both equal, or write `Broadcast(…)` around the smaller",
            )
        return inputs[0]

    def certified(self, inputs: Sequence[Operand]) -> Constants:
        root, a, b = math.sqrt(inputs[0].type.channels), inputs[0].size, inputs[1].size
        return Constants(root * a * b, (root * b, root * a), [[0, root], [root, 0]])

    def nominal(self, inputs: Sequence[Operand]) -> Constants:
        a, b = inputs[0].size, inputs[1].size
        return Constants(a and b and a * b, (b, a), [[0, 1], [1, 0]])

    def typical(self, inputs: Sequence[Typical]) -> Response:
        a, b = (x.negative for x in inputs)
        return super().typical(inputs)._replace(negative=a * (1 - b) + b * (1 - a))

    def assumptions(self, inputs: Sequence[Operand]) -> tuple[str, ...]:
        return ("no channel dominates the factors of a product",)

    def is_splittable(self, inputs: Shape) -> bool:
        return True

    def emit(self, inputs: Shape, arguments: Sequence[str]) -> str:
        return " * ".join(arguments)


class Concat(Bond):
    """Joins a tuple along the channels."""

    mixes_channels = True
    arity = None

    def output(self, inputs: Shape) -> TensorType:
        if len({x.with_channels(1) for x in inputs}) > 1:
            raise Misfit("needs tensors that differ only in their channels", "make the rest equal")
        return inputs[0].with_channels(sum(x.channels for x in inputs))

    def certified(self, inputs: Sequence[Operand]) -> Constants:
        channels = sum(x.type.channels for x in inputs)
        shares = [x.type.channels / channels for x in inputs]
        square = sum(share * x.size * x.size for share, x in zip(shares, inputs, strict=True))
        return Constants(square**0.5, tuple(map(math.sqrt, shares)))

    def typical(self, inputs: Sequence[Typical]) -> Response:
        # A gradient is spread over all the channels, and each input meets only its own.
        found = super().typical(inputs)
        return found._replace(gains=tuple(gain * gain for gain in found.gains))

    def is_splittable(self, inputs: Shape) -> bool:
        return inputs[0].has_heads

    def emit(self, inputs: Shape, arguments: Sequence[str]) -> str:
        return f"torch.cat([{', '.join(arguments)}], {inputs[0].channel_axis})"


class Append(Bond):
    """Joins a tuple of sequences in time. A vector counts as one position, so
    `(Parameter(width), Identity) >> Append` puts a class token first."""

    positions = "mixed"
    arity = None
    kinds = ("float",)

    def output(self, inputs: Shape) -> TensorType:
        axes = {len(x.axes) for x in inputs}
        if len({x.channels for x in inputs}) > 1 or max(axes) != 2:
            fix = "feed it `float[?time, channels]`, and more such sequences or vectors"
            raise Misfit("needs sequences of one width", fix)
        lengths = [x.axes[0] if len(x.axes) > 1 else 1 for x in inputs]
        known = sum(length for length in lengths if isinstance(length, int))
        dynamic = [length for length in lengths if isinstance(length, str)]
        time = f"({'+'.join(dynamic + [f'{known:d}'] * bool(known))})" if dynamic else known
        return TensorType(kind="float", axes=(time, inputs[0].channels))

    def decoding(self, inputs: Shape, axis: str) -> Decoding:
        return "acausal"

    def certified(self, inputs: Sequence[Operand]) -> Constants:
        sizes = [x.size for x in inputs]
        # Sizes beyond a float's range cannot be compared.
        is_comparable = 0 < max(sizes) < math.inf
        return Constants(max(sizes) if is_comparable else sum(sizes), (1.0,) * len(inputs))

    def emit(self, inputs: Shape, arguments: Sequence[str]) -> str:
        return f"append({', '.join(arguments)})"
