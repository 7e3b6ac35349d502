"""Checks that data suits a model, so that a mismatch is a message and not a crash in training."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from modspec import ir
from modspec.analysis.report import Report
from modspec.diagnostics import UsageError
from modspec.formulas import formula_of
from modspec.primitives.atoms import Embed, Positions
from modspec.shapes import Axis, TensorType, describe
from modspec.training.data.batches import IGNORED, Batch, Data, extremes
from modspec.training.data.encodings import TableEncoding, TextEncoding

# An RMS beyond these costs a sweep several steps of its grid.
_SMALLEST, _LARGEST = 1 / 20, 5


def param_for(axes: Sequence[Axis], otherwise: str) -> str:
    """The param that the first of these axes is declared as, if it is one."""
    is_fixed = axes and isinstance(axes[0], int)
    return (formula_of(axes[0]).name if is_fixed else "") or otherwise  # type: ignore[arg-type]


class Fit:
    """What a model asks of its data. With a loss of the user's own, it asks nothing of targets."""

    def __init__(self, report: Report, *, has_own_loss: bool = False) -> None:
        self._model, self._has_own_loss = report.model, has_own_loss
        self._applied: list[ir.Apply] = []
        self._rows: set[tuple[int, int]] = set()
        """Each input that indexes a table, by number, with the table's rows."""
        inputs = {signal: number for number, signal in enumerate(report.whole.inputs)}
        for step in report.circuit.steps(report.whole):
            source = inputs.get(step.inputs[0])
            if isinstance(node := step.node, ir.Apply):
                self._applied.append(node)
                if type(node.primitive) is Embed and source is not None:
                    self._rows.add((source, node.primitive.count))
            elif node is None and source is not None:
                inputs[step.output] = source

    def check(self, data: Data) -> None:
        if isinstance(data.encoding, TableEncoding):
            self._check_table(data.encoding)
        for batch in data.held_out:
            self.check_shapes(batch)
        self.check_ranges(data.extremes or extremes(*data.held_out))
        for labels in zip(*(batch.targets for batch in data.held_out), strict=True):
            if not self._has_own_loss and all((each == IGNORED).all() for each in labels):
                raise UsageError(f"every held-out label is {IGNORED}, so there is no loss")

    def check_batch(self, batch: Batch) -> None:
        self.check_shapes(batch)
        if any(not x.is_floating_point() for x in batch.tensors):
            self.check_ranges(extremes(batch))

    def check_shapes(self, batch: Batch) -> None:
        model, lengths = self._model, dict[Axis, int]()
        if len(batch.inputs) != len(model.inputs):
            names = ", ".join(name for name, _ in model.inputs)
            found = f"{len(batch.inputs)} input{'s' * (len(batch.inputs) != 1)}"
            raise UsageError(
                f"the data has {found}, and the model takes {len(model.inputs)}: {names}"
            )
        for (name, declared), x in zip(model.inputs, batch.inputs, strict=True):
            axes = [lengths.get(axis, axis) for axis in declared.axes]
            wants_floats = declared.kind in ("float", "image")
            if x.is_floating_point() != wants_floats or not _matches(axes, x.shape):
                named = f" for `{name}`" * (len(model.inputs) > 1)
                raise UsageError(
                    f"the model takes {declared}{named}, but the data's inputs are {_shown(x)}"
                )
            pairs = zip(declared.axes, x.shape[1:], strict=True)
            lengths |= {axis: length for axis, length in pairs if isinstance(axis, str)}
        for node in self._applied:
            if isinstance(node.primitive, Positions):
                length, count = lengths.get(node.input[0].time or "", 0), node.primitive.count
                if length > count and node.mask is None:
                    raise UsageError(f"the model has {count} positions, and the data {length}")
        if self._has_own_loss:
            return
        if len(batch.targets) != len(model.body.output):
            raise UsageError(
                f"the model gives {describe(model.body.output)}, and the data has "
                f"{len(batch.targets)} targets; give one for each output, or a loss of your own"
            )
        for output, targets in zip(model.body.output, batch.targets, strict=True):
            check_targets(output, targets, lengths)

    def check_ranges(self, ends: Batch) -> None:
        for number, count in self._rows:
            check_range("inputs", ends.inputs[number], count, "rows in `Embed`")
        if not self._has_own_loss:
            for output, targets in zip(self._model.body.output, ends.targets, strict=True):
                if not targets.is_floating_point():
                    check_range("targets", targets, output.channels, "output channels")

    def cautions(self, data: Data) -> Iterator[str]:
        """What would train, but not as the user hopes."""
        if isinstance(data.encoding, TextEncoding):
            axis = self._model.input.axes[-1]
            for node in self._applied:
                sees_time = isinstance(axis, str) and any(axis in x.axes for x in node.input)
                if sees_time and node.primitive.decoding(node.input, str(axis)) == "acausal":
                    yield (
                        f"`{node.primitive.name}` on line {node.span.line} looks ahead, so the "
                        "model can read the token that it is to predict"
                    )
                    return
        if data.encoding is None:
            sample = data.held_out[0]
            names = [f"input `{name}`" for name, _ in self._model.inputs]
            names += ["targets"] * (0 if self._has_own_loss else len(sample.targets))
            for name, x in zip(names, sample.tensors, strict=False):
                size = x.double().square().mean().sqrt().item() if x.is_floating_point() else 1
                if size and not _SMALLEST <= size <= _LARGEST:
                    yield (
                        f"the RMS of the {name} is {size:.3g}, and starts and rates are planned "
                        "for a size of about 1; rescale or standardise the data"
                    )

    def _check_table(self, encoding: TableEncoding) -> None:
        width, declared = sum(column.width for column in encoding.features), self._model.input
        if declared.axes != (width,):
            parts = ", ".join(f"{each.name}: {each.width}" for each in encoding.features[:20])
            raise UsageError(
                f"the table gives {width} features ({parts}), and the model takes {declared}; "
                "declare its input as `float[features]`, and that param is set for you"
            )


def check_targets(output: TensorType, targets: Tensor, lengths: dict[Axis, int]) -> None:
    axes = [lengths.get(axis, axis) for axis in output.axes]
    positions = axes[1:] if output.kind == "image" else axes[:-1]
    problem = f"the model gives {output}, but the data's targets are {_shown(targets)}"
    if targets.is_floating_point():
        lacks_channels = output.channels == 1 and _matches(positions, targets.shape)
        if not (lacks_channels or _matches(axes, targets.shape)):
            raise UsageError(
                f"{problem}; squared error needs equal shapes, and classes must be integers"
            )
    elif output.channels == 1 or not _matches(positions, targets.shape):
        raise UsageError(
            f"{problem}; cross-entropy needs shape {positions} and a channel for each class, "
            "and targets for squared error must be floats"
        )


def _shown(x: Tensor) -> str:
    return f"{'floats' if x.is_floating_point() else 'integers'} of shape {list(x.shape[1:])}"


def _matches(axes: Sequence[Axis], batch_shape: Sequence[int]) -> bool:
    return len(axes) == len(batch_shape) - 1 and all(
        isinstance(axis, str) or axis == length
        for axis, length in zip(axes, batch_shape[1:], strict=True)
    )


def check_range(name: str, ends: Tensor, count: int, things: str) -> None:
    low, high = ends.tolist()
    if low < 0 or high >= count:
        raise UsageError(
            f"the data's {name} run from {low} to {high}, but the model has {count} {things}"
        )
