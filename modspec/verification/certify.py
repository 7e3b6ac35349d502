"""Certificates for one set of trained weights, from their exact norms."""

import math
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from modspec.analysis.bounds.certificate import FIRST_ORDER, model_bounds
from modspec.analysis.bounds.chain_rule import Bounds, ChainRule, Range
from modspec.analysis.circuit import PlannedWeight
from modspec.analysis.report import Report
from modspec.diagnostics import UsageError
from modspec.training.data.batches import Batch
from modspec.verification.execution import (
    Executor,
    Values,
    new_model,
    position_sizes,
    random_inputs,
    sizes,
)

InputNorm = Literal["l2", "linf"]

_AT_ONCE, _ROUNDING_EXAMPLES = 256, 32
_FOR_EACH_WEIGHT = 8  # Examples. The work grows as the square of the depth.


def _scaled_rounding(
    largest: float, rounded: Callable[[Tensor], Tensor]
) -> Callable[[Tensor], Tensor]:
    def by_rows(weight: Tensor) -> Tensor:
        rows = weight.flatten(1) if weight.dim() > 1 else weight[None]
        unit = (rows.abs().amax(1, keepdim=True) / largest).clamp(min=1e-300)
        return (rounded(rows / unit) * unit).view_as(weight)

    return by_rows


ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "bfloat16": lambda weight: weight.bfloat16().double(),
    "fp8": _scaled_rounding(448, lambda x: x.to(torch.float8_e4m3fn).double()),
    "int8": _scaled_rounding(127, torch.round),
    "int4": _scaled_rounding(7, torch.round),
}
"""All but bfloat16 round to nearest, with one scale for each row."""


class Change(NamedTuple):
    """In the size of the output."""

    bound: float
    measured: float


class Trained:
    def __init__(self, report: Report, package: ModuleType, weights: Mapping[str, Tensor]) -> None:
        self.report = report
        self._weights = {w.key: weights[w.key].double() for w in report.weights}
        with torch.device("meta"):
            self.model = new_model(report, package).eval().requires_grad_(False)
        self.model.load_state_dict({**weights, **self._weights}, assign=True)
        self.model.double()
        self._executor = Executor(report, package, self.model)
        self._plan = {weight.key: weight for weight in self.model.weight_plan}
        self.norms = {key: self._norm(key, value) for key, value in self._weights.items()}

    def bounds(self, input_size: float = 1.0) -> Bounds:
        ranges = {w.path: Range(self.norms[w.key], w.scale) for w in self.report.weights}
        return model_bounds(self.report, ChainRule(ranges, second_order=False), input_size)

    def input_size(self, inputs: Values) -> float:
        """The largest of any float input, or 1 if that is more."""
        floats = ((s, x) for s, x in inputs.items() if x.is_floating_point())
        return max([1.0, *(position_sizes(x, s.type).max().item() for s, x in floats)])

    def certified(self, examples: Batch, norm: InputNorm, radius: float) -> Tensor:
        """Which examples keep their right class under every change of input up to `radius`."""
        (signal,), (output,) = self.report.whole.inputs, self.report.whole.outputs
        inputs = examples.inputs[0].double()
        logits = torch.cat([self.model(some) for some in torch.split(inputs, _AT_ONCE)])
        right = examples.targets[0][:, None]
        margins = logits.gather(1, right)[:, 0] - logits.scatter(1, right, -math.inf).amax(1)

        # At worst, all of a Euclidean change is at one position, and falls on two logits.
        change = radius / math.sqrt(signal.type.channels) if norm == "l2" else radius
        slope = self.bounds(self.input_size({signal: inputs}) + change).input
        return margins > float(slope * (change * math.sqrt(2 * output.type.channels)))

    def rounding(self, format: str, inputs: Values) -> tuple[Change, dict[str, Change]]:
        """How far rounding all the weights moves the output, and how far each alone does."""
        rounded = {key: ROUNDINGS[format](value) for key, value in self._weights.items()}
        ranges = {
            w.path: Range(
                norm=max(self.norms[w.key], self._norm(w.key, rounded[w.key])),
                step=self._norm(w.key, rounded[w.key] - self._weights[w.key]),
            )
            for w in self.report.weights
        }
        chain, whole = ChainRule(ranges, second_order=False), self.report.whole
        bound = model_bounds(self.report, chain, self.input_size(inputs)).weights
        influences = chain.influences(whole.outputs)
        exact = self._executor.run(whole, inputs)
        few = self._executor.run(whole, {s: x[:_FOR_EACH_WEIGHT] for s, x in inputs.items()})
        positions = {step: at.start for step, at in self.report.circuit.single_steps()}

        def measured(weights: Sequence[PlannedWeight], before: Values) -> float:
            """What comes before the first use of these weights is not computed again."""
            rest = whole._replace(start=min(positions[weight.uses[0]] for weight in weights))
            after = self._executor.run(rest, before, {w.key: rounded[w.key] for w in weights})
            changes = {signal: after[signal] - before[signal] for signal in whole.outputs}
            return sizes(changes, whole.outputs).max().item()

        alone = {
            w.key: Change(influences[w.path] * ranges[w.path].step, measured([w], few))
            for w in self.report.weights
        }
        return Change(bound, measured(self.report.weights, exact)), alone

    def _norm(self, key: str, tensor: Tensor) -> float:
        weight = self._plan[key]
        return float(weight.norm.measure(tensor) / weight.radius)


def certificate(
    trained: Trained, examples: Batch | None, radii: Mapping[InputNorm, Sequence[float]]
) -> dict[str, Any]:
    """All that can be proved of these weights, as `certify --json` prints it."""
    report, bounds = trained.report, trained.bounds()
    torch.manual_seed(0)
    inputs = random_inputs(report, _ROUNDING_EXAMPLES)
    if examples:
        some = examples.select(slice(_ROUNDING_EXAMPLES)).inputs
        inputs = dict(zip(report.whole.inputs, some, strict=True))
    inputs = {s: x.double() if x.is_floating_point() else x for s, x in inputs.items()}

    def rounding(format: str) -> dict[str, Any]:
        whole, alone = trained.rounding(format, inputs)
        return whole._asdict() | {"weights": {key: each._asdict() for key, each in alone.items()}}

    return {
        "bounds": {name: getattr(bounds, name) for name in FIRST_ORDER},
        "assumptions": [str(each) for each in report.assumptions if each.underlies_bounds],
        "norms": trained.norms,
        "certified_accuracy": [
            {
                "norm": norm,
                "radius": radius,
                "accuracy": trained.certified(examples, norm, radius).double().mean().item(),
            }
            for norm in radii
            if examples and _is_classification(report, examples)
            for radius in radii[norm]
        ],
        "rounding": {format: rounding(format) for format in ROUNDINGS},
    }


def _is_classification(report: Report, examples: Batch) -> bool:
    if [tensor.is_floating_point() for tensor in examples.tensors] != [True, False]:
        return False
    if len(report.model.body.output[0].axes) > 1:
        raise UsageError("certified accuracy needs one class for each example")
    return True
