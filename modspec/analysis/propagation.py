"""Walks the unrolled model once, carrying masses and nominal sizes, and wiring up the circuit."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from modspec import ir
from modspec.analysis import rejections
from modspec.analysis.circuit import Circuit, Signal, Signals, detached
from modspec.analysis.report import PartReport, Path
from modspec.diagnostics import Diagnostic, Note, Span
from modspec.primitives.base import AtomWeight


class Place(NamedTuple):
    path: Path
    share_per_mass: float
    """The share of the whole model that one unit of mass has here."""

    def into(self, step: str | int) -> "Place":
        return Place((*self.path, step), self.share_per_mass)


class Use(NamedTuple):
    """A weight, and the signal that it feeds."""

    place: Place
    weight: AtomWeight
    output: Signal
    span: Span


class Propagation:
    def __init__(self) -> None:
        self.circuit = Circuit()
        self.uses: list[Use] = []
        self.parts: list[PartReport] = []
        self.assumptions = defaultdict[str, set[int]](set)
        """The lines on which each is made."""
        self.errors: dict[tuple[str, Span], Diagnostic] = {}

    def reject(self, diagnostic: Diagnostic | None) -> None:
        """Record an error, once for all the copies of a part."""
        if diagnostic:
            self.errors.setdefault((diagnostic.code, diagnostic.span), diagnostic)

    def visit(self, node: ir.Node, inputs: Signals, place: Place) -> Signals:
        match node:
            case ir.Apply():
                return (self._apply(node, inputs, place),)
            case ir.Series():
                for stage in node.parts:
                    inputs = self.visit(stage, inputs, place)
                return inputs
            case ir.Parallel():
                return tuple(out for part in node.parts for out in self.visit(part, inputs, place))
            case ir.Sum():
                terms = [self.visit(term, inputs, place) for term in node.parts]
                return tuple(self._add(node, column) for column in zip(*terms, strict=True))
            case ir.Scaled():
                return tuple(self._scale(node, out) for out in self.visit(node.body, inputs, place))
            case ir.Repeat():
                return self._repeat(node, inputs, place, declared=False)
            case ir.Labelled() if node.weight_count:
                return self._labelled(node, inputs, place.into(node.label))
            case ir.WithMass():
                rescale = node.total and node.total / node.body.mass
                inner = Place(place.path, place.share_per_mass * rescale)
                return self.visit(node.body, inputs, inner)
            case ir.WithSensitivity():
                return self._declared(node, inputs, place)
            case ir.Wrapper():
                return self.visit(node.body, inputs, place)
        raise AssertionError(node)

    def _derive(
        self, inputs: Sequence[Signal], size: float, gains: Sequence[float], span: Span, cause: str
    ) -> Signal:
        output = Signal(size)
        if rejections.exceeds_one(size):
            inherited = next((signal.growth for signal in inputs if signal.growth), None)
            output.growth = inherited or Note(span, f"{cause} brings the size to {size:.4g}")
        for signal, gain in zip(inputs, gains, strict=True):
            self.circuit.connect(signal, (output,), gain)
        return output

    def _add(self, node: ir.Sum, terms: Sequence[Signal]) -> Signal:
        size = sum(term.size for term in terms)
        return self._derive(terms, size, [1.0] * len(terms), node.span, "this sum")

    def _scale(self, node: ir.Scaled, signal: Signal) -> Signal:
        factor = abs(float(node.factor))
        size = factor and factor * signal.size
        return self._derive([signal], size, [factor], node.span, "this factor")

    def _apply(self, node: ir.Apply, inputs: Signals, place: Place) -> Signal:
        sizes = [signal.size for signal in inputs]
        multiplies = any(weight.bilinear for weight in node.weights)
        if multiplies and place.share_per_mass and rejections.exceeds_one(sizes[0]):
            self.reject(rejections.input_too_large(node, place.path, inputs[0]))
            sizes = [1.0]  # Go on as if it were mended, so that one cause gives one error.
        for assumption in node.primitive.assumptions():
            self.assumptions[assumption].add(node.span.line)
        size, gains = node.primitive.nominal(node.input, sizes)
        output = self._derive(inputs, size, gains, node.span, "this")
        self.uses += (Use(place.into(w.name), w, output, node.span) for w in node.weights)
        return output

    def _repeat(self, node: ir.Repeat, inputs: Signals, place: Place, *, declared: bool) -> Signals:
        signals = inputs = self.circuit.copies(inputs)
        start = self.circuit.position
        for indices, body in node.runs():
            for index in indices:
                signals = self.visit(body, signals, place.into(index))
        if not declared:
            sensitivity = self.circuit.sensitivity(inputs, signals, start)
            self.reject(rejections.compounding(node, sensitivity))
        return signals

    def _labelled(self, node: ir.Labelled, inputs: Signals, place: Place) -> Signals:
        if any(step for step in place.path if isinstance(step, int)):
            return self.visit(node.body, inputs, place)
        inputs = self.circuit.copies(inputs)
        start, row = self.circuit.position, len(self.parts)
        outputs = self.visit(node.body, inputs, place)
        report = PartReport(
            path=place.path,
            output=node.output,
            weight_count=node.weight_count,
            share=node.mass * place.share_per_mass,
            sensitivity=self.circuit.sensitivity(inputs, outputs, start),
            size=sum(output.size for output in outputs),
        )
        self.parts.insert(row, report)
        return outputs

    def _declared(self, node: ir.WithSensitivity, inputs: Signals, place: Place) -> Signals:
        """Paths through the part take the declared figure. Those that start inside it do not."""
        assumption = f"the declared `sensitivity = {node.sensitivity:g}` is right"
        self.assumptions[assumption].add(node.span.line)
        if isinstance(node.body, ir.Repeat):
            inner = self._repeat(node.body, detached(inputs), place, declared=True)
        else:
            inner = self.visit(node.body, detached(inputs), place)
        outputs = self.circuit.copies(inner)
        for signal in inputs:
            self.circuit.connect(signal, outputs, node.sensitivity)
        return outputs
