"""Makes a `Batch` of whatever the user's arrays, function or loader gives."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from modspec.diagnostics import UsageError
from modspec.training.data.batches import IGNORED, Batch, Interface

TARGETS = re.compile(r"(?:targets?|labels?)(?:_(\d+))?")


class Batcher:
    """Takes `(inputs, targets)`, `(input, …, target, …)`, or a dict by name."""

    def __init__(self, model: Interface, origin: object) -> None:
        self._inputs, self._origin = model.inputs, origin
        self._is_causal, self._unfed = model.is_causal, model.unfed
        self._shifts: bool | None = None

    def __call__(self, given: object) -> Batch:
        count = len(self._inputs)
        if isinstance(given, Mapping):
            return self._checked(*self._by_name(given))
        if not isinstance(given, tuple | list) or len(given) < 2:
            raise UsageError(f"{self._origin} must give a pair of inputs and targets, or a dict")
        inputs, targets = given[0], given[1]
        if isinstance(inputs, Mapping):
            inputs = self._by_name(inputs)[0]
        elif len(given) > 2 or (count > 1 and not _is_several(inputs)):
            inputs, targets = given[:count], given[count:]
        return self._checked(inputs, targets)

    def names(self, available: Mapping[str, Any]) -> list[str]:
        """Those of a dict's keys that hold the inputs, in the model's order."""
        if unfed := [name for name in available if name in self._unfed]:
            raise UsageError(
                f"{self._origin} has `{unfed[0]}`, which the module would not be given; have its "
                "function return (module, example_inputs), with that among the example's keywords"
            )
        kinds = [tensor.kind if tensor else "" for tensor in self._inputs.values()]
        aliases = {"index": "input_ids", "mask": "attention_mask", "image": "pixel_values"}
        found = []
        for name, kind in zip(self._inputs, kinds, strict=True):
            options = [name, *["inputs"] * (len(kinds) == 1)]
            options += [aliases.get(kind, name)] * (kinds.count(kind) == 1)
            if not (present := [option for option in options if option in available]):
                wanted = " or ".join(f"`{option}`" for option in dict.fromkeys(options))
                has = ", ".join(available) or "none"
                raise UsageError(f"{self._origin} has nothing called {wanted}; it has {has}")
            found.append(present[0])
        return found

    def _by_name(self, given: Mapping[str, Any]) -> tuple[list[Any], list[Any]]:
        names = self.names(given)
        targets = [given[name] for name in target_names(given) if name not in names]
        if "input_ids" in names and self._is_causal and len(targets) < 2:
            targets = [self._next_tokens(given, targets, "attention_mask" in names)]
        return [given[name] for name in names], targets

    def _next_tokens(self, given: Mapping[str, Any], targets: list[Any], is_masked: bool) -> Tensor:
        """transformers' labels are the inputs themselves, and its models do the shifting."""
        tokens = self._tensor(given["input_ids"], "inputs")
        labels = self._tensor(targets[0], "labels") if targets else tokens
        if labels.shape != tokens.shape:
            return labels
        real = self._tensor(given.get("attention_mask", torch.ones_like(tokens)), "masks").bool()
        if not is_masked and (real[:, 1:] > real[:, :-1]).any():
            raise UsageError(f"{self._origin} pads on the left, and the model has no mask input")
        labels = labels.where(real, IGNORED)
        if self._shifts is None:  # The first batch decides for all.
            self._shifts = bool(((labels == tokens) | (labels == IGNORED)).all())
        if not self._shifts:
            return labels
        return F.pad(labels[:, 1:], (0, 1), value=IGNORED).where(real, IGNORED)

    def _checked(self, inputs: Any, targets: Any) -> Batch:
        batch = Batch(self._tensors(inputs, "inputs"), self._tensors(targets, "targets"))
        for number, tensor in enumerate(batch.tensors):
            if len(tensor) != batch.size:
                other = "of another input" if number < len(batch.inputs) else "targets"
                raise UsageError(
                    f"{self._origin} has {batch.size} inputs but {len(tensor)} {other}"
                )
        return batch

    def _tensors(self, values: Any, name: str) -> tuple[Tensor, ...]:
        several = values if _is_several(values) else [values]
        return tuple(self._tensor(each, name) for each in several)

    def _tensor(self, values: Any, name: str) -> Tensor:
        name = f"the {name} of {self._origin}"
        if not isinstance(values, Tensor):
            try:
                array = np.asarray(values)
            except ValueError:
                raise UsageError(f"{name} have different lengths; pad them") from None
            if array.dtype.kind not in "biuf":
                raise UsageError(f"{name} must be real numbers, not {array.dtype.name}")
            values = torch.from_numpy(array.astype("f4" if array.dtype.kind == "f" else "i8"))
        if values.is_complex():
            raise UsageError(f"{name} must be real numbers, not {values.dtype}")
        if not values.dim() or not values.numel():
            raise UsageError(f"{name} have shape {list(values.shape)}, and so hold no examples")
        is_float = values.is_floating_point()
        tensor: Tensor = values.detach().to("cpu", torch.float32 if is_float else torch.int64)
        if is_float and not tensor.sum().isfinite() and not tensor.isfinite().all():
            example = int((~tensor.isfinite()).nonzero()[0, 0])
            raise UsageError(f"{name} hold NaN or infinity, first at index {example}")
        return tensor


def target_names(available: Mapping[str, Any]) -> list[str]:
    """`targets` or `labels`, or several with numbers such as `targets_2`."""
    found = filter(None, map(TARGETS.fullmatch, available))
    return [match[0] for match in sorted(found, key=lambda match: int(match[1] or 0))]


def _is_several(values: object) -> bool:
    """Whether it holds batches, rather than being one as a list of examples."""
    return isinstance(values, tuple | list) and all(getattr(x, "ndim", 0) for x in values)


def check_alike(training: Batch, held_out: Batch, origin: object) -> None:
    """Lengths may differ, since a model's axes may be dynamic."""
    for name, *parts in zip(Batch._fields, training, held_out, strict=True):
        first, second = (
            ", ".join(f"{x.dtype} with {x.dim()} axes" for x in part) or "absent" for part in parts
        )
        if first != second:
            raise UsageError(f"the {name} of {origin} are {first} in training, {second} held out")
