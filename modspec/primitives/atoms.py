"""Matrices, tables, gains and biases."""

import math
from collections.abc import Sequence
from typing import ClassVar

from pydantic import Field

from modspec.primitives.base import (
    MAX_ABS,
    ROW_RMS,
    Atom,
    AtomWeight,
    Count,
    Decoding,
    Flag,
    Misfit,
    Natural,
    NonNegative,
    Norm,
    Operand,
    Primitive,
    StartingNorm,
    bias_keyword,
    bias_weight,
    time_axes,
)
from modspec.shapes import Kind, Shape, TensorType


class Linear(Atom):
    """A matrix from the input's channels, however many there are, to `out` channels. With
    `heads = n`, each of its `n` slices of rows has a norm of its own."""

    kinds = ("float",)
    out: Count
    bias: Flag = False
    heads: Count = 1
    init: StartingNorm = None

    @classmethod
    def fix_for_argument(cls, argument: str, value: object) -> str | None:
        is_width = argument == "bias" and isinstance(value, int) and value > 1
        return f"the input's width is inferred: write `Linear({value})`" if is_width else None

    def output(self, inputs: Shape) -> TensorType:
        if self.out % self.heads:
            problem = f"cannot share {self.out} rows evenly among {self.heads} heads"
            raise Misfit(problem, "make `out` a multiple of `heads`")
        return inputs[0].with_channels(self.out)

    def weights(self, input: TensorType) -> tuple[AtomWeight, ...]:
        norm = Norm(kind="Spectral", slices=self.heads)
        matrix = AtomWeight("weight", (self.out, input.channels), norm)
        return (matrix, bias_weight(self.out)) if self.bias else (matrix,)

    def output_slices(self, input: Operand) -> int:
        return 1 if self.bias else self.heads

    def random_gain(self, input: TensorType) -> float:
        return math.sqrt(min(self.out / self.heads / input.channels, 1))

    def multiply_adds(self, inputs: Shape, length: int) -> int:
        return inputs[0].positions(length) * inputs[0].channels * self.out

    def build(self, input: TensorType) -> str:
        return f"nn.Linear({input.channels}, {self.out}{bias_keyword(self.bias)})"

    def among_experts(self, count: int) -> Primitive:
        given = {name: getattr(self, name) for name in self.model_fields_set}
        return _ExpertLinear.model_construct(**given, experts=count)


class _ExpertLinear(Linear):
    """A `Linear` inside `Experts`, whose weights are stacked."""

    experts: Count

    @property
    def name(self) -> str:
        return "Linear"

    def weights(self, input: TensorType) -> tuple[AtomWeight, ...]:
        return tuple(
            each._replace(
                shape=(self.experts, *each.shape),
                norm=each.norm.model_copy(update={"batch_axes": 1}),
            )
            for each in super().weights(input)
        )

    def build(self, input: TensorType) -> str:
        return (
            f"ExpertLinear({self.experts}, {input.channels}, {self.out}{bias_keyword(self.bias)})"
        )


class Embed(Atom):
    """A table of `count` rows of `width` channels, which the input's integers index. The row
    numbered `padding`, as with torch's `padding_idx`, starts at zero and gets no gradient."""

    kinds: ClassVar[tuple[Kind, ...]] = ("index",)
    count: Count
    width: Count
    bias: Flag = False
    init: StartingNorm = None
    padding: Natural | None = Field(None, description="a whole number that is 0 or more")

    def output(self, inputs: Shape) -> TensorType:
        if (self.padding or 0) >= self.count:
            raise Misfit(f"has no row {self.padding}", f"make `padding` less than {self.count}")
        return TensorType(kind="float", axes=(*inputs[0].axes, self.width))

    def weights(self, input: TensorType) -> tuple[AtomWeight, ...]:
        table = AtomWeight("weight", (self.count, self.width), ROW_RMS)
        return (table, bias_weight(self.width)) if self.bias else (table,)

    def build(self, input: TensorType) -> str:
        layer = "BiasedEmbedding" if self.bias else "nn.Embedding"
        padding = "" if self.padding is None else f", padding_idx={self.padding}"
        return f"{layer}({self.count}, {self.width}{padding})"

    def as_head(self) -> Atom:
        return TiedHead.model_construct(count=self.count, width=self.width, init=self.init)


