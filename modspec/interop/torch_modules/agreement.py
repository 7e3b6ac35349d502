"""Checks that a generated model computes what the module does, on inputs that it has not seen."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from modspec.interop.calls import Call, tensors_in
from modspec.interop.torch_modules.inputs import Input, resized
from modspec.interop.torch_modules.tracing import Trace
from modspec.interop.torch_modules.translation import LOSSES

_TOLERANCE = 1e-3
_BATCH = 3


class Trial:
    def __init__(
        self, trace: Trace, inputs: Sequence[Input], outputs: Sequence[int | None], rows: int
    ) -> None:
        """`rows` is the fewest that any table has."""
        self._trace, self._inputs, self._outputs, self._rows = trace, inputs, outputs, rows

    def arguments(self, lengths: Mapping[object, int], padding: str = "") -> list[Any]:
        """Like the examples, but for the `lengths` of some axes. Padding is "left" or "right"."""
        found = list(self._trace.examples)
        for position in self._trace.batched:
            own = [each for each in self._inputs if each.position == position]
            example = found[position]
            keys = own[0].axis_keys() if own else [(n, (False, 0, n)) for n in example.shape[1:]]
            shape = [_BATCH, *(lengths.get(key, int(axis)) for axis, key in keys)][: example.dim()]
            x = resized(example, shape)
            if own and own[0].type.kind == "index":
                x = torch.randint_like(x, self._rows)
            elif x.is_floating_point() and not any(each.type.kind == "mask" for each in own):
                x = torch.randn_like(x) * (float(example.square().mean().sqrt()) or 1.0)
            for mask in (each for each in own if each.type.kind == "mask"):
                x = self._padded(x, mask, padding, is_tokens=own[0].type.kind == "index")
            found[position] = x
        return found

    def _padded(self, x: Tensor, mask: Input, padding: str, *, is_tokens: bool) -> Tensor:
        length = x.shape[-1]
        real = (
            torch.arange(length)
            < (length - torch.arange(_BATCH) * (length // _BATCH) * bool(padding))[:, None]
        )
        real = real.flip(-1) if padding == "left" else real
        if is_tokens:
            return x.where(x != mask.padding, (mask.padding + 1) % self._rows).where(
                real, mask.padding
            )
        return (real != mask.is_negated).to(x.dtype)

    def expected(self, arguments: Sequence[Any]) -> list[Tensor] | None:
        """The module's outputs, or None if it does not take these arguments."""
        call = self._trace.call(arguments).map(torch.clone)
        try:
            if self._outputs == [None]:
                return [_scored(self._trace.module, call)]
            tensors = list(tensors_in(self._trace.module(*call.args, **call.kwargs)))
        except Exception:  # noqa: BLE001  Its own code may refuse a size in any way.
            return None
        return [tensors[number] for number in self._outputs if number is not None]

    def error(
        self, model: nn.Module, arguments: Sequence[Any], expected: Sequence[Tensor]
    ) -> float:
        """The largest relative difference in any output, at the real positions."""
        inputs = [each.value(arguments) for each in self._inputs]
        try:
            outputs = list(tensors_in(model(*inputs)))
        except (ValueError, RuntimeError, IndexError):
            return torch.inf
        masks = [
            x for x, each in zip(inputs, self._inputs, strict=True) if each.type.kind == "mask"
        ]
        errors = []
        for ours, theirs in zip(outputs, expected, strict=True):
            if ours.numel() != theirs.numel():
                return torch.inf
            pair = torch.stack([ours, theirs.reshape(ours.shape).float()], -1)
            for mask in masks:
                if ours.dim() > 2 and ours.shape[:2] == mask.shape:
                    pair = pair[mask]
                    break
            difference = (pair[..., 0] - pair[..., 1]).norm()
            errors.append(
                float(difference / pair[..., 1].norm().clamp(min=1e-6)) if difference else 0.0
            )
        return max(errors) if all(map(math.isfinite, errors)) else torch.inf

    def agrees(self, model: nn.Module, arguments: Sequence[Any]) -> bool | None:
        """None if the module does not take these arguments."""
        expected = self.expected(arguments)
        return None if expected is None else self.error(model, arguments, expected) <= _TOLERANCE


def _scored(module: nn.Module, call: Call) -> Tensor:
    """What a module that returns only a loss takes it of."""
    found: list[Tensor] = []

    class Watcher(TorchFunctionMode):
        def __torch_function__(
            self, function: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if {function.__name__, f"{function.__name__}_loss"} & LOSSES:
                found.append(args[0])
            return function(*args, **(kwargs or {}))

    with Watcher():
        module(*call.args, **call.kwargs)
    return found[0]
