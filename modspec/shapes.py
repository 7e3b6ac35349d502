"""The types of the values that flow through a model."""

import math
from typing import Literal

from pydantic import BaseModel, ConfigDict

Kind = Literal["float", "image", "index", "mask"]
Axis = int | str
"""A length, or the name of one that is known only at run time."""


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


class TensorType(Frozen):
    """One example's tensor. The batch axis is left out."""

    kind: Kind
    axes: tuple[Axis, ...]
    has_heads: bool = False
    """Whether the last three axes are heads, time and channels."""

    @property
    def channels(self) -> int:
        channels = self.axes[self.channel_axis]
        assert isinstance(channels, int)
        return channels

    @property
    def channel_axis(self) -> int:
        """Counted from the end, so that it holds with any batch axes."""
        return -len(self.axes) if self.kind == "image" else -1

    @property
    def time(self) -> Axis | None:
        """The axis that a mask would cover, if it has one."""
        if self.kind == "float":
            return self.axes[-2] if len(self.axes) > 1 else None
        has_one = len(self.axes) == 2 if self.kind == "image" else self.axes
        return self.axes[-1] if has_one else None

    def positions(self, length: int) -> int:
        """How many vectors of channels it holds, if each dynamic axis has this `length`."""
        return math.prod(length if isinstance(a, str) else a for a in self.axes) // self.channels

    def with_channels(self, channels: int) -> "TensorType":
        axes = list(self.axes)
        axes[self.channel_axis] = channels
        return self.model_copy(update={"axes": tuple(axes)})

    def __str__(self) -> str:
        axes = ", ".join(f"?{axis}" if isinstance(axis, str) else str(axis) for axis in self.axes)
        return f"{self.kind}[{axes}]" + (" in heads" if self.has_heads else "")


Shape = tuple[TensorType, ...]
"""One tensor, or a flat tuple of several."""


def describe(shape: Shape) -> str:
    return str(shape[0]) if len(shape) == 1 else f"({', '.join(map(str, shape))})"
