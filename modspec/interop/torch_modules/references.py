"""The module, and the example inputs, that a command line names."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from modspec.diagnostics import UsageError
from modspec.own_functions import import_reference, takes


def module_and_examples(
    reference: str, types: Sequence[tuple[str, list[int]]]
) -> tuple[nn.Module, Sequence[Any]]:
    """The examples are of these types, or come with the module, or are its `example_inputs`."""
    found, _ = import_reference(reference)
    if callable(found) and not isinstance(found, nn.Module):
        if not takes(found, 0):
            raise UsageError(f"{reference} takes arguments; name a function that builds it")
        found = found()
    module, examples = found if isinstance(found, tuple) and len(found) == 2 else (found, None)
    if types:
        return module, [_example(kind, axes) for kind, axes in types]
    if examples is None:
        examples = getattr(module, "example_inputs", None)
    if examples is None:
        fix = "give --input, or have the function return (module, example_inputs)"
        raise UsageError(f"{reference} has no example inputs; {fix}")
    return module, examples


def _example(kind: str, axes: list[int]) -> Tensor:
    if kind in ("float", "image"):
        return torch.randn(1, *axes)
    return torch.ones(1, *axes, dtype=torch.bool if kind == "mask" else torch.int64)
