"""The module, and the example inputs, that a command line names."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from modspec.diagnostics import UsageError
from modspec.interop.calls import ExampleInputs, with_examples
from modspec.own_functions import import_reference, takes


def module_and_examples(
    reference: str, types: Sequence[tuple[str, list[int]]]
) -> tuple[nn.Module, ExampleInputs]:
    """The examples are of these types, or come with the module, or are its `example_inputs`."""
    found, _ = import_reference(reference)
    if callable(found) and not isinstance(found, nn.Module):
        if not takes(found, 0):
            raise UsageError(f"{reference} takes arguments; name a function that builds it")
        found = found()
    module, examples = with_examples(found)
    if types:
        return module, [_example(kind, axes) for kind, axes in types]
    if examples is None:
        fix = "give --input, or have the function return (module, example_inputs)"
        raise UsageError(f"{reference} has no example inputs; {fix}")
    return module, examples


def _example(kind: str, axes: list[int]) -> Tensor:
    if kind in ("float", "image"):
        return torch.randn(1, *axes)
    return torch.ones(1, *axes, dtype=torch.bool if kind == "mask" else torch.int64)
