"""`to_spec` and `from_module`."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor, nn

from modspec.analysis.report import Report
from modspec.analysis.roles import usual_masses
from modspec.diagnostics import SpecError, UsageError
from modspec.files import SpecFile
from modspec.interop.calls import Call, ExampleInputs, unwrapped
from modspec.interop.torch_modules.agreement import Trial
from modspec.interop.torch_modules.exporting import quietly
from modspec.interop.torch_modules.inputs import Input
from modspec.interop.torch_modules.tracing import Stored, Trace, telling_copy
from modspec.interop.torch_modules.translation import translated
from modspec.interop.torch_modules.writing import Writer
from modspec.loading import Origin, compiled

_EVALUATION = "What the module does only in training, such as dropout, is left out."
_ADOPT = "To train the module as it is, use `modspec.adopt`, which needs no spec."
_LONG = 512
_AxisKey = tuple[bool, int, int]


@dataclass(frozen=True)
class Imported:
    text: str
    report: Report
    package: ModuleType
    writer: Writer
    sources: Mapping[str, Stored]
    """Where each key of the generated model's `state_dict` is in the module."""

    def model(self, module: nn.Module) -> nn.Module:
        """The generated model, with a copy of that module's weights, on the CPU."""
        module = unwrapped(module)
        with torch.device("meta"):
            model: nn.Module = getattr(self.package, self.report.model.name)()
        own = dict(module.named_parameters()) | dict(module.named_buffers(remove_duplicate=False))
        state: dict[str, Tensor] = {}
        for key, blank in model.state_dict().items():
            if stored := self.sources.get(key):
                whole = own[stored.name].cpu() if stored.name else stored.whole
                state[key] = stored.taken_from(whole).float().reshape(blank.shape).clone()
            else:  # BatchNorm's count of batches, which changes nothing.
                state[key] = torch.zeros(blank.shape, dtype=blank.dtype)
        model.load_state_dict(state, assign=True)
        return model.train(module.training)


def to_spec(module: nn.Module, example_inputs: ExampleInputs) -> str:
    """The text of a spec that computes what the module does.

    Args:
        module: It may be wrapped by DDP or `torch.compile`, but not sharded.
        example_inputs: A tuple of the arguments of `forward`, or a mapping of its keywords.

    Raises:
        UsageError: If the language cannot say what an operation does. It names the line of code.
        SpecError: If the check rejects the model.
    """
    return imported(module, example_inputs).text


def from_module(module: nn.Module, example_inputs: ExampleInputs) -> nn.Module:
    """The generated model of `to_spec`'s spec, with a copy of the module's weights."""
    return imported(module, example_inputs).model(module)


def imported(module: nn.Module, example_inputs: ExampleInputs) -> Imported:
    call = Call.of(example_inputs)
    with torch.random.fork_rng([], device_type="cuda"):
        torch.default_generator.manual_seed(0)
        refusals = []
        twin = telling_copy(unwrapped(module))
        # Evaluation leaves out stochastic depth and the like, which change no scale.
        for training, as_images in ((True, True), (False, True), (True, False)):
            try:
                trace = Trace(twin.train(training), call, as_images=as_images)
                return _imported(trace, [] if training else [_EVALUATION])
            except UsageError as refusal:
                refusals.append(refusal)
    raise UsageError(f"{refusals[1]}\n  {_ADOPT}") from refusals[1].__cause__


def _imported(trace: Trace, remarks: list[str]) -> Imported:
    module = trace.module
    outputs = translated(trace)
    writer = Writer(type(module).__name__, list(outputs.values()))
    if not any(stored.learns for layer in writer.layers for stored in layer.state.values()):
        raise UsageError("the module's outputs depend on no weight that learns")
    inputs = list(writer.inputs)
    rows = min((x.arguments["count"] for x in writer.layers if x.name == "Embed"), default=1)
    trial = Trial(trace, inputs, list(outputs), rows)
    if any(
        stored.name is None or not isinstance(stored.whole, nn.Parameter)
        for layer in writer.layers
        if layer.name != "BatchNorm"
        for stored in layer.state.values()
    ):
        remarks = [
            *remarks,
            "A weight of mass 0 stands for a constant, which `from_module` fills in.",
        ]
    module.eval()
    _declare_masses(writer)
    with torch.no_grad(), quietly():
        names = _axis_names(inputs)
        try:
            if names and (found := _agreeing(writer, trial, module, names, remarks)):
                return found
        except SpecError:  # It needs to know the lengths.
            pass
        if found := _agreeing(writer, trial, module, {}, remarks):
            return found
    raise UsageError(
        "the spec that the trace led to does not give the module's outputs, so there is none. "
        "Does the module change a tensor in place through a view, or take another path in "
        "evaluation? Each input must have the batch as its first axis."
    )


def _declare_masses(writer: Writer) -> None:
    """Those that `adopt` would give, whichever blocks the text has folded into a `Repeat`."""
    report = _origin(writer.text({}, [])).file.check({})
    masses = usual_masses(report)
    steps = [step for step in report.circuit.steps(report.whole) if step.layer]
    pairs = zip(writer.layers, steps, strict=True)
    writer.declare_masses({layer: masses[step] for layer, step in pairs if step in masses})


def _origin(text: str) -> Origin:
    return Origin(SpecFile(Path("imported.mod"), {"": text}), {})


def _axis_names(inputs: Sequence[Input]) -> dict[_AxisKey, str]:
    keys = dict.fromkeys(key for each in inputs for _, key in each.axis_keys() if key)
    stems = [("height", "breadth")[key[1] > 1] if key[0] else "time" for key in keys]
    return {
        key: stem + str(stems[:number].count(stem) + 1) * (stem in stems[:number])
        for number, (key, stem) in enumerate(zip(keys, stems, strict=True))
    }


def _agreeing(
    writer: Writer,
    trial: Trial,
    module: nn.Module,
    names: Mapping[_AxisKey, str],
    remarks: list[str],
) -> Imported | None:
    """The spec with these axes dynamic, if it then agrees with the module at other lengths too."""
    found = _compiled(writer, names, remarks)
    model = found.model(module)
    has_masks = any(each.type.kind == "mask" for each in writer.inputs)
    if not trial.agrees(model, trial.arguments({}, "right" * has_masks)):
        return None
    others = [trial.agrees(model, trial.arguments(lengths)) for lengths in _other_lengths(names)]
    if names and (False in others or True not in others):
        return None
    if has_masks and not trial.agrees(model, trial.arguments({}, "left")):
        remark = "Pad on the right: with padding elsewhere, the module gives other results."
        return _compiled(writer, names, [*remarks, remark])
    return found


def _other_lengths(names: Mapping[_AxisKey, str]) -> Iterator[dict[object, int]]:
    """An image keeps its sides' factors of 2, which pooling may need."""
    if names:
        yield {key: 2 * key[2] if key[0] else 2 * key[2] + 1 for key in names}
        if not any(is_image for is_image, _, _ in names):
            yield {key: math.ceil(key[2] * 0.6) for key in names}
            yield {key: max(_LONG, key[2]) for key in names}


def _compiled(writer: Writer, names: Mapping[_AxisKey, str], remarks: Sequence[str]) -> Imported:
    text = writer.text(names, remarks)
    report, package = compiled(_origin(text))
    keys = [step.layer for step in report.circuit.steps(report.whole) if step.layer]
    sources = {
        f"{key}.{name}": stored
        for key, layer in zip(keys, writer.layers, strict=True)
        for name, stored in layer.state.items()
    }
    return Imported(text, report, package, writer, sources)
