"""Measures, in a briefly trained model, what the checker only predicts."""

import math
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Literal, NamedTuple

import torch

from modspec import ir
from modspec.analysis.circuit import Signals
from modspec.analysis.report import PartReport, Report, key_of
from modspec.diagnostics import Span
from modspec.experiments.data import Data, loss
from modspec.experiments.execution import Executor, Values, at_size, position_sizes, random_inputs
from modspec.experiments.sizes import Size
from modspec.primitives.normalization import Normalization

Quantity = Literal["size", "movement", "sensitivity"]

_NUDGE = 1e-2
_POWER_STEPS = 3
_MOST_GROWTH = {"size": 2.0, "sensitivity": 2.0, "movement": 3.5}
_MOST_FADING = 6.0
_MOST_EXCESS, _LEAST_SENSITIVITY = 4.0, 1 / 8


class Reading(NamedTuple):
    part: str
    span: Span
    quantity: Quantity
    measured: float
    predicted: float
    can_be_low: bool = True

    @property
    def ratio(self) -> float:
        return (
            self.measured / self.predicted if self.predicted else math.inf if self.measured else 1
        )


class Fault(NamedTuple):
    reading: Reading
    problem: str


def measure(
    size: Size, data: Data | None, batch_size: int, steps: int, device: torch.device
) -> list[Reading]:
    """Without data, the model learns to map random inputs to random outputs."""
    report, model = size.report, size.model(0, device).eval()
    executor, optimizer = Executor(report, size.package, model), size.optimizer(model)
    order = torch.Generator().manual_seed(0)

    def backward() -> Values:
        model.zero_grad()
        if data:
            batch = data.draw(batch_size, order).to(device)
            torch.autograd.backward(loss(model, batch, size.class_axis))
            return {report.whole.inputs[0]: batch.inputs}
        inputs = {s: x.to(device) for s, x in random_inputs(report, batch_size).items()}
        values = executor.run(report.whole, inputs)
        misses = [values[s] - torch.randn_like(values[s]) for s in report.whole.outputs]
        torch.autograd.backward([miss.square().mean() for miss in misses])
        return inputs

    for _ in range(steps):
        backward()
        optimizer.step()
    inputs = backward()

    # One step from rest, which the rate of 1 makes the duality map of this batch's gradient.
    before = {key: p.detach().clone() for key, p in model.named_parameters()}
    size.optimizer(model, lr=1.0, weight_decay=0.0).step()
    step = {key: p.detach() - before[key] for key, p in model.named_parameters()}
    model.load_state_dict(before)
    model.requires_grad_(False)
    values = executor.run(report.whole, inputs)

    def movement(part: PartReport) -> float:
        prefix = f"{key_of(part.path)}."
        moved = {key: before[key] + _NUDGE * step[key] for key in step if key.startswith(prefix)}
        after = executor.run(report.whole, inputs, moved)
        change = {s: after[s] - values[s] for s in report.whole.outputs}
        return _typical(change, report.whole.outputs) / _NUDGE

    readings = []
    for part in report.parts:
        name, span, prefix = key_of(part.path), part.node.span, part.path
        readings.append(
            Reading(name, span, "size", _typical(values, part.region.outputs), part.size)
        )
        if share := sum(w.share for w in report.weights if w.path[: len(prefix)] == prefix):
            readings.append(Reading(name, span, "movement", movement(part), share))
    readings += _normalized_inputs(report, values)
    return readings + [_sensitivity(part, executor, values) for part in report.declared]


def _normalized_inputs(report: Report, values: Values) -> Iterable[Reading]:
    """The smallest input of each normalisation. Changes pass it 1/size times as strongly."""
    smallest: dict[Span, Reading] = {}
    for step in report.circuit.steps(report.whole):
        node = step.node
        if isinstance(node, ir.Apply) and isinstance(node.primitive, Normalization):
            name = f"input of {node.primitive.name}, line {node.span.line}"
            assumed = max(step.inputs[0].size, 1.0)
            reading = Reading(name, node.span, "size", _typical(values, step.inputs), assumed)
            smallest[node.span] = min(
                reading, smallest.get(node.span, reading), key=attrgetter("measured")
            )
    return smallest.values()


def _typical(values: Values, signals: Signals) -> float:
    """The RMS over all examples and positions, summed over a tuple."""
    return sum(position_sizes(values[s], s.type).square().mean().sqrt().item() for s in signals)


def _sensitivity(part: PartReport, executor: Executor, values: Values) -> Reading:
    """How much the part stretches a change of its input that training would favour.

    Each position's change has the same size and points where it has the most effect, as it does
    after a dualized step. The largest over a tuple's parts counts.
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
            after = executor.run(region, values | {signal: x + nudge})
            change = {s: after[s] - values[s] for s in region.outputs}
            if not any(each.requires_grad for each in change.values()):
                return 0.0
            energy = sum(each.square().sum() for each in change.values())
            (direction,) = torch.autograd.grad(energy, nudge)  # type: ignore[arg-type]
        return _typical(change, region.outputs) / length

    floats = [n for n, signal in enumerate(region.inputs) if values[signal].is_floating_point()]
    starts_small = any(
        getattr(each.primitive, "init", 1) < 1 for each in node.walk() if isinstance(each, ir.Apply)
    )
    name = f"{key_of(part.path) or 'the model'}, line {node.span.line}"
    measured = max(map(stretch, floats), default=node.sensitivity)
    return Reading(name, node.span, "sensitivity", measured, node.sensitivity, starts_small)


def series(
    readings: Sequence[Sequence[Reading]],
) -> dict[tuple[str, Span, Quantity], list[Reading]]:
    """Each reading across the sizes, if all of them have it."""
    found: dict[tuple[str, Span, Quantity], list[Reading]] = {}
    for reading in (each for size in readings for each in size):
        found.setdefault(reading[:3], []).append(reading)
    return {key: each[: len(readings)] for key, each in found.items() if len(each) >= len(readings)}


def faults(readings: Sequence[Sequence[Reading]]) -> Iterator[Fault]:
    """Wrong declarations come first: they cause faults in the parts before them."""
    ordered = sorted(series(readings).values(), key=lambda each: each[0].quantity != "sensitivity")
    for across in ordered:
        if problem := _problem(across):
            yield Fault(across[-1], problem)


def _problem(across: Sequence[Reading]) -> str | None:
    """A constant factor in a movement is no fault: the learning rate absorbs it."""
    first, last = across[0], across[-1]
    low, high = min(across, key=attrgetter("ratio")), max(across, key=attrgetter("ratio"))
    if not all(math.isfinite(each.measured) for each in across):
        return "is not finite"
    if first.quantity != "movement" and high.ratio > _MOST_EXCESS:
        return f"is {high.measured:.3g}, against {high.predicted:.3g} in the check"
    if not low.can_be_low and low.ratio < _LEAST_SENSITIVITY:
        return f"is only {low.measured:.3g}, against {low.predicted:.3g} in the check"
    grows = last.ratio > max(_MOST_GROWTH[first.quantity] * first.ratio, 1)
    fades = first.quantity != "size" and first.ratio > _MOST_FADING * last.ratio
    if grows or fades:
        return f"drifts with scale, from {first.ratio:.3g} to {last.ratio:.3g} times its prediction"
    return None
