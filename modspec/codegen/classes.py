"""Arranges the model into Python classes: one for each distinct use of a module."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from modspec import ir
from modspec.analysis.decoding import stream_of
from modspec.analysis.report import Report
from modspec.codegen.expressions import Code, batched
from modspec.codegen.forward import ForwardWriter, Values
from modspec.codegen.holders import holder_in
from modspec.codegen.precision import with_wide_streams
from modspec.primitives.base import Atom
from modspec.python_names import camel_case, unused

Labels = tuple[str, ...]
"""The labels on the way to a part. All copies of a repeat have the same."""


@dataclass(frozen=True)
class ModuleClass:
    name: str
    shapes: str
    attributes: tuple[tuple[str, str], ...]
    """Each label, and the expression that builds it."""
    arguments: tuple[str, ...]
    takes_cache: bool
    returns: str
    forward: tuple[str, ...]


def module_classes(report: Report) -> list[ModuleClass]:
    """Each class comes after those that it uses, so the model's own is last."""
    arranger = _Arranger(report)
    top = arranger.model_class()
    return [*arranger.classes.values(), top]


class _Method:
    """A `forward` method, and its arguments so far."""

    def __init__(self, writer: ForwardWriter) -> None:
        self.writer = writer
        self.arguments: list[str] = []

    def declare(self, stem: str, count: int = 1, annotation: str = "Tensor") -> Values:
        names = [self.writer.fresh(stem) for _ in range(count)]
        self.arguments += [f"{name}: {annotation}" for name in names]
        return tuple(map(Code, names))


class _Arranger:
    def __init__(self, report: Report) -> None:
        self.classes: dict[ModuleClass, ModuleClass] = {}
        """From a class under the name that it asked for, to the same under the name it got."""
        self._model = report.model.model_copy(update={"body": with_wide_streams(report.model.body)})
        self._stream = stream_of(report.model)
        self._taken = {report.model.name}
        paths = {tuple(s for s in w.path if isinstance(s, str)) for w in report.weights if w.scale}
        self._learning = {path[:length] for path in paths for length in range(len(path))}

    def model_class(self) -> ModuleClass:
        model, method = self._model, _Method(writer := ForwardWriter(self._stream))
        writer.values |= {name: method.declare(name) for name, _ in model.inputs}
        writer.values |= {use.name: (Code(f"self.{use.name}"),) for use in model.shared}
        inputs = {writer.values[name][0].text: tensor for name, tensor in model.inputs}
        checks = [
            f'{name}=({name}, "{t.kind}", {t.axes})'.replace("'", '"') for name, t in inputs.items()
        ]
        if len(checks) == 1:
            writer.lines.append(f"check_inputs({checks[0]})")
        else:
            writer.lines += ["check_inputs(", *(f"    {check}," for check in checks), ")"]
        if self._stream:
            axis = self._stream.axis
            name, tensor = next(item for item in inputs.items() if axis in item[1].axes)
            fixed = (other for other, each in inputs.items() if axis not in each.axes)
            given = ", ".join([name, str(tensor.axes.index(axis) - len(tensor.axes)), *fixed])
            writer.lines.append(f"{writer.past} = CacheScope.begin(cache, {given})")
            method.arguments.append("cache: Cache | None = None")

        first = model.inputs[0][0]
        is_read_later = any(need.name == first for need in model.body.needs)
        writer.write(
            model.body,
            writer.values[first],
            may_overwrite=not is_read_later,
            commits=bool(self._stream),
        )
        shared = [self._attribute(use.name, use.body, ()) for use in model.shared]
        described = self._class(model.name, model.body, (), method, bool(self._stream))
        return replace(
            described,
            shapes=f"{batched(tuple(inputs.values()))} -> {batched(model.body.output)}",
            attributes=(*shared, *described.attributes),
        )

    def _inner_class(self, name: str, body: ir.Node, labels: Labels) -> str:
        stream = self._stream if self._stream and self._stream.needs_cache(body) else None
        method = _Method(writer := ForwardWriter(stream))
        inputs = method.declare("x", len(body.input))
        for need in body.needs:
            if isinstance(need, ir.Shared):
                writer.values[need.name] = method.declare(need.name, annotation="nn.Module")
            else:
                annotation = "Tensor | None" if need.is_optional else "Tensor"
                stem = ir.written_name(need.name)
                writer.values[need.name] = method.declare(stem, len(need.output), annotation)
        if stream:
            method.arguments.append(f"{writer.past}: CacheScope = NO_CACHE")
        writer.write(body, inputs, may_overwrite=True)

        wanted = self._class(name, body, labels, method, bool(stream))
        if wanted not in self.classes:
            self.classes[wanted] = replace(wanted, name=unused(name, self._taken))
            self._taken.add(self.classes[wanted].name)
        return self.classes[wanted].name

    def _class(
        self, name: str, body: ir.Node, labels: Labels, method: _Method, takes_cache: bool
    ) -> ModuleClass:
        outputs = ", ".join(["Tensor"] * len(body.output))
        return ModuleClass(
            name=name,
            shapes=f"{batched(body.input)} -> {batched(body.output)}",
            attributes=tuple(self._attributes(body, labels)),
            arguments=tuple(method.arguments),
            takes_cache=takes_cache,
            returns=outputs if len(body.output) == 1 else f"tuple[{outputs}]",
            forward=tuple(method.writer.lines),
        )

    def _attributes(self, node: ir.Node, labels: Labels) -> Iterator[tuple[str, str]]:
        if isinstance(node, ir.Labelled) and node.weight_count:
            yield self._attribute(node.label, node.body, labels)
        elif node.weight_count:
            for part in node.parts:
                yield from self._attributes(part, labels)

    def _attribute(self, label: str, body: ir.Node, outer: Labels) -> tuple[str, str]:
        labels = (*outer, label)
        built = self._construct(holder_in(body), camel_case(label), labels)
        freezes = outer in self._learning and labels not in self._learning
        return label, built + (".requires_grad_(False)" if freezes else "")

    def _construct(self, node: ir.Node, stem: str, labels: Labels) -> str:
        if isinstance(node, ir.Apply):
            assert isinstance(node.primitive, Atom)
            return node.primitive.emit(node.input[0])
        if isinstance(node, ir.Repeat):
            return self._module_list(node, f"{stem}Layer", labels)
        name = camel_case(node.name) if isinstance(node, ir.Call) and not node.is_argument else stem
        return f"{self._inner_class(name, node, labels)}()"

    def _module_list(self, node: ir.Repeat, stem: str, labels: Labels) -> str:
        runs = [
            (copies, self._construct(holder_in(body), stem, labels))
            for copies, body in node.counted_parts()
        ]
        if len(runs) == 1:
            return f"nn.ModuleList({runs[0][1]} for _ in range({runs[0][0]}))"
        items = (each if n == 1 else f"*({each} for _ in range({n}))" for n, each in runs)
        return f"nn.ModuleList([{', '.join(items)}])"
