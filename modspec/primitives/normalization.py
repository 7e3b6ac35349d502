"""Bonds that set the size of their input."""

import math
from collections.abc import Sequence

from modspec.primitives.base import Bond, Constants, Positive
from modspec.shapes import Shape

_FLOAT32_EPSILON = 2.0**-23


class RMSNorm(Bond):
    """x / √(mean(x²) + eps) over the channels, with no gain. The default `eps` is torch's."""

    eps: Positive = _FLOAT32_EPSILON

    def true(self, inputs: Shape, sizes: Sequence[float]) -> Constants:
        root = math.sqrt(self.eps)
        return Constants(math.sin(math.atan2(sizes[0], root)), (1 / root,))

    def nominal(self, inputs: Shape, sizes: Sequence[float]) -> Constants:
        return Constants(1.0, (1.0,))

    def assumptions(self) -> tuple[str, ...]:
        return () if self.eps >= 1 else ("the input of `RMSNorm` has an RMS of about 1 or more",)

    def emit(self, inputs: Shape, arguments: Sequence[str]) -> str:
        x, rest = arguments[0], f"({inputs[0].channels},)"
        if self.eps != _FLOAT32_EPSILON:
            rest += f", eps={self.eps!r}"
        if inputs[0].kind == "image":
            axis = -len(inputs[0].axes)
            return f"F.rms_norm(torch.movedim({x}, {axis}, -1), {rest}).movedim(-1, {axis})"
        return f"F.rms_norm({x}, {rest})"
