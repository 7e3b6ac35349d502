"""Finds the places where the model builds a class, and writes each one's layers and `forward`."""

from collections.abc import Iterator

from modspec import ir
from modspec.analysis.decoding import stream_of
from modspec.analysis.report import Report
from modspec.codegen.expressions import Code, batched
from modspec.codegen.forward import ForwardWriter, Values
from modspec.codegen.holders import holder_in
from modspec.codegen.placeholders import Instance, Placeholders, Text
from modspec.codegen.precision import with_wide_streams
from modspec.formulas import formula_of
from modspec.python_names import camel_case
from modspec.shapes import Shape

Labels = tuple[str, ...]
"""The labels on the way to a part. All copies of a repeat have the same."""


def model_instance(report: Report) -> Instance:
    return _Builder(report).model()


class _Method:
    """A `forward` method, and its arguments so far."""

    def __init__(self, writer: ForwardWriter) -> None:
        self.writer = writer
        self.arguments: list[str] = []

    def declare(self, stem: str, count: int = 1, annotation: str = "Tensor") -> Values:
        names = [self.writer.fresh(stem) for _ in range(count)]
        self.arguments += [f"{name}: {annotation}" for name in names]
        return tuple(map(Code, names))


class _Builder:
    def __init__(self, report: Report) -> None:
        self._model = report.model.model_copy(update={"body": with_wide_streams(report.model.body)})
        self._stream, self._placeholders = stream_of(report.model), Placeholders()
        self._owners = [report.model.name]
        paths = {tuple(s for s in w.path if isinstance(s, str)) for w in report.weights if w.scale}
        self._learning = {path[:length] for path in paths for length in range(len(path))}

    def model(self) -> Instance:
        model = self._model
        method = _Method(writer := ForwardWriter(self._stream, self._placeholders))
        writer.values |= {name: method.declare(name) for name, _ in model.inputs}
        writer.values |= {use.name: (Code(f"self.{use.name}"),) for use in model.shared}
        inputs = {writer.values[name][0].text: tensor for name, tensor in model.inputs}
        marked = self._placeholders.shape(tuple(inputs.values()))
        checks = [
            f'{name}=({name}, "{t.declared_kind}", {t.axes})'.replace("'", '"')
            for name, t in zip(inputs, marked, strict=True)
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
        shared = dict(self._attribute(use.name, use.body, ()) for use in model.shared)
        instance = self._instance(model.name, model.body, (), method, tuple(inputs.values()))
        instance.attributes = shared | instance.attributes
        return instance

    def _inner(self, name: str, body: ir.Node, labels: Labels) -> Instance:
        stream = self._stream if self._stream and self._stream.needs_cache(body) else None
        method = _Method(writer := ForwardWriter(stream, self._placeholders))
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
        return self._instance(name, body, labels, method, body.input)

    def _instance(
        self, name: str, body: ir.Node, labels: Labels, method: _Method, inputs: Shape
    ) -> Instance:
        self._owners.append(name)
        attributes = dict(self._attributes(body, labels))
        self._owners.pop()
        text, outputs = self._placeholders.text, ", ".join(["Tensor"] * len(body.output))
        shapes = (batched(self._placeholders.shape(each)) for each in (inputs, body.output))
        return Instance(
            name=name,
            node=body,
            label=labels[-1] if labels else "",
            owner=self._owners[-1],
            attributes=attributes,
            forward=text("\n".join(method.writer.lines)),
            signature=(
                tuple(method.arguments),
                outputs if len(body.output) == 1 else f"tuple[{outputs}]",
            ),
            shapes=text(" -> ".join(shapes)),
        )

    def _attributes(self, node: ir.Node, labels: Labels) -> Iterator[tuple[str, Text]]:
        if isinstance(node, ir.Labelled) and node.has_layers:
            yield self._attribute(node.label, node.body, labels)
        elif node.has_layers:
            for part in node.parts:
                yield from self._attributes(part, labels)

    def _attribute(self, label: str, body: ir.Node, outer: Labels) -> tuple[str, Text]:
        labels = (*outer, label)
        built = self._construct(holder_in(body), camel_case(label), labels)
        freezes = body.weight_count and outer in self._learning and labels not in self._learning
        return label, self._placeholders.text(built + (".requires_grad_(False)" if freezes else ""))

    def _construct(self, node: ir.Node, stem: str, labels: Labels) -> str:
        marks = self._placeholders
        if isinstance(node, ir.Apply):
            return marks.primitive(node, node.layer).build(marks.shape(node.input)[0])
        if isinstance(node, ir.Repeat):
            return self._module_list(node, f"{stem}Layer", labels)
        name = camel_case(node.name) if isinstance(node, ir.Call) and not node.is_argument else stem
        return marks.hold(self._inner(name, node, labels))

    def _module_list(self, node: ir.Repeat, stem: str, labels: Labels) -> str:
        runs = [
            (copies, self._construct(holder_in(body), stem, labels))
            for copies, body in node.counted_parts()
        ]

        def times(copies: int, each: str) -> str:
            return f"{each} for _ in range({self._placeholders.hold(formula_of(copies))})"

        if len(runs) == 1:
            return f"nn.ModuleList({times(*runs[0])})"
        items = (each if n == 1 else f"*({times(n, each)})" for n, each in runs)
        return f"nn.ModuleList([{', '.join(items)}])"
