"""Bonds that change the number of positions."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from pydantic import Field

from modspec.primitives.base import (
    Bond,
    Constants,
    Decoding,
    Flag,
    Misfit,
    Operand,
    Treatment,
    require_mask,
    time_axes,
)
from modspec.primitives.windows import (
    Extent,
    Margin,
    for_each_axis,
    length_after,
    spatial_axes,
    stretched,
)
from modspec.shapes import Kind, Shape, TensorType


class Resampling(Bond):
    """Each output is an average of the input's positions, or a rearrangement of some."""

    positions: ClassVar[Treatment] = "mixed"
    kinds: ClassVar[tuple[Kind, ...]] = ("image",)

    def certified(self, inputs: Sequence[Operand]) -> Constants:
        return Constants(inputs[0].size, (1.0,))

    def decoding(self, inputs: Shape, axis: str) -> Decoding:
        return "acausal"


class Pooling(Resampling):
    kernel: Extent
    stride: Extent | None = Field(None, description="a whole number above 0, or a pair of them")
    padding: Margin = 0

    @property
    @abstractmethod
    def function(self) -> str: ...

    def output(self, inputs: Shape) -> TensorType:
        axes = spatial_axes(inputs[0], 1, 2)
        kernel = for_each_axis(self.kernel, axes)
        stride = for_each_axis(self.stride or self.kernel, axes)
        padding = for_each_axis(self.padding, axes)
        if any(2 * margin > size for margin, size in zip(padding, kernel, strict=True)):
            raise Misfit("has windows that are mostly padding", "pad by half the kernel or less")
        sides = map(length_after, axes, kernel, stride, padding)
        return TensorType(kind="image", axes=(inputs[0].channels, *sides))

    def emit(self, inputs: Shape, arguments: Sequence[str]) -> str:
        function = f"F.{self.function}{len(inputs[0].axes) - 1}d"
        return f"{function}({arguments[0]}, {self.kernel}{self.keywords('stride', 'padding')})"


class AvgPool(Pooling):
    """The mean of each window of an image. The stride is the kernel unless given."""

    function: ClassVar[str] = "avg_pool"


class MaxPool(Pooling):
    """Each channel's largest value in each window of an image."""

    function: ClassVar[str] = "max_pool"

    def certified(self, inputs: Sequence[Operand]) -> Constants:
        x, size, _ = inputs[0]
        gain = math.sqrt(min(math.prod(for_each_axis(self.kernel, x.axes[1:])), x.channels))
        return Constants(gain * size, (gain,), curvature=None)

    def nominal(self, inputs: Sequence[Operand]) -> Constants:
        return Constants(inputs[0].size, (1.0,), curvature=None)

    def assumptions(self, inputs: Sequence[Operand]) -> tuple[str, ...]:
        return ("the maxima that `MaxPool` picks are about as large as its input",)


class Upsample(Resampling):
    """Repeats each position of an image `factor` times along each axis. With `linear = true` it
    interpolates, and `corners` is then torch's `align_corners`."""

    factor: Extent
    linear: Flag = False
    corners: Flag = False

    def output(self, inputs: Shape) -> TensorType:
        axes = spatial_axes(inputs[0], 1, 2)
        longer = map(stretched, axes, for_each_axis(self.factor, axes))
        return TensorType(kind="image", axes=(inputs[0].channels, *longer))

    def emit(self, inputs: Shape, arguments: Sequence[str]) -> str:
        mode = "bilinear" if len(inputs[0].axes) == 3 else "linear"
        options = f', mode="{mode}", align_corners={self.corners}' if self.linear else ""
        return f"F.interpolate({arguments[0]}, scale_factor={self.factor}{options})"


class Patches(Resampling):
    """Cuts an image into patches, row by row: `float[patches, channels·height·width]`."""

    size: Extent

    def output(self, inputs: Shape) -> TensorType:
        axes = spatial_axes(inputs[0], 2)
        sizes = for_each_axis(self.size, axes)
        if any(isinstance(a, int) and a % size for a, size in zip(axes, sizes, strict=True)):
            raise Misfit("cannot cut whole patches", "make `size` divide the height and width")
        rows, columns = map(length_after, axes, sizes, sizes)
        known = isinstance(rows, int) and isinstance(columns, int)
        count = int(rows) * int(columns) if known else f"({rows}*{columns})"
        return TensorType(kind="float", axes=(count, inputs[0].channels * math.prod(sizes)))

    def emit(self, inputs: Shape, arguments: Sequence[str]) -> str:
        height, width = for_each_axis(self.size, inputs[0].axes[1:])
        return f"patches({arguments[0]}, {height}, {width})"


class Mean(Resampling):
    """The mean over time, where a `mask` keeps it, or over all the positions of an image."""

    positions = "masked"
    kinds = ("float", "image")
    takes_mask = True

    def output(self, inputs: Shape) -> TensorType:
        x, *masks = inputs
        if len(masks) > 1 or any(mask.is_packed for mask in masks):
            raise Misfit("takes one mask of padding, and no documents", "give it a `mask[?time]`")
        if masks and (x.kind == "image" or len(x.axes) != 2):
            raise Misfit("takes a mask only for `float[time, channels]`", "remove the mask")
        if x.kind == "image":
            spatial_axes(x, 1, 2, 3)
            return TensorType(kind="float", axes=(x.channels,))
        *outer, time = time_axes(x)
        for mask in masks:
            require_mask(mask, time)
        return TensorType(kind="float", axes=(*outer, x.channels))

    def emit(self, inputs: Shape, arguments: Sequence[str]) -> str:
        if len(arguments) > 1:
            values, mask = arguments
            values = f"torch.transpose({values}, -1, -2)" if inputs[0].kind == "image" else values
            return f"masked_mean({values}, {mask})"
        x = inputs[0]
        axes = tuple(range(x.channel_axis + 1, 0)) if x.kind == "image" else -2
        return f"torch.mean({arguments[0]}, {axes})"
