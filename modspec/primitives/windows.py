"""What convolutions and pooling share: windows that slide over an image."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from modspec.primitives.base import Count, Misfit, Natural
from modspec.shapes import Axis, TensorType

Extent = Annotated[
    Count | tuple[Count, Count], Field(description="a whole number above 0, or a pair of them")
]
Margin = Annotated[
    Natural | tuple[Natural, Natural], Field(description="a whole number, or a pair of them")
]


def for_each_axis(setting: int | tuple[int, int], axes: Sequence[Axis]) -> tuple[int, ...]:
    if isinstance(setting, int):
        return (setting,) * len(axes)
    if len(axes) != 2:
        raise Misfit("is given a pair, which is for two axes", "give it one number")
    return setting


def spatial_axes(image: TensorType, *counts: int) -> tuple[Axis, ...]:
    if len(image.axes) - 1 not in counts:
        wanted = " or ".join(map(str, counts))
        fix = "declare an image with its channels first, as in `image[3, 32, 32]`"
        raise Misfit(f"needs {wanted} axes after the channels", fix)
    return image.axes[1:]


def length_after(axis: Axis, reach: int, stride: int, padding: int = 0) -> Axis:
    """The length of an axis once a window that covers `reach` entries has slid over it."""
    lost = reach - 1 - 2 * padding
    if isinstance(axis, int):
        if axis <= lost:
            problem = f"has a window of {reach}, longer than an axis of {axis + 2 * padding}"
            raise Misfit(problem, "use a smaller kernel, more padding or a larger input")
        return (axis - lost - 1) // stride + 1
    # A dynamic length is taken to be a multiple of the stride.
    offset = (-lost - 1) // stride + 1
    divided = f"{axis}/{stride}" if stride > 1 else axis
    return f"({divided}{offset:+})" if offset else divided


def stretched(axis: Axis, factor: int) -> Axis:
    if isinstance(axis, int) or factor == 1:
        return axis * factor
    undone = axis.removesuffix(f"/{factor}")
    return undone if undone != axis else f"{axis}*{factor}"
