"""Normalisations whose statistics come from more than one position."""

import math
from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from modspec.primitives.base import (
    Constants,
    Count,
    Decoding,
    Flag,
    Layer,
    Misfit,
    Operand,
    Positive,
    Response,
    Typical,
)
from modspec.primitives.normalization import Normalization, centred
from modspec.shapes import Shape, TensorType


class Pooled(Normalization):
    def decoding(self, inputs: Shape, axis: str) -> Decoding:
        return "acausal"

    def typical(self, inputs: Sequence[Typical]) -> Response:
        x = centred(inputs[0])
        gain = 1 / math.hypot(x.size, math.sqrt(self.eps))
        return Response(x.size * gain, (gain,))


class BatchNorm(Layer, Pooled):
    """torch's batch normalisation of each channel, with running statistics and no gain. Padding is
    left out of the statistics. With `sync = true` they are those of all ranks' batches."""

    is_trusted = True
    positions = "masked"
    eps: Positive = 1e-5
    momentum: Annotated[float, Field(gt=0, le=1, description="a number above 0, up to 1")] = 0.1
    sync: Flag = True

    def output(self, inputs: Shape) -> TensorType:
        if inputs[0].has_heads:
            raise Misfit("cannot take heads", "put it before `Heads`, or use `RMSNorm`")
        return inputs[0]

    def certified(self, inputs: Sequence[Operand]) -> Constants:
        gain = 1 / math.sqrt(self.eps)
        return Constants(inputs[0].size * (2 * gain), (gain,))

    def assumptions(self, inputs: Sequence[Operand]) -> tuple[str, ...]:
        running = (
            "`BatchNorm` has running statistics of such inputs, and uses them, as in evaluation"
        )
        return (running, *super().assumptions(inputs))

    def buffers(self, input: TensorType) -> dict[str, tuple[int, ...]]:
        each = (input.channels,)
        return {"running_mean": each, "running_var": each, "num_batches_tracked": ()}

    def build(self, input: TensorType) -> str:
        options = self.keywords("eps", "momentum", "sync")
        last = "" if input.kind == "image" else ", channels_last=True"
        return f"BatchNorm({input.channels}, axes={len(input.axes)}{last}{options})"

    def emit(self, inputs: Shape, arguments: Sequence[str]) -> str:
        raise AssertionError("a layer is called through `emit_call`")


class GroupNorm(Pooled):
    """torch's group normalisation of an image, over all positions and each of `groups` runs of
    channels, with no gain."""

    positions = "mixed"
    kinds = ("image",)
    last_arguments = ("eps",)
    groups: Count
    eps: Positive = 1e-5

    def output(self, inputs: Shape) -> TensorType:
        if inputs[0].channels % self.groups:
            problem = f"cannot share {inputs[0].channels} channels in {self.groups} groups"
            raise Misfit(problem, "make `groups` divide the channels")
        return inputs[0]

    def certified(self, inputs: Sequence[Operand]) -> Constants:
        # One position may hold all of a group's variance, and one group all of a change.
        gain, root = 1 / math.sqrt(self.eps), math.sqrt(self.groups)
        size = inputs[0].size * (2 * gain)
        curvature = (size * (4 * self.groups) + 4 * root) * (1 / self.eps)
        return Constants(size, ((size * root + 2) * gain,), [[curvature]])

    def emit(self, inputs: Shape, arguments: Sequence[str]) -> str:
        return f"F.group_norm({arguments[0]}, {self.groups}{self.keywords('eps')})"
