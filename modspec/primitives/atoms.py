"""The primitives that have weights."""

from collections.abc import Sequence

from modspec.primitives.base import Atom, AtomWeight, Constants, Count, Flag
from modspec.shapes import Shape, TensorType

_BOUNDED_WEIGHTS = "weights stay at norm 1 or less"
_SMALL_BIASES = "biases stay small enough to add nothing to a size"


def _bias(channels: int) -> AtomWeight:
    return AtomWeight("bias", (channels,), "RowRMS()", bilinear=False)


class _Bilinear(Atom):
    """Multiplies its input by a weight, and may then add a bias."""

    def _has_bias(self) -> bool:
        return bool(getattr(self, "bias", False))

    def true(self, inputs: Shape, sizes: Sequence[float]) -> Constants:
        return Constants(sizes[0] + self._has_bias(), (1.0,))

    def nominal(self, inputs: Shape, sizes: Sequence[float]) -> Constants:
        return Constants(sizes[0], (1.0,))

    def assumptions(self) -> tuple[str, ...]:
        return (_BOUNDED_WEIGHTS, _SMALL_BIASES) if self._has_bias() else (_BOUNDED_WEIGHTS,)


class Linear(_Bilinear):
    """A matrix from the input's channels, however many there are, to `out` channels."""

    kinds = ("float",)
    out: Count
    bias: Flag = False

    def output(self, inputs: Shape) -> TensorType:
        return inputs[0].with_channels(self.out)

    def weights(self, input: TensorType) -> tuple[AtomWeight, ...]:
        matrix = AtomWeight("weight", (self.out, input.channels), "Spectral()")
        return (matrix, _bias(self.out)) if self.bias else (matrix,)

    def emit(self, input: TensorType) -> str:
        return f"Linear({input.channels}, {self.out}{'' if self.bias else ', bias=False'})"


class Embed(_Bilinear):
    """A table of `count` rows of `width` channels, which the input's integers index."""

    kinds = ("index",)
    count: Count
    width: Count
    bias: Flag = False

    def output(self, inputs: Shape) -> TensorType:
        return TensorType(kind="float", axes=(*inputs[0].axes, self.width))

    def weights(self, input: TensorType) -> tuple[AtomWeight, ...]:
        table = AtomWeight("weight", (self.count, self.width), "RowRMS()")
        return (table, _bias(self.width)) if self.bias else (table,)

    def emit(self, input: TensorType) -> str:
        return f"{'Biased' if self.bias else ''}Embedding({self.count}, {self.width})"


class Bias(Atom):
    """Adds a learned number to each channel."""

    def true(self, inputs: Shape, sizes: Sequence[float]) -> Constants:
        return Constants(sizes[0] + 1, (1.0,))

    def nominal(self, inputs: Shape, sizes: Sequence[float]) -> Constants:
        return Constants(sizes[0], (1.0,))

    def assumptions(self) -> tuple[str, ...]:
        return (_SMALL_BIASES,)

    def weights(self, input: TensorType) -> tuple[AtomWeight, ...]:
        return (_bias(input.channels),)

    def emit(self, input: TensorType) -> str:
        trailing = f", trailing_axes={len(input.axes) - 1}" if input.kind == "image" else ""
        return f"Bias({input.channels}{trailing})"
