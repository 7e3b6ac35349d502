"""Bonds that set the size of their input."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from modspec.primitives.base import Bond, Constants, Operand, Positive
from modspec.shapes import Shape

# The second derivative of x / √(|x|² + 1) is largest at |x| = 1/2, and that of x / |x| on the
# unit sphere is 2/√3.
_BEND, _BEND_AT_SIZE_1 = 0.858651, 1.154701
_FLOAT32_EPSILON = 2.0**-23


class Normalization(Bond):
    eps: Positive

    @property
    @abstractmethod
    def function(self) -> str: ...

    def true(self, inputs: Sequence[Operand]) -> Constants:
        root, size = math.sqrt(self.eps), inputs[0].size
        output = math.sin(math.atan2(size, root)) if size > 1e-9 * root else size * (1 / root)
        return Constants(output, (1 / root,), [[_BEND / self.eps]])

    def nominal(self, inputs: Sequence[Operand]) -> Constants:
        return Constants(1.0, (1.0,), [[_BEND_AT_SIZE_1]])

    def assumptions(self, inputs: Sequence[Operand]) -> tuple[str, ...]:
        return (
            () if self.eps >= 1 else (f"the input of `{self.name}` has an RMS of about 1 or more",)
        )

    def emit(self, inputs: Shape, arguments: Sequence[str]) -> str:
        x, axis = arguments[0], inputs[0].channel_axis
        # Always stated: torch's default changes with the dtype, and the bounds would too.
        eps = "2**-23" if self.eps == _FLOAT32_EPSILON else repr(self.eps)
        rest = f"({inputs[0].channels},), eps={eps}"
        if axis == -1:
            return f"{self.function}({x}, {rest})"
        return f"{self.function}(torch.movedim({x}, {axis}, -1), {rest}).movedim(-1, {axis})"


class RMSNorm(Normalization):
    """x / √(mean(x²) + eps) over the channels, with no gain. `eps` is torch's for float32."""

    eps: Positive = _FLOAT32_EPSILON
    function: ClassVar[str] = "F.rms_norm"


class LayerNorm(Normalization):
    """`RMSNorm` after subtracting the channels' mean. For torch's own, add `>> Gain >> Bias`."""

    eps: Positive = 1e-5
    function: ClassVar[str] = "F.layer_norm"


class Softmax(Bond):
    """The softmax over the channels."""

    def true(self, inputs: Sequence[Operand]) -> Constants:
        root = math.sqrt(inputs[0].type.channels)
        return Constants(1 / root, (0.5,), [[root]])

    def emit(self, inputs: Shape, arguments: Sequence[str]) -> str:
        return f"F.softmax({arguments[0]}, {inputs[0].channel_axis})"
