"""The types of the values that flow through a model."""

import math
from typing import Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, SkipValidation

Kind = Literal["float", "image", "index", "mask"]
Axis = int | str
"""A length, or the name of one that is known only at run time."""


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


class Routing(NamedTuple):
    value: str
    """The name of the value that holds each token's choices of expert."""
    experts: int


class TensorType(Frozen):
    """One example's tensor. The batch axis is left out."""

    kind: Kind
    axes: SkipValidation[tuple[Axis, ...]]
    """Not validated, which would turn each `formulas.Size` into a plain `int`."""
    has_heads: bool = False
    """Whether the last three axes are heads, time and channels."""

    is_packed: bool = False
    """Whether, as a mask, it numbers the documents of a sequence."""
    routing: SkipValidation[Routing | None] = None
    """Inside `Experts`, where the axis before the channels is that of a token's choices."""

    @property
    def declared_kind(self) -> str:
        return "documents" if self.is_packed else self.kind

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
            return self.axes[-2] if len(self.axes) > 1 and not self.routing else None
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
        where = " in heads" * self.has_heads + " among experts" * bool(self.routing)
        return f"{self.declared_kind}[{axes}]{where}"


Shape = tuple[TensorType, ...]
"""One tensor, or a flat tuple of several."""


def describe(shape: Shape) -> str:
    return str(shape[0]) if len(shape) == 1 else f"({', '.join(map(str, shape))})"
