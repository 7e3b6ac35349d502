"""Reads one model, untrained and then briefly trained. No reading rests on the check's estimate."""

import math
import warnings
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple, cast

import torch
from torch import Tensor
from tqdm import tqdm

from modspec import ir
from modspec.analysis.circuit import Signal, Signals, key_of, pattern
from modspec.analysis.report import PartReport
from modspec.diagnostics import Span
from modspec.loading import optimizer_for
from modspec.training.data.batches import Batch, Data, Order
from modspec.training.loop import descend
from modspec.training.objective import as_tuple
from modspec.training.sizes import Size
from modspec.verification.execution import Executor, Values, at_size, random_inputs

Quantity = Literal["untrained size", "size", "movement", "descent", "sensitivity"]

_NUDGE = 1e-2
_POWER_STEPS = 3


class Reading(NamedTuple):
    quantity: Quantity
    key: Hashable
    """The same at every size."""
    part: str
    span: Span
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


def measure_all(
    sizes: Sequence[Size], protocol: Protocol, seeds: int
) -> dict[Size, list[list[Reading]]]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "skipped a step")  # The readings say so.
        return {
            size: [list(_Probe(size, protocol, seed).readings()) for seed in range(seeds)]
            for size in tqdm(sizes, "probe", leave=False, disable=None, unit="size")
        }


