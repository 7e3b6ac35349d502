"""The loss of a model's outputs."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from modspec.diagnostics import UsageError
from modspec.files import digest
from modspec.own_functions import import_reference, takes
from modspec.shapes import Shape
from modspec.training.data.batches import IGNORED, Batch

LossFunction = Callable[[Any, Any], Tensor]
"""From the outputs and the targets, each a tensor or a tuple, to the mean loss of a batch."""


class OwnLoss:
    def __init__(self, given: LossFunction | str) -> None:
        """`given` may be `FILE.py:NAME`."""
        self.function: LossFunction
        self.function, code = import_reference(given) if isinstance(given, str) else (given, "")
        if not takes(self.function, 2):
            raise UsageError("the loss must be a function of (outputs, targets)")
        with contextlib.suppress(OSError, TypeError):  # Not every function has its source.
            code = code or inspect.getsource(self.function)
        name = getattr(self.function, "__qualname__", type(self.function).__qualname__)
        self.identity = f"{name} {digest(code.encode())[:16]}"


@dataclass(frozen=True)
class Objective:
    """The sum over the outputs of a mean: cross-entropy for integers, and else squared error."""

    outputs: Shape
    own: OwnLoss | None = None

    def name(self, batch: Batch) -> str:
        kinds = (
            "squared error" if y.is_floating_point() else "cross-entropy" for y in batch.targets
        )
        return "loss" if self.own else " + ".join(kinds)

    def counts(self, batch: Batch) -> list[int]:
        """How many things each term is a mean over."""
        if self.own:
            return [batch.size]
        return [
            y.numel() if y.is_floating_point() else int(y.ne(IGNORED).count_nonzero())
            for y in batch.targets
        ]

    def share(self, outputs: Any, batch: Batch, totals: Sequence[float]) -> Tensor:
        """What this batch adds to the loss of a larger one, whose `counts` are `totals`."""
        if self.own:
            targets = batch.targets[0] if len(batch.targets) == 1 else batch.targets
            loss = self.own.function(outputs, targets)
            if not isinstance(loss, Tensor) or loss.numel() != 1:
                raise UsageError("the loss must return a tensor of one number, its batch's mean")
            return loss.reshape(()) * (batch.size / totals[0])
        parts = zip(as_tuple(outputs), self._class_axes, batch.targets, totals, strict=True)
        first, *others = (_summed(x, axis, y) / (total or 1) for x, axis, y, total in parts)
        return sum(others, first)

    def right_answers(self, outputs: Any, batch: Batch) -> Tensor | None:
        """If the model chooses among classes, how many of its choices are right."""
        if self.own or len(batch.targets) != 1 or batch.targets[0].is_floating_point():
            return None
        return batch.targets[0].eq(outputs.argmax(self._class_axes[0])).sum()

    @functools.cached_property
    def _class_axes(self) -> list[int]:
        return [1 if output.kind == "image" else -1 for output in self.outputs]


def as_tuple(outputs: Any) -> tuple[Tensor, ...]:
    return outputs if isinstance(outputs, tuple) else (outputs,)


def _summed(outputs: Tensor, class_axis: int, targets: Tensor) -> Tensor:
    if targets.is_floating_point():
        return F.mse_loss(outputs, targets.view_as(outputs), reduction="sum")
    logits = outputs if class_axis == -1 else outputs.movedim(class_axis, -1)
    return F.cross_entropy(logits.flatten(0, -2), targets.flatten(), reduction="sum")
