"""Convolutions."""

import math
from abc import abstractmethod
from collections.abc import Sequence

from modspec.primitives.base import (
    Atom,
    AtomWeight,
    Count,
    Decoding,
    Flag,
    Misfit,
    Natural,
    Norm,
    StartingNorm,
    bias_keyword,
    bias_weight,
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
from modspec.shapes import Axis, Shape, TensorType


class Convolution(Atom):
    out: Count
    kernel: Extent
    stride: Extent = 1
    padding: Margin = 0
    groups: Count = 1
    dilation: Extent = 1
    bias: Flag = False
    per_tap: Flag = False
    init: StartingNorm = None

    @abstractmethod
    def sliding_axes(self, x: TensorType) -> tuple[Axis, ...]: ...

    def output(self, inputs: Shape) -> TensorType:
        (x,) = inputs
        if x.channels % self.groups or self.out % self.groups:
            problem = f"cannot share {x.channels} and {self.out} channels in {self.groups} groups"
            raise Misfit(problem, "make `groups` divide both")
        axes = self.sliding_axes(x)
        settings = (self.kernel, self.stride, self.padding, self.dilation)
        windows = zip(axes, *(for_each_axis(setting, axes) for setting in settings), strict=True)
        new_axes = [length_after(axis, d * (k - 1) + 1, s, p) for axis, k, s, p, d in windows]
        new = (self.out, *new_axes) if x.kind == "image" else (*new_axes, self.out)
        return TensorType(kind=x.kind, axes=new)

    def decoding(self, inputs: Shape, axis: str) -> Decoding:
        return "acausal"

    def weights(self, input: TensorType) -> tuple[AtomWeight, ...]:
        kernel = for_each_axis(self.kernel, self.sliding_axes(input))
        norm = Norm(kind="PerTap" if self.per_tap else "Spectral", slices=self.groups)
        weight = AtomWeight("weight", (self.out, input.channels // self.groups, *kernel), norm)
        return (weight, bias_weight(self.out)) if self.bias else (weight,)

    def random_gain(self, input: TensorType) -> float:
        taps = math.prod(for_each_axis(self.kernel, self.sliding_axes(input)))
        return math.sqrt(min(self.out / input.channels, 1 if self.per_tap else taps) / taps)

    def multiply_adds(self, inputs: Shape, length: int) -> int:
        return self.output(inputs).positions(length) * math.prod(self.weights(inputs[0])[0].shape)

    def build(self, input: TensorType) -> str:
        options = self.keywords("stride", "padding", "dilation", "groups")
        sizes = f"{input.channels}, {self.out}, {self.kernel}"
        return f"nn.{self.name}({sizes}{options}{bias_keyword(self.bias)})"


class Conv1d(Convolution):
    """torch's convolution, over the length of an `image[channels, length]` or the time of a
    `float[time, channels]`. With `causal = true` it pads only the past, and keeps the length."""

    positions = "masked"
    reads_the_past = True
    causal: Flag = False

    def output(self, inputs: Shape) -> TensorType:
        if not self.causal:
            return super().output(inputs)
        if inputs[0].kind != "float" or self.stride != 1 or self.padding:
            fix = "feed it `float[?time, channels]`, and give it no `stride` or `padding`"
            raise Misfit("can be causal only along time, step by step", fix)
        endless = TensorType(kind="float", axes=("time", *inputs[0].axes[1:]))
        super().output((endless if len(inputs[0].axes) > 1 else inputs[0],))
        return inputs[0].with_channels(self.out)

    def decoding(self, inputs: Shape, axis: str) -> Decoding:
        return "cached" if self.causal else "acausal"

    def build(self, input: TensorType) -> str:
        kind = "Causal" if self.causal else "Time" if input.kind == "float" else ""
        return kind + super().build(input).removeprefix("nn.") if kind else super().build(input)

    def takes_documents(self, inputs: Shape) -> bool:
        return inputs[0].kind == "float" and self.output(inputs).time == inputs[0].time

    def sliding_axes(self, x: TensorType) -> tuple[Axis, ...]:
        if x.kind == "image":
            return spatial_axes(x, 1)
        if len(time_axes(x)) > 1:
            raise Misfit("takes one axis besides the channels", "feed it `float[?time, channels]`")
        return time_axes(x)

    def emit_call(self, input: TensorType, layer: str, arguments: Sequence[str]) -> str:
        if input.kind == "image" and len(arguments) > 1:
            x, mask = arguments
            return f"{layer}(zero_padding(torch.transpose({x}, -1, -2), {mask}).mT)"
        return super().emit_call(input, layer, arguments)


class Conv2d(Convolution):
    """torch's convolution. A pair such as `kernel = (3, 5)` is height, then width. The kernel is
    normed as one matrix a group, or with `per_tap = true` as one for each of its positions."""

    positions = "mixed"
    kinds = ("image",)

    def sliding_axes(self, x: TensorType) -> tuple[Axis, ...]:
        return spatial_axes(x, 2)


class ConvTranspose2d(Atom):
    """torch's transposed convolution, which multiplies each side by `stride`. So `kernel` + `extra`
    must be `stride` + 2·`padding`, where `extra` is torch's `output_padding`."""

    positions = "mixed"
    kinds = ("image",)
    out: Count
    kernel: Count
    stride: Count = 1
    padding: Natural = 0
    extra: Natural = 0
    bias: Flag = False
    init: StartingNorm = None

    def output(self, inputs: Shape) -> TensorType:
        if self.extra >= self.stride or self.kernel + self.extra != self.stride + 2 * self.padding:
            fix = "keep `extra` under `stride`, and make kernel + extra = stride + 2 * padding"
            raise Misfit("would not multiply each side by its stride", fix)
        sides = (stretched(axis, self.stride) for axis in spatial_axes(inputs[0], 2))
        return TensorType(kind="image", axes=(self.out, *sides))

    def decoding(self, inputs: Shape, axis: str) -> Decoding:
        return "acausal"

    def weights(self, input: TensorType) -> tuple[AtomWeight, ...]:
        norm = Norm(kind="Transposed", overlap=math.ceil(self.kernel / self.stride) ** 2)
        weight = AtomWeight("weight", (input.channels, self.out, self.kernel, self.kernel), norm)
        return (weight, bias_weight(self.out)) if self.bias else (weight,)

    def random_gain(self, input: TensorType) -> float:
        return math.sqrt(min(self.out / (input.channels * self.kernel**2), 1))

    def multiply_adds(self, inputs: Shape, length: int) -> int:
        return inputs[0].positions(length) * math.prod(self.weights(inputs[0])[0].shape)

    def build(self, input: TensorType) -> str:
        options = self.keywords("stride", "padding", "extra").replace("extra=", "output_padding=")
        sizes = f"{input.channels}, {self.out}, {self.kernel}"
        return f"nn.ConvTranspose2d({sizes}{options}{bias_keyword(self.bias)})"