class TiedHead(Embed):
    """The same table, used the other way round. A spec calls it as `Unembed(table)`."""

    kinds = ("float",)
    # Unrelated rows give 1/√count + 1/√width. This is that at 64 of each, whatever the sizes are,
    # since the one logit that an embedding lines up with must not grow with them.
    usual_gain = 1 / 4
    is_public = False
    divides: Flag = True
    """By the width. Generated code leaves that out where a factor would undo it."""

    @property
    def name(self) -> str:
        return "Unembed"

    def output(self, inputs: Shape) -> TensorType:
        if inputs[0].channels != self.width:
            fix = f"put `Linear({self.width})` before it"
            raise Misfit(f"needs as many channels as its table, {self.width}", fix)
        return inputs[0].with_channels(self.count)

    def multiply_adds(self, inputs: Shape, length: int) -> int:
        return inputs[0].positions(length) * self.width * self.count

    def random_gain(self, input: TensorType) -> float:
        return 1 / math.sqrt(self.width)

    def emit_call(self, input: TensorType, layer: str, arguments: Sequence[str]) -> str:
        return f"unembed({arguments[0]}, {layer})" + (f" / {self.width}" if self.divides else "")


class Positions(Atom):
    """A learned row of `width` channels for each of up to `count` positions in time. It reads
    only its input's length, so add it to something: `Embed(n, w) + Positions(c, w)`."""

    positions = "masked"
    kinds = ("float", "index")
    count: Count
    width: Count
    init: StartingNorm = None

    def output(self, inputs: Shape) -> TensorType:
        axes = self._leading_axes(inputs[0])
        if not axes:
            raise Misfit("needs a time axis", "declare the input as `index[?time]`")
        if isinstance(axes[-1], int) and axes[-1] > self.count:
            raise Misfit(f"has rows for {self.count} positions", f"make `count` {axes[-1]}")
        return TensorType(kind="float", axes=(*axes, self.width), has_heads=inputs[0].has_heads)

    def decoding(self, inputs: Shape, axis: str) -> Decoding:
        return "cached" if self._leading_axes(inputs[0])[-1] == axis else "local"

    def takes_documents(self, inputs: Shape) -> bool:
        return True

    def weights(self, input: TensorType) -> tuple[AtomWeight, ...]:
        return (AtomWeight("weight", (self.count, self.width), ROW_RMS, role="replaces"),)

    def build(self, input: TensorType) -> str:
        return f"Positions({self.count}, {self.width})"

    @staticmethod
    def _leading_axes(x: TensorType) -> tuple[int | str, ...]:
        return x.axes if x.kind == "index" else time_axes(x)


class Parameter(Atom):
    """A learned vector of `width` channels, or a sequence of `count` of them, which is the same for
    every example: a class token, a temperature or a log-deviation. It ignores what it is fed."""

    kinds = ("float", "image", "index", "mask")
    width: Count
    count: Count | None = Field(None, description="a whole number above 0")
    init: StartingNorm = None

    def operand_count(self, inputs: Shape) -> int:
        return 0

    def position_sources(self, inputs: Shape, output: TensorType) -> Sequence[int]:
        return ()

    def output(self, inputs: Shape) -> TensorType:
        return TensorType(kind="float", axes=self._shape)

    def weights(self, input: TensorType) -> tuple[AtomWeight, ...]:
        return (AtomWeight("weight", self._shape, ROW_RMS, role="replaces"),)

    def build(self, input: TensorType) -> str:
        return f"Learned({', '.join(map(str, self._shape))})"

    def emit_call(self, input: TensorType, layer: str, arguments: Sequence[str]) -> str:
        return f"{layer}({arguments[0]}, example_axes={len(input.axes)})"

    @property
    def _shape(self) -> tuple[int, ...]:
        return (self.width,) if self.count is None else (self.count, self.width)


class Bias(Atom):
    """Adds a learned number, at first 0, to each channel."""

    def weights(self, input: TensorType) -> tuple[AtomWeight, ...]:
        return (bias_weight(input.channels),)

    def is_splittable(self, inputs: Shape) -> bool:
        return inputs[0].has_heads

    def build(self, input: TensorType) -> str:
        return f"Bias({_per_channel(input)})"


class Gain(Atom):
    """Multiplies each channel by a learned number. It alone may have an `init` above 1."""

    init: NonNegative | None = Field(None, description="a number that is 0 or more")

    def weights(self, input: TensorType) -> tuple[AtomWeight, ...]:
        return (AtomWeight("weight", (input.channels,), MAX_ABS),)

    def output_slices(self, input: Operand) -> int:
        return input.slices

    def is_splittable(self, inputs: Shape) -> bool:
        return inputs[0].has_heads

    def build(self, input: TensorType) -> str:
        return f"Gain({_per_channel(input)})"


def _per_channel(input: TensorType) -> str:
    trailing = -1 - input.channel_axis
    return f"{input.channels}, trailing_axes={trailing}" if trailing else str(input.channels)
