"""Probes a spec's model, whose labelled parts and declared sensitivities can be read too."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor

from modspec import ir
from modspec.analysis.circuit import Signals, key_of, pattern
from modspec.analysis.report import PartReport
from modspec.diagnostics import Span
from modspec.training.sizes import Size
from modspec.verification.execution import Executor, Values, at_size, random_inputs
from modspec.verification.probe.readings import NUDGE, Probe, Protocol, Reading, Site, rms

_POWER_STEPS = 3


class SpecProbe(Probe):
    def __init__(self, size: Size, protocol: Protocol, seed: int) -> None:
        self._report = size.report
        super().__init__(size, protocol, seed)
        self._executor = Executor(size.report, size.package, self._model)

    def readings(self) -> Iterator[Reading]:
        yield from super().readings()
        report = self._report
        inputs = dict(zip(report.whole.inputs, self._inputs, strict=True))
        values = self._executor.run(report.whole, inputs)
        for part in report.parts:
            name, found = key_of(part.path), _typical(values, part.region.outputs)
            yield Reading("size", name, name, part.node.span, found, part.size)
        yield from (self._sensitivity(part, values) for part in report.declared)

    def _example(self) -> Sequence[Tensor]:
        protocol = self._protocol
        return list(random_inputs(self._report, protocol.batch_size, protocol.length).values())

    def _planned_output(self) -> tuple[Span, float]:
        return self._report.model.span, sum(output.size for output in self._report.whole.outputs)

    def _optimizer(self, *, is_measured: bool, **settings: Any) -> torch.optim.Optimizer:
        if is_measured:  # Enforcing a bound would take back part of the step.
            plan = cast(Any, self._model).weight_plan
            vars(self._model)["weight_plan"] = [replace(weight, bound=None) for weight in plan]
        optimizer: torch.optim.Optimizer = self._size.optimizer(self._model, **settings)
        return optimizer

    def _sites(self) -> Iterator[Site]:
        steps = self._report.circuit.steps(self._report.whole)
        matrices = (w for s in reversed(steps) for w in s.weights if len(w.weight.shape) > 1)
        last = next(matrices, None)
        for site, copies in self._report.sites().items():
            first = copies[0]
            yield Site(
                site,
                pattern(first.path, "*"),
                first.span,
                [weight.key for weight in copies],
                share=sum(weight.share for weight in copies),
                room=min(weight.norm / weight.scale for weight in copies),
                is_bias=first.is_bias,
                steps_to_align=first.start / sum(w.scale for w in copies) if last in copies else 0,
            )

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
            length = NUDGE * (_typical(values, (signal,)) or 1)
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


def _typical(values: Values, signals: Signals) -> float:
    """The RMS over all examples and positions, summed over a tuple."""
    return rms(tuple(values[signal] for signal in signals))
