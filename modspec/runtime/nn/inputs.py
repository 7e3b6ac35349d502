"""Checks a model's inputs against the spec, before a wrong one can broadcast or fail inside."""

import torch
from torch import Tensor

Declared = tuple[Tensor, str, tuple[int | str, ...]]
"""A tensor, and the kind and the axes that the spec gives it."""

_CONTENTS = {
    "float": "floating-point numbers",
    "image": "floating-point numbers",
    "index": "int64 or int32 indices",
    "mask": "booleans, or integers that are 0 for padding",
    "documents": "integers that number the documents",
}


def check_inputs(**inputs: Declared) -> None:
    seen: dict[str, tuple[str, list[int]]] = {}
    for name, (tensor, kind, axes) in inputs.items():
        if not isinstance(tensor, Tensor) or not _holds(tensor, kind):
            found = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
            raise TypeError(f"`{name}` must be a tensor of {_CONTENTS[kind]}; got {found}")

        # A lone vector cannot be mistaken for a batch of anything else.
        batch_axes = tensor.dim() - len(axes)
        fits = batch_axes >= (0 if kind == "float" and len(axes) == 1 else 1)
        lengths = {"batch": list(tensor.shape[: max(batch_axes, 0)])}
        for index, axis in enumerate(axes if fits else ()):
            if isinstance(axis, str):
                lengths[f"?{axis}"] = [tensor.shape[batch_axes + index]]
            elif tensor.shape[batch_axes + index] != axis:
                fits = False
        if not fits:
            expected = ", ".join(["batch", *map(str, axes)])
            raise ValueError(f"`{name}` must have shape [{expected}]; got {list(tensor.shape)}")

        for axis, length in lengths.items():
            other, known = seen.setdefault(axis, (name, length))
            if known != length:
                raise ValueError(
                    f"the {axis} axis is {known} in `{other}` but {length} in `{name}`"
                )


def _holds(tensor: Tensor, kind: str) -> bool:
    if kind in ("index", "documents"):
        return tensor.dtype in (torch.int64, torch.int32)
    return tensor.is_floating_point() == (kind != "mask")
