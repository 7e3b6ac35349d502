"""Checks that data suits a model, so that a mismatch is a message and not a crash in training."""

from collections.abc import Iterator, Sequence

from modspec import ir
from modspec.diagnostics import UsageError
from modspec.experiments.data import Data
from modspec.primitives.atoms import Embed
from modspec.shapes import Axis, TensorType, describe


def check_fit(model: ir.Model, data: Data) -> None:
    if len(model.inputs) != 1:
        raise UsageError(f"the data has one input, and the model takes {len(model.inputs)}")
    if len(model.body.output) != 1:
        raise UsageError(f"a loss needs one output; the model gives {describe(model.body.output)}")
    _check_inputs(model, data)
    _check_targets(model, data)


def class_axis(output: TensorType) -> int:
    """Where a batch of outputs has its channels."""
    return 1 if output.kind == "image" else -1


def _check_inputs(model: ir.Model, data: Data) -> None:
    inputs = data.held_out.inputs
    are_floats = inputs.is_floating_point()
    if are_floats == (model.input.kind == "index") or not _matches(model.input.axes, inputs.shape):
        found = f"{'floats' if are_floats else 'integers'} of shape {list(inputs.shape[1:])}"
        raise UsageError(f"the model takes {model.input}, but the data's inputs are {found}")
    for count in _table_sizes(model.body, model.input):
        _check_range("inputs", data.extremes.inputs.tolist(), count, "rows in `Embed`")


def _check_targets(model: ir.Model, data: Data) -> None:
    (output,), (inputs, targets) = model.body.output, data.held_out
    lengths = dict(zip(model.input.axes, inputs.shape[1:], strict=True))
    axes = [lengths.get(axis, axis) if isinstance(axis, str) else axis for axis in output.axes]
    positions = axes[1:] if output.kind == "image" else axes[:-1]
    found = list(targets.shape[1:])
    if targets.is_floating_point():
        lacks_channels = output.channels == 1 and _matches(positions, targets.shape)
        if not (lacks_channels or _matches(axes, targets.shape)):
            raise UsageError(
                f"the model gives {output}, but the data's targets are floats of shape {found}; "
                "squared error needs equal shapes, and classes must be integers"
            )
    elif output.channels == 1 or not _matches(positions, targets.shape):
        raise UsageError(
            f"the model gives {output}, but the data's targets are integers of shape {found}; "
            f"cross-entropy needs shape {positions} and a channel for each class, "
            "and targets for squared error must be floats"
        )
    else:
        _check_range("targets", data.extremes.targets.tolist(), output.channels, "output channels")


def _matches(axes: Sequence[Axis], batch_shape: Sequence[int]) -> bool:
    return len(axes) == len(batch_shape) - 1 and all(
        isinstance(axis, str) or axis == length
        for axis, length in zip(axes, batch_shape[1:], strict=True)
    )


def _table_sizes(node: ir.Node, input: TensorType) -> Iterator[int]:
    if isinstance(node, ir.Apply) and isinstance(node.primitive, Embed) and node.input == (input,):
        yield node.primitive.count
    for part in node.parts:
        yield from _table_sizes(part, input)


def _check_range(name: str, ends: list[int], count: int, things: str) -> None:
    low, high = ends
    if low < 0 or high >= count:
        raise UsageError(
            f"the data's {name} run from {low} to {high}, but the model has {count} {things}"
        )