class _Probe:
    """Trains on one batch, so that the steps add up as a long run's do once it finds a signal."""

    def __init__(self, size: Size, protocol: Protocol, seed: int) -> None:
        self._size, self._report, self._protocol = size, size.report, protocol
        self._model = size.model(seed).to(protocol.device).eval()
        for layer in self._model.modules():
            if getattr(layer, "track_running_stats", False):
                layer.train()  # Running statistics would be those of the untrained model.
        self._executor = Executor(size.report, size.package, self._model)
        # The same examples at every size, whatever randomness the weights took.
        torch.manual_seed(seed)
        if protocol.data:
            batch = next(protocol.data.batches(Order(protocol.batch_size, seed)))
            self._inputs, self._targets = map(list, batch.to(protocol.device))
        else:
            inputs = random_inputs(size.report, protocol.batch_size, protocol.length)
            self._inputs, self._targets = [x.to(protocol.device) for x in inputs.values()], []

    def readings(self) -> Iterator[Reading]:
        report, model = self._report, self._model
        with torch.no_grad():
            outputs = self._outputs()
        planned = sum(output.size for output in report.whole.outputs)
        yield Reading(
            "untrained size", "", "the output", report.model.span, _rms(outputs), planned, True
        )

        if not self._protocol.data:
            self._targets = list(map(_random_target, outputs, report.whole.outputs))
        optimizer, steps = optimizer_for(model), self._protocol.steps
        for _ in descend(optimizer, lambda _: self._backward()[0], steps, schedule=lambda *_: 1):
            pass
        yield from self._movements()

        inputs = dict(zip(report.whole.inputs, self._inputs, strict=True))
        values = self._executor.run(report.whole, inputs)
        for part in report.parts:
            name, found = key_of(part.path), _typical(values, part.region.outputs)
            yield Reading("size", name, name, part.node.span, found, part.size)
        yield from (self._sensitivity(part, values) for part in report.declared)

    def _outputs(self, weights: dict[str, Tensor] | None = None) -> list[Tensor]:
        found = torch.func.functional_call(self._model, weights or {}, tuple(self._inputs))
        return list(as_tuple(found))

    def _backward(self) -> tuple[Tensor, float]:
        """Return the loss, and the most that it can fall if the outputs move by an RMS of 1."""
        self._model.zero_grad()
        objective, outputs = self._size.objective, self._outputs()
        batch = Batch(tuple(self._inputs), tuple(self._targets))
        given = tuple(outputs) if outputs[1:] else outputs[0]
        loss = objective.share(given, batch, objective.counts(batch))
        moving = [output for output in outputs if output.requires_grad]
        gradients = torch.autograd.grad(loss, moving, materialize_grads=True)
        torch.autograd.backward(moving, gradients)
        return loss, max(_rms([gradient]) * gradient.numel() for gradient in gradients)

    @torch.no_grad()
    def _step(self) -> dict[str, Tensor]:
        """One step from rest, which the rate of 1 makes the duality map of the gradient."""
        # Enforcing a bound would take back part of it, which is no fault of the scales.
        plan = cast(Any, self._model).weight_plan
        vars(self._model)["weight_plan"] = [replace(weight, bound=None) for weight in plan]
        before = {key: p.clone() for key, p in self._model.named_parameters()}
        optimizer_for(self._model, lr=1.0, weight_decay=0.0).step()
        step = {key: p - before[key] for key, p in self._model.named_parameters()}
        self._model.load_state_dict(before, strict=False)
        return step

    def _movements(self) -> Iterator[Reading]:
        """How far a step in all the copies of a weight moves the output, and how far downhill."""
        (_, slope), step = self._backward(), self._step()
        weights = dict(self._model.requires_grad_(False).named_parameters())
        falls = {
            k: -(w.grad * step[k]).sum().item() for k, w in weights.items() if w.grad is not None
        }
        still, steps = self._outputs(), self._report.circuit.steps(self._report.whole)
        matrices = (w for s in reversed(steps) for w in s.weights if len(w.weight.shape) > 1)
        last = next(matrices, None)
        for site, copies in self._report.sites().items():
            nudge = _NUDGE * min(1, *(w.norm / w.scale for w in copies))
            moved = self._outputs({w.key: weights[w.key] + nudge * step[w.key] for w in copies})
            movement = _rms(list(map(torch.sub, moved, still))) / nudge
            descent = slope and sum(falls.get(w.key, 0.0) for w in copies) / slope
            first, share = copies[0], sum(w.share for w in copies)
            name, span = pattern(first.path, "*"), first.span
            yield Reading("movement", site, name, span, movement, share, may_be_low=True)
            # A softmax or a normalisation may cancel a bias, and does no harm by it.
            yield Reading("descent", site, name, span, descent, share, may_be_low=first.is_bias)
            if last in copies:
                # Random rows miss most of a wide input, so a large factor can hide behind them.
                turned = movement * first.start / sum(w.scale for w in copies)
                part = f"the output, were {name} aligned"
                yield Reading("untrained size", site, part, span, turned, 1.0, may_be_low=True)

    def _sensitivity(self, part: PartReport, values: Values) -> Reading:
        """How much the part stretches a change of its input that training would favour.

        Each position's change has the same size and points where it has the most effect, as it
        does after a dualized step. The largest over a tuple's parts counts.
        """
        node, region = part.node, part.region
        assert isinstance(node, ir.WithSensitivity)

        def stretch(signal_number: int) -> float:
            signal = region.inputs[signal_number]
            x = values[signal]
            length = _NUDGE * (_typical(values, (signal,)) or 1)
            direction = torch.randn_like(x)
            for _ in range(_POWER_STEPS):
                nudge = at_size(direction, signal, length).requires_grad_()
                after = self._executor.run(region, values | {signal: x + nudge})
                change = {s: after[s] - values[s] for s in region.outputs}
                if not any(each.requires_grad for each in change.values()):
                    return 0.0
                energy = sum(each.square().sum() for each in change.values())
                (direction,) = torch.autograd.grad(energy, nudge)  # type: ignore[arg-type]
            return _typical(change, region.outputs) / length

        floats = [n for n, signal in enumerate(region.inputs) if values[signal].is_floating_point()]
        steps = self._report.circuit.steps(region)
        starts_small = any(weight.start < 1 for step in steps for weight in step.weights)
        name = f"{key_of(part.path) or 'the model'}, line {node.span.line}"
        measured = max(map(stretch, floats), default=node.sensitivity)
        key = name, node.span
        return Reading(
            "sensitivity", key, name, node.span, measured, node.sensitivity, starts_small
        )


def _random_target(output: Tensor, signal: Signal) -> Tensor:
    """Half of it is the same at every position, which gives pooled layers something to learn."""
    shape = [1] * output.dim()
    shape[0], shape[signal.type.channel_axis] = len(output), signal.type.channels
    return (torch.randn_like(output) + torch.randn(shape, device=output.device)) / math.sqrt(2)


def _rms(tensors: Sequence[Tensor]) -> float:
    return sum(torch.linalg.vector_norm(x).item() / math.sqrt(x.numel()) for x in tensors)


def _typical(values: Values, signals: Signals) -> float:
    """The RMS over all examples and positions, summed over a tuple."""
    return _rms(tuple(values[signal] for signal in signals))
