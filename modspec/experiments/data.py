"""Batches of examples, and a model's loss on them."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Batch(NamedTuple):
    """Examples along the first axis. Each tensor is float32 or int64."""

    inputs: Tensor
    targets: Tensor

    def select(self, rows: Tensor | slice) -> "Batch":
        return Batch(self.inputs[rows], self.targets[rows])

    def to(self, device: torch.device) -> "Batch":
        return Batch(self.inputs.to(device), self.targets.to(device))


@dataclass(frozen=True)
class Data:
    draw: Callable[[int, torch.Generator], Batch]
    """A training batch of the given size, on the CPU."""
    held_out: Batch
    """A fixed sample that is never trained on."""
    extremes: Batch
    """The lowest and the highest input, and the same of the targets, as far as they are known."""
    fingerprint: str
    """Changes when the examples do."""
    params: Mapping[str, int] = field(default_factory=dict)
    """Values for a spec that has params of these names."""

    @property
    def loss_name(self) -> str:
        return "squared error" if self.held_out.targets.is_floating_point() else "cross-entropy"


def loss(model: nn.Module, batch: Batch, class_axis: int = -1) -> Tensor:
    return output_loss(model(batch.inputs), batch.targets, class_axis)


def output_loss(outputs: Tensor, targets: Tensor, class_axis: int) -> Tensor:
    """The mean cross-entropy for integer targets, and otherwise the mean squared error."""
    if targets.is_floating_point():
        return F.mse_loss(outputs, targets.reshape(outputs.shape))
    return F.cross_entropy(outputs.movedim(class_axis, -1).flatten(0, -2), targets.flatten())


@torch.no_grad()
def evaluate(model: nn.Module, examples: Batch, batch_size: int, class_axis: int = -1) -> float:
    """The loss in evaluation mode, a batch at a time."""
    was_training, count = model.training, len(examples.inputs)
    model.eval()
    batches = (examples.select(slice(i, i + batch_size)) for i in range(0, count, batch_size))
    total = sum(loss(model, batch, class_axis).item() * len(batch.inputs) for batch in batches)
    model.train(was_training)
    return total / count


def extremes(*batches: Batch) -> Batch:
    def of(tensors: tuple[Tensor, ...]) -> Tensor:
        ends = torch.stack([end for tensor in tensors for end in tensor.aminmax()])
        return torch.stack([ends.min(), ends.max()])

    return Batch(*map(of, zip(*batches, strict=True)))


def fingerprint(*contents: Tensor | str) -> str:
    hashed = hashlib.sha256()
    for content in contents:
        if isinstance(content, str):
            hashed.update(content.encode())
        else:
            hashed.update(f"{content.dtype}{list(content.shape)}".encode())
            hashed.update(content.contiguous().numpy().data)
    return hashed.hexdigest()
