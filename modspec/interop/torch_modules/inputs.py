"""A module's example inputs, what a spec declares for them, and more examples like them."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from modspec.diagnostics import UsageError
from modspec.shapes import Axis, TensorType

BATCH = 2
"""Of the examples that are traced. With one, a mistake about the batch axis would not show."""


@dataclass(frozen=True)
class Input:
    name: str
    position: int
    """Of the module's argument that it is, or is worked out from."""
    type: TensorType
    padding: Any = None
    """For a mask: what that argument holds at padding, or with `is_negated` at real positions."""
    is_negated: bool = False

    def declared(self, names: Mapping[tuple[bool, int, int], str]) -> TensorType:
        """With a name for each axis that may vary."""
        axes = [names.get(key, axis) if key else axis for axis, key in self.axis_keys()]
        return self.type.model_copy(update={"axes": tuple(axes)})

    def axis_keys(self) -> list[tuple[Axis, tuple[bool, int, int] | None]]:
        """Axes of one key are taken to vary together. Channels have none."""
        x, is_image = self.type, self.type.kind == "image"
        channel = x.channel_axis % len(x.axes) if x.kind in ("float", "image") else None
        return [
            (axis, None if number == channel else (is_image, number * is_image, int(axis)))
            for number, axis in enumerate(x.axes)
        ]

    def value(self, arguments: Sequence[Any]) -> Tensor:
        """As the spec takes it."""
        given: Tensor = arguments[self.position]
        if self.type.kind == "mask":
            return given.eq(self.padding) if self.is_negated else given.ne(self.padding)
        if self.type.kind == "index":
            return given.long()
        return given.float().reshape(len(given), *(given.shape[1:] or (1,)))

    def as_image(self) -> "Input":
        return dataclasses.replace(self, type=self.type.model_copy(update={"kind": "image"}))


def batched_positions(examples: Sequence[Any]) -> list[int]:
    """Other arguments, such as a causal mask, are taken to be the same at every call."""
    tensors = {n: x for n, x in enumerate(examples) if isinstance(x, Tensor) and x.dim()}
    if not tensors:
        raise UsageError("`example_inputs` must have a batch of examples in a tensor")
    first = next(iter(tensors.values()))

    def is_of_pairs(x: Tensor) -> bool:
        is_square = x is not first and x.dim() == 2 and len(x) == x.shape[1] > 1
        return is_square and any(x.equal(side) for side in (x.triu(1), x.tril())) and bool(x.any())

    return [n for n, x in tensors.items() if len(x) == len(first) and not is_of_pairs(x)]


def on_cpu(example: Any) -> Any:
    if not isinstance(example, Tensor):
        return example
    return example.detach().to("cpu", torch.float32 if example.is_floating_point() else None)


def resized(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Cut short, or repeated, along each of the first axes."""
    for axis, length in enumerate(shape):
        x = x.index_select(axis, torch.arange(length) % x.shape[axis])
    return x
