"""Runs any stretch of a circuit in torch, so that the values inside a model can be seen."""

import math
import re
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from modspec import ir
from modspec.analysis.circuit import Region, Signal, Step
from modspec.analysis.report import Report
from modspec.primitives.base import Bond, Layer
from modspec.shapes import TensorType

Values = dict[Signal, Tensor]


class Executor(nn.Module):
    """Each step is the generated model's own layer, or the very code that its `forward` holds."""

    def __init__(self, report: Report, package: ModuleType, model: nn.Module) -> None:
        super().__init__()
        self.report, self.model = report, model
        # The package's own name for its model may hide one of the runtime's.
        own = vars(package.model)
        hidden = {report.model.name: own.get(f"Runtime{report.model.name}")}
        self._names = {**own, **hidden, "self": model}
        self._functions: dict[int, Callable[..., Tensor]] = {}

    def run(
        self, region: Region, given: Values, weights: Mapping[str, Tensor] | None = None
    ) -> Values:
        """Every value in the region, with `weights` in place of the model's own of those keys."""
        replaced = {f"model.{key}": value for key, value in (weights or {}).items()}
        values: Values = torch.func.functional_call(
            self, replaced, (region, given), tie_weights=False
        )
        return values

    def forward(self, region: Region, given: Values) -> Values:
        values = dict(given)
        for step in self.report.circuit.steps(region):
            mask = values[step.mask] if step.mask else None
            values[step.output] = self._compute(step, [values[x] for x in step.inputs], mask)
        return values

    def _compute(self, step: Step, inputs: list[Tensor], mask: Tensor | None) -> Tensor:
        match step.node:
            case ir.Sum():
                return sum(inputs[1:], inputs[0])
            case ir.Scaled(factor=factor):
                return float(factor) * inputs[0]
            case ir.Apply() as node:
                layer = self.model.get_submodule(step.layer) if step.layer else None
                return self._function(node)(layer, mask, *inputs)
        return inputs[0]

    def _function(self, node: ir.Apply) -> Callable[..., Tensor]:
        if id(node) not in self._functions:
            names, primitive = [f"x{i}" for i in range(len(node.input))], node.primitive
            arguments = names + ([f"{node.mask_keyword}=mask"] if node.mask else [])
            if isinstance(primitive, Layer):
                code = primitive.emit_call(node.input[0], "layer", arguments)
            else:
                assert isinstance(primitive, Bond)
                code = primitive.emit(node.input, arguments)
            self._functions[id(node)] = eval(
                f"lambda layer, mask, {', '.join(names)}: {code}", self._names
            )
        return self._functions[id(node)]


def new_model(report: Report, package: ModuleType) -> Any:
    return getattr(package, report.model.name)()


def position_sizes(x: Tensor, tensor: TensorType) -> Tensor:
    """The RMS over the channels, as [examples, positions]."""
    lengths: Tensor = torch.linalg.vector_norm(x, dim=tensor.channel_axis)
    return lengths.reshape(len(x), -1) / math.sqrt(tensor.channels)


def sizes(values: Mapping[Signal, Tensor], signals: tuple[Signal, ...]) -> Tensor:
    """Each example's size: the largest RMS at any position, summed over a tuple."""
    return torch.stack([position_sizes(values[s], s.type).amax(1) for s in signals]).sum(0)


def at_size(x: Tensor, signal: Signal, size: float) -> Tensor:
    """`x` with that RMS at every position, and in each of the signal's slices. Zeros stay."""
    axis = signal.type.channel_axis
    sliced = torch.unflatten(x.movedim(axis, -1), -1, (signal.slices, -1))
    unit = nn.functional.normalize(sliced, dim=-1, eps=torch.finfo(x.dtype).tiny)
    return (unit * (size * math.sqrt(sliced.shape[-1]))).flatten(-2).movedim(-1, axis)


def whole_length(model: ir.Model, least: int) -> int:
    """The shortest length for dynamic axes, from `least` up, that every stride divides."""
    axes = {axis for node in model.body.walk() for x in node.output for axis in x.axes}
    strides = (re.findall(r"/(\d+)", axis) for axis in axes if isinstance(axis, str))
    multiple = math.lcm(*(math.prod(map(int, each)) for each in strides))
    return multiple * math.ceil(least / multiple)


def random_inputs(report: Report, count: int, length: int = 8) -> Values:
    """Inputs of size 1. Dynamic axes get `length`, or as many positions as the model has."""
    primitives = [n.primitive for n in report.model.body.walk() if isinstance(n, ir.Apply)]

    def fewest_rows(*names: str) -> float:
        return min((p.count for p in primitives if p.name in names), default=math.inf)  # type: ignore[attr-defined]

    length, values = int(min(length, fewest_rows("Positions"))), {}
    for signal in report.whole.inputs:
        shape = [count, *(length if isinstance(axis, str) else axis for axis in signal.type.axes)]
        if signal.type.kind == "index":
            values[signal] = torch.randint(int(min(fewest_rows("Embed"), 2**31)), shape)
        elif signal.type.is_packed:
            values[signal] = (torch.rand(shape) < 0.3).cumsum(-1)
        elif signal.type.kind == "mask":
            values[signal] = torch.rand(shape) < 0.8
        else:
            values[signal] = at_size(torch.randn(shape), signal, 1.0)
    return values
