"""Reads one model, untrained and then briefly trained. No reading rests on the check's estimate."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from modspec.diagnostics import Span
from modspec.interop.calls import tensors_in
from modspec.training.data.batches import Batch, Data, Order
from modspec.training.loop import descend
from modspec.training.sizes import Trainable

Quantity = Literal["untrained size", "size", "movement", "descent", "sensitivity"]

NUDGE = 1e-2


class Reading(NamedTuple):
    quantity: Quantity
    key: Hashable
    """The same at every size."""
    part: str
    span: Span | None
    """None for a module that has no spec."""
    measured: float
    planned: float
    may_be_low: bool = False


class Protocol(NamedTuple):
    data: Data | None
    """Without any, the model learns to map random inputs to random outputs."""
    batch_size: int
    length: int
    """Of the dynamic axes of random inputs."""
    steps: int
    device: torch.device


class Site(NamedTuple):
    """All the copies that a stack has of one weight."""

    key: Hashable
    name: str
    span: Span | None
    weights: Sequence[str]
    share: float
    """Of the model's mass."""
    room: float
    """The rate at which a step would move a copy by all of its planned norm."""
    is_bias: bool
    steps_to_align: float = 0.0
    """For the last matrix: how many steps at rate 1 amount to its starting norm."""


class Probe(ABC):
    """Trains on one batch, so that the steps add up as a long run's do once it finds a signal."""

    def __init__(self, size: Trainable, protocol: Protocol, seed: int) -> None:
        self._size, self._protocol = size, protocol
        self._model = size.model(seed).to(protocol.device).eval()
        for layer in self._model.modules():
            if getattr(layer, "track_running_stats", False):
                layer.train()  # Running statistics would be those of the untrained model.
            elif isinstance(layer, nn.RNNBase):
                layer.train().dropout = 0  # cuDNN has no backward pass in evaluation mode.
        # The same examples at every size, whatever randomness the weights took.
        torch.manual_seed(seed)
        if protocol.data:
            batch = next(protocol.data.batches(Order(protocol.batch_size, seed)))
            self._inputs, self._targets = map(list, batch.to(protocol.device))
        else:
            self._inputs, self._targets = [x.to(protocol.device) for x in self._example()], []

    @abstractmethod
    def _example(self) -> Sequence[Tensor]:
        """Inputs for when there are no data."""

    @abstractmethod
    def _planned_output(self) -> tuple[Span | None, float]:
        """Where the model is declared, and its output's planned size."""

    @abstractmethod
    def _sites(self) -> Iterator[Site]: ...

    @abstractmethod
    def _optimizer(self, *, is_measured: bool, **settings: Any) -> torch.optim.Optimizer:
        """A new one. `is_measured` says that its one step is to be read."""

    def readings(self) -> Iterator[Reading]:
        with torch.no_grad():
            outputs = self._outputs()
        span, planned = self._planned_output()
        yield Reading("untrained size", "", "the output", span, rms(outputs), planned, True)

        if not self._protocol.data:
            axes = (output.channel_axis for output in self._size.objective.outputs)
            self._targets = list(map(_random_target, outputs, axes))
        optimizer, steps = self._optimizer(is_measured=False), self._protocol.steps
        for _ in descend(optimizer, lambda _: self._backward()[0], steps, schedule=lambda *_: 1):
            pass
        yield from self._movements()

    def _results(self, weights: dict[str, Tensor] | None = None) -> Any:
        return torch.func.functional_call(self._model, weights or {}, tuple(self._inputs))

    def _outputs(self, weights: dict[str, Tensor] | None = None) -> list[Tensor]:
        return _measurable(self._results(weights))

    def _backward(self) -> tuple[Tensor, float]:
        """Return the loss, and the most that it can fall if the outputs move by an RMS of 1."""
        self._model.zero_grad()
        objective, results = self._size.objective, self._results()
        batch = Batch(tuple(self._inputs), tuple(self._targets))
        loss = objective.share(results, batch, objective.counts(batch))
        moving = [output for output in _measurable(results) if output.requires_grad]
        gradients = torch.autograd.grad(loss, moving, retain_graph=True, materialize_grads=True)
        torch.autograd.backward(loss)
        return loss, max(rms([gradient]) * gradient.numel() for gradient in gradients)

    @torch.no_grad()
    def _step(self) -> dict[str, Tensor]:
        """One step from rest, which the rate of 1 makes the duality map of the gradient."""
        before = {key: p.clone() for key, p in self._model.named_parameters()}
        self._optimizer(is_measured=True, lr=1.0, weight_decay=0.0).step()
        step = {key: p - before[key] for key, p in self._model.named_parameters()}
        self._model.load_state_dict(before, strict=False)
        return step

    def _movements(self) -> Iterator[Reading]:
        """How far a step in all the copies of a weight moves the output, and how far downhill."""
        (_, slope), step, sites = self._backward(), self._step(), list(self._sites())
        weights = dict(self._model.requires_grad_(False).named_parameters())
        falls = {
            k: -(w.grad * step[k]).sum().item() for k, w in weights.items() if w.grad is not None
        }
        still = self._outputs()
        for key, name, span, copies, share, room, is_bias, steps_to_align in sites:
            nudge = NUDGE * min(1, room)
            moved = self._outputs({each: weights[each] + nudge * step[each] for each in copies})
            movement = rms(list(map(torch.sub, moved, still))) / nudge
            descent = slope and sum(falls.get(each, 0.0) for each in copies) / slope
            yield Reading("movement", key, name, span, movement, share, may_be_low=True)
            # A softmax or a normalisation may cancel a bias, and does no harm by it.
            yield Reading("descent", key, name, span, descent, share, may_be_low=is_bias)
            if steps_to_align:
                # Random rows miss most of a wide input, so a large factor can hide behind them.
                turned, part = movement * steps_to_align, f"the output, were {name} aligned"
                yield Reading("untrained size", key, part, span, turned, 1.0, may_be_low=True)


def _measurable(results: Any) -> list[Tensor]:
    return [x for x in tensors_in(results) if x.is_floating_point() and x.dim()]


def _random_target(output: Tensor, channel_axis: int) -> Tensor:
    """Half of it is the same at every position, which gives pooled layers something to learn."""
    shape = [1] * output.dim()
    shape[0], shape[channel_axis] = len(output), output.shape[channel_axis]
    return (torch.randn_like(output) + torch.randn(shape, device=output.device)) / math.sqrt(2)


def rms(tensors: Sequence[Tensor]) -> float:
    return sum(torch.linalg.vector_norm(x).item() / math.sqrt(x.numel()) for x in tensors)
