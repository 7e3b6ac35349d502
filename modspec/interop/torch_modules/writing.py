"""Writes the text of a spec for a graph of primitives."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from modspec.driver import format_source
from modspec.interop.torch_modules.expressions import Expression, Number
from modspec.interop.torch_modules.folding import identifier, organise
from modspec.interop.torch_modules.inputs import Input
from modspec.interop.torch_modules.modules import RESERVED, Modules
from modspec.interop.torch_modules.nesting import nested
from modspec.interop.torch_modules.params import Params
from modspec.interop.torch_modules.sharing import shared_layers, split_fused
from modspec.interop.torch_modules.structure import Structure
from modspec.interop.torch_modules.values import INPUT, SUM, UNEMBED, Value, ancestry
from modspec.interop.torch_modules.wrapping import LINE, wrapped
from modspec.primitives import PRIMITIVES
from modspec.python_names import ATTRIBUTES, GLOBALS, NOT_FOR_MODELS, unused

_PARAMS = ("vocab", "width", "depth", "heads", "kv_heads", "depth2", "depth3")
_ROLES = {
    "out": "width",
    "width": "width",
    "start": "width",
    "stop": "width",
    "n": "heads",
    "p": "rate",
}


class Writer:
    def __init__(self, name: str, outputs: Sequence[Value]) -> None:
        split_fused(outputs)
        self._shared, values = shared_layers(outputs), ancestry(outputs)
        self._name = unused(identifier(name, "Model"), RESERVED, NOT_FOR_MODELS)
        self._taken = {self._name, *RESERVED, *_PARAMS}
        self._masses: dict[Value, float] = dict.fromkeys(filter(_is_frozen, values), 0)
        self._last_layers = {layer for output in outputs for layer in _last_layers(output)}
        given = [value for value in values if value.name == INPUT]
        masks = [mask for value in values if (mask := value.arguments.get("mask"))]
        self.inputs: dict[Input, str] = {
            each: self._new_name("x" if each.name in RESERVED else each.name, "x")
            for each in dict.fromkeys([*(value.source for value in given if value.source), *masks])
        }
        """With their names in the spec, in its order."""
        self._shared_names = {
            first: self._new_name(_attribute(first), "table")
            for first in dict.fromkeys(self._shared.values())
        }
        named = {value: self.inputs[value.source] for value in given if value.source}
        structure = Structure(nested(outputs), given[0], named, self._leaf, self._value_name)
        self._body = organise(structure.expression(outputs), taken=self._shared_names.values())

    @property
    def layers(self) -> list[Value]:
        """Those with weights or buffers, at each use, in the order that the compiler meets them."""
        return [each.value for each in self._body.walk() if each.value and each.value.state]

    def declare_masses(self, masses: Mapping[Value, float]) -> None:
        """The copies in a `Repeat` share their mean."""
        self._masses |= masses
        for repeat in reversed([each for each in self._body.walk() if each.form == "repeat"]):
            for copies in zip(*(copy.walk() for copy in repeat.parts), strict=True):
                values = [x.value for x in copies if x.value and x.value.state]
                if any(value in masses for value in values):
                    mean = statistics.fmean(self._masses.get(x, len(x.state)) for x in values)
                    self._masses |= dict.fromkeys(values, mean)
        for each in self._body.walk():
            if each.form == "primitive" and each.value:
                each.numbers = self._primitive(each.value).numbers

    def text(self, axis_names: Mapping[tuple[bool, int, int], str], remarks: Sequence[str]) -> str:
        shared = {name: self._primitive(first) for first, name in self._shared_names.items()}
        params = Params(self._body, list(shared.values()))
        local = (name for x in self._body.walk() if x.form == "let" for name in [x.name])
        modules = Modules(self._body, params, {*self._taken, *local})
        inputs = [self._declaration(each, axis_names, params) for each in self.inputs]
        sharing = [f"shared {name} = {modules.text(each)}" for name, each in shared.items()]
        model = wrapped(f"model {self._name} = {modules.text(self._body)}")
        sections = [
            [f"# {remark}" for remark in remarks],
            params.declarations(),
            inputs,
            sharing,
            [f"\n{wrapped(x)}\n" if len(x) > LINE else x for x in modules.declarations],
            [model],
        ]
        return format_source("\n\n".join("\n".join(each) for each in sections if each), "the spec")

    def _declaration(
        self, input: Input, names: Mapping[tuple[bool, int, int], str], params: Params
    ) -> str:
        declared = input.declared(names)
        axes = [f"?{axis}" if isinstance(axis, str) else str(axis) for axis in declared.axes]
        if self._is_stream(input):
            axes[declared.channel_axis] = params.text(Number(declared.channels, "width"))
        remark = "  # true where a position is real" * (declared.kind == "mask")
        return f"input {self.inputs[input]}: {declared.kind}[{', '.join(axes)}]{remark}"

    def _is_stream(self, input: Input) -> bool:
        """Whether branches are added to it, so that it must widen with them."""
        values = ancestry(self.layers)
        return any(x.name == SUM and any(each.source is input for each in x.inputs) for x in values)

    def _new_name(self, wanted: str, otherwise: str) -> str:
        self._taken.add(
            name := unused(identifier(wanted, otherwise), self._taken, GLOBALS | ATTRIBUTES)
        )
        return name

    def _value_name(self, value: Value, in_use: Sequence[str]) -> str:
        """After the attribute that gives it."""
        steps = [step for call in value.scope[:1] for step in call.path.split(".")]
        stem = next((step for step in reversed(steps) if not step.isdecimal()), "")
        stem = (
            f"{stem}_output" if stem else value.source.name + "_value" if value.source else "value"
        )
        return unused(identifier(stem, "value"), in_use, self._taken)

    def _leaf(self, value: Value) -> Expression:
        if value not in self._shared:
            return self._primitive(value)
        name = self._shared_names[self._shared[value]]
        if value.name != UNEMBED:
            return Expression("name", name=name, value=value)
        head = Expression("name", name=UNEMBED, names=[name], value=value)
        return Expression("scale", [head], numbers=[Number(value.inputs[0].type.channels, "width")])

    def _primitive(self, value: Value) -> Expression:
        numbers = []
        fields = PRIMITIVES[value.name].model_fields.items()
        for name, field in sorted(fields, key=lambda each: not each[1].is_required()):
            given: Any = value.arguments.get(name, field.default)
            given, role = f'"{given}"' if name == "path" else given, _ROLES.get(name, name)
            if role == "width" and value in self._last_layers:
                role = "outputs"
            elif name == "count" and value.name == "Embed":
                role = "vocab"
            if field.is_required():
                numbers.append(Number(given, role))
            elif given is not None:
                numbers.append(Number(given, role, name, field.default))
        if mask := value.arguments.get("mask"):
            numbers.append(Number(self.inputs[mask], "kept", "mask"))
        if value in self._masses:
            numbers.append(Number(float(f"{self._masses[value]:.3g}"), "share", "mass"))
        return Expression("primitive", name=value.name, numbers=numbers, value=value)


def _is_frozen(value: Value) -> bool:
    weights = [each for name, each in value.state.items() if not name.startswith("running")]
    return bool(weights) and not any(each.learns for each in weights)


def _last_layers(output: Value) -> list[Value]:
    """Those that set its number of channels, unless it is a residual stream."""
    while output.name not in (SUM, INPUT) and "out" not in output.arguments:
        output = output.inputs[0]
    return [output]


def _attribute(layer: Value) -> str:
    steps = (next(iter(layer.state.values())).name or "").split(".")
    names = [step for step in steps if not step.isdecimal() and step not in ("weight", "bias")]
    return "".join(names[-1:])
