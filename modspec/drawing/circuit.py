"""Turns a model into a figure: series as columns, branches as rows, and repeats folded."""

from fractions import Fraction

from modspec import ir
from modspec.drawing.figures import Figure, box, column, frame, row
from modspec.shapes import describe


def circuit(model: ir.Model) -> Figure:
    name, tensor = model.inputs[0]
    body = _figure(model.body, 1 / model.body.mass)
    entry = [box(name, str(tensor), "value")] * body.is_fed
    return column([*entry, body, box(model.name, describe(model.body.output), "value")])


def _figure(node: ir.Node, share_per_mass: float) -> Figure:
    def of(part: ir.Node) -> Figure:
        return _figure(part, share_per_mass * node.mass_factor)

    share = f"{100 * node.mass * share_per_mass:.3g}%" if node.mass * share_per_mass else "frozen"
    match node:
        case ir.Apply():
            return _primitive(node, "", share)
        case ir.Series():
            return column([of(stage) for stage in node.parts])
        case ir.Parallel():
            return row([of(branch) for branch in node.parts])
        case ir.Sum():
            return column([row([of(term) for term in node.parts]), box("+", "", "bond")])
        case ir.Scaled():
            return column([of(node.body), box(f"× {_number(node.factor)}", "", "bond")])
        case ir.Read():
            return box(ir.written_name(node.name), describe(node.output), "value", is_fed=False)
        case ir.Let(parts=(value, body)):
            named = box(f"let {ir.written_name(node.name)}", "", "value")
            return row([column([of(value), named]), of(body)], leaving=1)
        case ir.Repeat():
            return column([frame(f"× {n}", of(part), "repeat") for n, part in node.counted_parts()])
        case ir.Labelled() | ir.Shared() if node.body.weight_count:
            label = node.label if isinstance(node, ir.Labelled) else f"shared {node.name}"
            if atom := _lone_atom(node.body):
                return _primitive(atom, f"{label}: ", share)
            return frame(f"{label} {share}", of(node.body), "part")
    return of(node.parts[0])


def _lone_atom(node: ir.Node) -> ir.Apply | None:
    while isinstance(node, ir.Call | ir.WithMass | ir.WithBound | ir.WithSensitivity):
        node = node.body
    return node if isinstance(node, ir.Apply) else None


def _primitive(node: ir.Apply, prefix: str, share: str) -> Figure:
    shape = describe(node.output).removeprefix(node.output[0].kind).removesuffix(" in heads")
    if node.weights:
        return box(prefix + node.primitive.name, f"{shape} {share}", "atom")
    return box(
        type(node.primitive).__name__, shape if node.output != node.input[:1] else "", "bond"
    )


def _number(value: Fraction) -> str:
    return str(value) if value.denominator < 10_000 else f"{float(value):.4g}"
