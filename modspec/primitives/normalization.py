"""Bonds that set the size of their input."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from modspec.primitives.base import Bond, Constants, Operand, Positive, Response, Typical
from modspec.shapes import Shape

# The second derivative of x / √(|x|² + 1) is largest at |x| = 1/2, and that of x / |x| on the
# unit sphere is 2/√3.
_CURVATURE, _CURVATURE_AT_SIZE_1 = 0.858651, 1.154701
_FLOAT32_EPSILON = 2.0**-23
# Planned sizes can overflow where real ones do not, and would then plan infinite steps.
_LARGEST_DIVISOR = 1e9


class Normalization(Bond):
    eps: Positive

    @property
    def least_normalized(self) -> float:
        # With so large an eps it is only a soft clip, whose true slope is 1 or less.
        return math.sqrt(self.eps) if self.eps < 1 else 0.0

    def nominal(self, inputs: Sequence[Operand]) -> Constants:
        size, divisor = inputs[0].size, self._divisor(inputs[0].size)
        curvature = _CURVATURE_AT_SIZE_1 / divisor / divisor
        return Constants(min(1.0, size / divisor), (1 / divisor,), [[curvature]])

    def assumptions(self, inputs: Sequence[Operand]) -> tuple[str, ...]:
        if self._divisor(inputs[0].size) == math.sqrt(self.eps):
            return ()
        return (f"the input of `{self.name}` is not far below its planned size",)

    def _divisor(self, size: float) -> float:
        root = math.sqrt(self.eps)
        return max(root, min(size, _LARGEST_DIVISOR)) if self.least_normalized else root


class ChannelNormalization(Normalization):
    """Of each position by itself."""

    @property
    @abstractmethod
    def function(self) -> str: ...

    def certified(self, inputs: Sequence[Operand]) -> Constants:
        root, size = math.sqrt(self.eps), inputs[0].size
        output = math.sin(math.atan2(size, root)) if size > 1e-9 * root else size * (1 / root)
        return Constants(output, (1 / root,), [[_CURVATURE / self.eps]])

    def typical(self, inputs: Sequence[Typical]) -> Response:
        x = inputs[0]
        gain = 1 / math.hypot(x.size, math.sqrt(self.eps))
        # It removes any change along its input, which with one channel is all of it.
        return Response(
            x.size * gain, (gain if x.type.channels > 1 else self.eps * gain**3,), x.negative
        )

    def is_splittable(self, inputs: Shape) -> bool:
        return inputs[0].has_heads

    def emit(self, inputs: Shape, arguments: Sequence[str]) -> str:
        x, axis = arguments[0], inputs[0].channel_axis
        # Always stated: torch's default changes with the dtype, and the bounds would too.
        is_usual = "eps" not in self.model_fields_set and self.eps == _FLOAT32_EPSILON
        rest = f"({inputs[0].channels},), eps={'2**-23' if is_usual else self.eps}"
        if axis == -1:
            return f"{self.function}({x}, {rest})"
        return f"{self.function}(torch.movedim({x}, {axis}, -1), {rest}).movedim(-1, {axis})"


class RMSNorm(ChannelNormalization):
    """x / √(mean(x²) + eps) over the channels, with no gain. `eps` is torch's for float32."""

    eps: Positive = _FLOAT32_EPSILON
    function: ClassVar[str] = "F.rms_norm"


class LayerNorm(ChannelNormalization):
    """`RMSNorm` after subtracting the channels' mean. For torch's own, add `>> Gain >> Bias`."""

    eps: Positive = 1e-5
    function: ClassVar[str] = "F.layer_norm"

    def typical(self, inputs: Sequence[Typical]) -> Response:
        x = inputs[0]
        if x.type.channels == 1:
            return Response(0.0, (0.0,))
        return super().typical([centred(x)])


def centred(x: Typical) -> Typical:
    # The mean holds 1/π of a rectified normal variable's mean square.
    return Typical(x.type, x.size * math.sqrt(1 - (1 - 2 * x.negative) ** 2 / math.pi))


class Softmax(Bond):
    """The softmax over the channels."""

    mixes_channels = True

    def certified(self, inputs: Sequence[Operand]) -> Constants:
        root = math.sqrt(inputs[0].type.channels)
        return Constants(1 / root, (0.5,), [[root]])

    def typical(self, inputs: Sequence[Typical]) -> Response:
        x, channels = inputs[0].size, inputs[0].type.channels
        # The RMS of log-normal weights is e^(x²/2) times their mean, until one has it all.
        size = math.exp(min(x * x, math.log(channels)) / 2) / channels
        return Response(size, (size / math.sqrt(1 + x) * (channels > 1),), negative=0.0)

    def is_splittable(self, inputs: Shape) -> bool:
        return inputs[0].has_heads

    def emit(self, inputs: Shape, arguments: Sequence[str]) -> str:
        return f"F.softmax({arguments[0]}, {inputs[0].channel_axis})"


class LogSoftmax(Bond):
    """The logarithm of the softmax over the channels."""

    mixes_channels = True

    def certified(self, inputs: Sequence[Operand]) -> Constants:
        # It subtracts a number that may follow a single channel.
        count = inputs[0].type.channels
        size = inputs[0].size * (1 + math.sqrt(count)) + math.log(count)
        return Constants(size, (math.sqrt(count),), [[count / 2]])

    def nominal(self, inputs: Sequence[Operand]) -> Constants:
        return Constants(inputs[0].size, (1.0,), [[1.0]])

    def assumptions(self, inputs: Sequence[Operand]) -> tuple[str, ...]:
        return ("what follows `LogSoftmax` is blind to a number added to all its channels",)

    def emit(self, inputs: Shape, arguments: Sequence[str]) -> str:
        return f"F.log_softmax({arguments[0]}, {inputs[0].channel_axis})"
