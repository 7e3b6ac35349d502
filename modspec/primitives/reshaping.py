"""Bonds that only rearrange entries."""

import math
from abc import abstractmethod
from collections.abc import Sequence

from pydantic import Field

from modspec.formulas import with_name
from modspec.primitives.base import Bond, Constants, Count, Misfit, Operand, time_axes
from modspec.primitives.windows import Extent, for_each_axis
from modspec.shapes import Shape, TensorType


class Flatten(Bond):
    """Joins all of an example's axes into one axis of channels."""

    mixes_channels = True
    positions = "mixed"

    def output(self, inputs: Shape) -> TensorType:
        lengths = [axis for axis in inputs[0].axes if isinstance(axis, int)]
        if len(lengths) < len(inputs[0].axes):
            raise Misfit("needs axes of known length", "give the input's `?` axis a length")
        return TensorType(kind="float", axes=(math.prod(lengths),))

    def certified(self, inputs: Sequence[Operand]) -> Constants:
        return Constants(inputs[0].size, (1.0,))

    def emit(self, inputs: Shape, arguments: Sequence[str]) -> str:
        return f"torch.flatten({arguments[0]}, {-len(inputs[0].axes)})"


class Redistribution(Bond):
    """Makes new positions, of which one might get all of the size."""

    mixes_channels = True
    positions = "mixed"
    kinds = ("float",)

    @abstractmethod
    def concentration(self, x: TensorType) -> int:
        """The most that the mean square at a position can grow by."""

    def certified(self, inputs: Sequence[Operand]) -> Constants:
        gain = math.sqrt(self.concentration(inputs[0].type))
        return Constants(gain * inputs[0].size, (gain,))

    def nominal(self, inputs: Sequence[Operand]) -> Constants:
        return Constants(inputs[0].size, (1.0,))

    def assumptions(self, inputs: Sequence[Operand]) -> tuple[str, ...]:
        return (f"the positions that `{self.name}` makes share the size evenly",)


class Unflatten(Redistribution):
    """Turns a vector into an image of this `height` and `width`, and the channels that are left."""

    height: Count
    width: Count

    def output(self, inputs: Shape) -> TensorType:
        channels, rest = divmod(inputs[0].channels, self.height * self.width)
        if rest or len(inputs[0].axes) > 1:
            problem = f"needs a vector whose length is a multiple of {self.height * self.width}"
            raise Misfit(problem, f"feed it `float[{(channels + 1) * self.height * self.width}]`")
        return TensorType(kind="image", axes=(channels, self.height, self.width))

    def concentration(self, x: TensorType) -> int:
        return self.height * self.width

    def emit(self, inputs: Shape, arguments: Sequence[str]) -> str:
        return f"torch.unflatten({arguments[0]}, -1, {self.output(inputs).axes})"


class Unpatches(Redistribution):
    """Undoes `Patches(size)`, for a grid of patches that is square, or has this many `rows`."""

    size: Extent
    rows: Count | None = Field(None, description="a whole number above 0")

    def output(self, inputs: Shape) -> TensorType:
        (x,), (height, width) = inputs, self._patch
        if len(x.axes) != 2 or isinstance(count := x.axes[0], str):
            raise Misfit("needs a known number of patches", "give the image's `?` axes a length")
        rows = self._rows(count)
        if x.channels % (height * width) or count % rows or not (self.rows or rows**2 == count):
            fix = f"feed it a multiple of {height * width} channels, and give `rows` if not square"
            raise Misfit("cannot make an image of whole patches", fix)
        axes = (x.channels // (height * width), rows * height, count // rows * width)
        return TensorType(kind="image", axes=axes)

    def concentration(self, x: TensorType) -> int:
        return math.prod(self._patch)

    def emit(self, inputs: Shape, arguments: Sequence[str]) -> str:
        height, width = self._patch
        return f"unpatches({arguments[0]}, {self._rows(int(inputs[0].axes[0]))}, {height}, {width})"

    @property
    def _patch(self) -> tuple[int, ...]:
        return for_each_axis(self.size, ("height", "width"))

    def _rows(self, count: int) -> int:
        return self.rows or math.isqrt(count)


class Transpose(Redistribution):
    """Swaps time and channels, so that a `Linear` mixes positions."""

    def output(self, inputs: Shape) -> TensorType:
        *outer, time = time_axes(inputs[0])
        if isinstance(time, str):
            raise Misfit("needs a time axis of known length", "give the input's `?` axis a length")
        return inputs[0].model_copy(update={"axes": (*outer, inputs[0].channels, time)})

    def concentration(self, x: TensorType) -> int:
        return x.channels

    def emit(self, inputs: Shape, arguments: Sequence[str]) -> str:
        return f"torch.transpose({arguments[0]}, -1, -2)"


class Heads(Bond):
    """Splits the channels among `n` heads: [time, n·d] becomes [n, time, d]."""

    kinds = ("float",)
    n: Count

    suits_experts = False

    def output(self, inputs: Shape) -> TensorType:
        (x,) = inputs
        if x.has_heads:
            raise Misfit("cannot split heads again", "put `MergeHeads` before it")
        if x.channels % self.n:
            below = x.channels // self.n * self.n
            raise Misfit(
                f"cannot share {x.channels} channels evenly among {self.n} heads",
                f"feed it a multiple of {self.n} channels, such as {below + self.n}",
            )
        *outer, time = time_axes(x)
        axes = (*outer, self.n, time, with_name(x.channels // self.n, "head_width"))
        return TensorType(kind="float", axes=axes, has_heads=True)

    def certified(self, inputs: Sequence[Operand]) -> Constants:
        gain = math.sqrt(self.n // math.gcd(self.n, inputs[0].slices))
        return Constants(gain * inputs[0].size, (gain,))

    def nominal(self, inputs: Sequence[Operand]) -> Constants:
        return Constants(inputs[0].size, (1.0,))

    def assumptions(self, inputs: Sequence[Operand]) -> tuple[str, ...]:
        return ("the heads of `Heads` share the size evenly",) if inputs[0].slices % self.n else ()

    def is_splittable(self, inputs: Shape) -> bool:
        return True

    def emit(self, inputs: Shape, arguments: Sequence[str]) -> str:
        return f"split_heads({arguments[0]}, width={self.output(inputs).channels})"


class MergeHeads(Bond):
    """Undoes `Heads`: [n, time, d] becomes [time, n·d]."""

    kinds = ("float",)

    def output(self, inputs: Shape) -> TensorType:
        (x,) = inputs
        if not x.has_heads:
            raise Misfit("needs an input that is in heads", "remove it, or put `Heads` before it")
        *outer, heads, time, _ = x.axes
        assert isinstance(heads, int)
        return TensorType(kind="float", axes=(*outer, time, heads * x.channels))

    def certified(self, inputs: Sequence[Operand]) -> Constants:
        return Constants(inputs[0].size, (1.0,))

    def is_splittable(self, inputs: Shape) -> bool:
        return True

    def emit(self, inputs: Shape, arguments: Sequence[str]) -> str:
        return f"merge_heads({arguments[0]})"
