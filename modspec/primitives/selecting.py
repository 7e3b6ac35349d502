"""Bonds that take a part of a tensor, or repeat it."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from modspec import limits
from modspec.primitives.base import (
    Bond,
    Constants,
    Count,
    Decoding,
    Misfit,
    Natural,
    Operand,
    Response,
    Typical,
    time_axes,
)
from modspec.shapes import Shape, TensorType


class Select(Bond):
    """The position `index` of a sequence, counted from the end if it is negative. With a mask, only
    the real positions count."""

    positions = "masked"
    kinds = ("float",)
    index: Annotated[
        int, Field(ge=-limits.AXIS_LENGTH, le=limits.AXIS_LENGTH, description="a whole number")
    ]

    def output(self, inputs: Shape) -> TensorType:
        *outer, time = time_axes(inputs[0])
        if outer:
            raise Misfit("takes one axis besides the channels", "feed it `float[?time, channels]`")
        if isinstance(time, int) and not -time <= self.index < time:
            raise Misfit(f"has no position {self.index}", f"give it one from {-time} to {time - 1}")
        return TensorType(kind="float", axes=(inputs[0].channels,))

    def decoding(self, inputs: Shape, axis: str) -> Decoding:
        return "acausal"

    def certified(self, inputs: Sequence[Operand]) -> Constants:
        return Constants(inputs[0].size, (1.0,))

    def emit(self, inputs: Shape, arguments: Sequence[str]) -> str:
        x, *mask = arguments
        if mask:
            return f"select({x}, {self.index}, {mask[0]})"
        return f"torch.select({x}, -2, {self.index})"


class SomeChannels(Bond):
    mixes_channels = True

    @abstractmethod
    def span(self, channels: int) -> tuple[int, int]:
        """The first channel that it keeps, and how many. Raises `Misfit`."""

    def output(self, inputs: Shape) -> TensorType:
        return inputs[0].with_channels(self.span(inputs[0].channels)[1])

    def certified(self, inputs: Sequence[Operand]) -> Constants:
        gain = math.sqrt(self._concentration(inputs[0]))
        return Constants(inputs[0].size * gain, (gain,))

    def nominal(self, inputs: Sequence[Operand]) -> Constants:
        return Constants(inputs[0].size, (1.0,))

    def assumptions(self, inputs: Sequence[Operand]) -> tuple[str, ...]:
        text = f"the channels that `{self.name}` keeps have only their share of the size"
        return (text,) * (self._concentration(inputs[0]) > 1)

    def _concentration(self, x: Operand) -> float:
        """All the size of the slices that it touches may be in the channels that it keeps."""
        (start, kept), each = self.span(x.type.channels), x.type.channels // x.slices
        return (math.ceil((start + kept) / each) - start // each) * each / kept

    def emit(self, inputs: Shape, arguments: Sequence[str]) -> str:
        start, kept = self.span(inputs[0].channels)
        return f"torch.narrow({arguments[0]}, {inputs[0].channel_axis}, {start}, {kept})"


class Slice(SomeChannels):
    """The channels from `start` up to, but without, `stop`."""

    start: Natural
    stop: Count

    def span(self, channels: int) -> tuple[int, int]:
        if not self.start < self.stop <= channels:
            problem = f"has no channels from {self.start} to {self.stop}"
            raise Misfit(problem, f"keep `start` under `stop`, and that at {channels} or less")
        return self.start, self.stop - self.start


class Chunk(SomeChannels):
    """Number `index`, from 0, of `count` equal runs of the channels."""

    index: Natural
    count: Count

    def span(self, channels: int) -> tuple[int, int]:
        if self.index >= self.count or channels % self.count:
            fix = "make `count` divide the channels, and keep `index` under it"
            raise Misfit(f"has no run {self.index} of {self.count} equal ones", fix)
        return self.index * (channels // self.count), channels // self.count

    def emit(self, inputs: Shape, arguments: Sequence[str]) -> str:
        return f"torch.chunk({arguments[0]}, {self.count}, {inputs[0].channel_axis})[{self.index}]"


class Expand(Bond):
    """For a pair (a, b), repeats a over the positions and heads that only b has, and a single
    channel over b's channels. It reads only b's shape. `Broadcast` is the usual way to call it."""

    arity = 2
    kinds = ("float", "image", "index")

    def operand_count(self, inputs: Shape) -> int:
        return 1

    def position_sources(self, inputs: Shape, output: TensorType) -> Sequence[int]:
        return (1,)

    suits_experts = False

    def output(self, inputs: Shape) -> TensorType:
        a, b = inputs
        if a.kind == "index" or b.routing or self._new_axes(a, b) is None:
            fix = "feed it a vector, or a tensor whose own axes the second has too"
            raise Misfit("cannot repeat the first to the shape of the second", fix)
        if b.kind == "index":
            return TensorType(kind="float", axes=(*b.axes, a.channels))
        return b.with_channels(b.channels if a.channels == 1 else a.channels)

    def certified(self, inputs: Sequence[Operand]) -> Constants:
        return Constants(inputs[0].size, (1.0,), slices=inputs[0].slices)

    def typical(self, inputs: Sequence[Typical]) -> Response:
        return Response(inputs[0].size, (1.0,), inputs[0].negative)

    def emit(self, inputs: Shape, arguments: Sequence[str]) -> str:
        (a, b), (x, like) = inputs, arguments
        new = self._new_axes(a, b)
        if b.kind == "index":
            like = f"torch.unsqueeze({like}, -1)"
        return f"broadcast({x}, {like}, {new})"

    @staticmethod
    def _new_axes(a: TensorType, b: TensorType) -> tuple[int, ...] | None:
        """Counted from the end: the axes of the output that `a` lacks."""
        if a.kind == "image":
            return () if b.kind == "image" and a.axes[1:] == b.axes[1:] else None
        if b.kind == "image":
            return tuple(range(1 - len(b.axes), 0)) if len(a.axes) == 1 else None
        own, wanted = a.axes[:-1], b.axes if b.kind == "index" else b.axes[:-1]
        if a.has_heads and b.has_heads and own[-2] == 1:
            own = (*own[:-2], wanted[-2], own[-1])
        missing = len(wanted) - len(own)
        fits = missing >= 0 and wanted[missing:] == own
        return tuple(range(-len(wanted) - 1, -len(own) - 1)) if fits else None
