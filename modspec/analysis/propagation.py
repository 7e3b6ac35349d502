"""Walks the unrolled model once, carrying masses and nominal sizes, and wiring up the circuit."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from modspec import ir
from modspec.analysis import rejections
from modspec.analysis.circuit import Circuit, Path, Region, Shortcut, Signal, Signals, Step
from modspec.analysis.report import PartReport
from modspec.diagnostics import Diagnostic, Note, Span
from modspec.primitives.base import Atom, AtomWeight, Bond, Constants
from modspec.primitives.custom import Custom


class Place(NamedTuple):
    path: Path
    share_per_mass: float
    """The share of the whole model that one unit of mass has here."""
    bound: float = math.inf

    def into(self, step: str | int) -> "Place":
        return Place((*self.path, step), self.share_per_mass, self.bound)


@dataclass(slots=True)
class Uses:
    """All the uses of one weight."""

    weight: AtomWeight
    span: Span
    share: float = 0.0
    bound: float = math.inf
    outputs: list[Signal] = field(default_factory=list)
    too_large: Diagnostic | None = None
    """An error if it turns out that the weight learns."""


class Propagation:
    def __init__(self, inputs: dict[str, Signals]) -> None:
        self.circuit = Circuit()
        self.values = inputs
        self.weights: dict[Path, Uses] = {}
        self.parts: dict[Path, PartReport | None] = {}
        """None holds a part's place in the order while the parts inside it are visited."""
        self.declared: dict[int, PartReport] = {}
        self._declared_at: set[Span] = set()
        """A repeat has the span of its call, and so does a `sensitivity` given in that call."""
        self.assumptions = defaultdict[str, set[Span]](set)
        self.trusted: set[str] = set()
        """The assumptions that stand in for true constants."""
        self.errors: dict[tuple[str, Span], Diagnostic] = {}

    def reject(self, diagnostic: Diagnostic | None) -> None:
        """Record an error, once for all the copies of a part."""
        if diagnostic:
            self.errors.setdefault((diagnostic.code, diagnostic.span), diagnostic)

    def visit(self, node: ir.Node, inputs: Signals, place: Place) -> Signals:
        return _VISITORS[type(node)](self, node, inputs, place)

    def _series(self, node: ir.Series, inputs: Signals, place: Place) -> Signals:
        for stage in node.parts:
            inputs = self.visit(stage, inputs, place)
        return inputs

    def _parallel(self, node: ir.Parallel, inputs: Signals, place: Place) -> Signals:
        return tuple(out for part in node.parts for out in self.visit(part, inputs, place))

    def _read(self, node: ir.Read, inputs: Signals, place: Place) -> Signals:
        return self.values[node.name]

    def _let(self, node: ir.Let, inputs: Signals, place: Place) -> Signals:
        self.values[node.name] = self.visit(node.parts[0], inputs, place)
        return self.visit(node.parts[1], inputs, place)

    def _call(self, node: ir.Call, inputs: Signals, place: Place) -> Signals:
        return self.visit(node.body, inputs, place)

    def _with_mass(self, node: ir.WithMass, inputs: Signals, place: Place) -> Signals:
        share = node.total and place.share_per_mass * node.total / node.body.mass
        return self.visit(node.body, inputs, place._replace(share_per_mass=share))

    def _with_bound(self, node: ir.WithBound, inputs: Signals, place: Place) -> Signals:
        return self.visit(node.body, inputs, place._replace(bound=min(place.bound, node.bound)))

    def _sum(self, node: ir.Sum, inputs: Signals, place: Place) -> Signals:
        def add(terms: Signals) -> Signal:
            size, slices = sum(t.size for t in terms), math.gcd(*(t.slices for t in terms))
            return self._derive(node, terms, Constants(size, (1.0,) * len(terms), slices=slices))

        outputs = [self.visit(term, inputs, place) for term in node.parts]
        return tuple(map(add, zip(*outputs, strict=True)))

    def _scaled(self, node: ir.Scaled, inputs: Signals, place: Place) -> Signals:
        c = abs(float(node.factor))
        return tuple(
            self._derive(node, (x,), Constants(c and c * x.size, (c,), slices=x.slices))
            for x in self.visit(node.body, inputs, place)
        )

    def _apply(self, node: ir.Apply, inputs: Signals, place: Place) -> Signals:
        if isinstance(node.primitive, Atom):
            return (self._atom(node, node.primitive, inputs[0], place),)
        assert isinstance(node.primitive, Bond)
        operands = [signal.operand for signal in inputs]
        for assumption in node.primitive.assumptions(operands):
            self.assumptions[assumption].add(node.span)
            if isinstance(node.primitive, Custom):
                self.trusted.add(assumption)
        constants = node.primitive.nominal(operands)
        if math.inf in constants.sensitivities and all(x.size < math.inf for x in inputs):
            self.reject(rejections.not_lipschitz(node))
        return (self._derive(node, inputs, constants),)

    def _atom(self, node: ir.Apply, atom: Atom, x: Signal, place: Place) -> Signal:
        role, too_large = node.weights[0].role, None
        size, sensitivity = (1.0, 0.0) if role == "replaces" else (x.size, 1.0)
        if role == "multiplies" and rejections.exceeds_one(size):
            too_large = rejections.input_too_large(node, place.path, x)
            # Go on as if it were mended, so that one cause gives one error.
            size = 1.0 if place.share_per_mass else size
        constants = Constants(size, (sensitivity,), slices=atom.output_slices(x.operand))
        output = self._derive(node, (x,), constants, place.path)
        for weight in node.weights:
            uses = self.weights.setdefault((*place.path, weight.name), Uses(weight, node.span))
            uses.share += place.share_per_mass
            uses.bound = min(uses.bound, place.bound)
            uses.outputs.append(output)
            if weight.role == "multiplies":
                uses.too_large = uses.too_large or too_large
        return output

    def _derive(
        self, node: ir.Apply | ir.Sum | ir.Scaled, inputs: Signals, found: Constants, at: Path = ()
    ) -> Signal:
        tensor = node.output[0] if isinstance(node, ir.Apply) else inputs[0].type
        output = Signal(tensor, found.size, found.slices)
        if rejections.exceeds_one(found.size):
            inherited = next((signal.growth for signal in inputs if signal.growth), None)
            cause = {ir.Sum: "this sum", ir.Scaled: "this factor"}.get(type(node), "this")
            output.growth = inherited or Note(
                node.span, f"{cause} brings the size to {found.size:.4g}"
            )
        self.circuit.add(Step(node, inputs, output, found.sensitivities, at))
        return output

    def _repeat(self, node: ir.Repeat, inputs: Signals, place: Place) -> Signals:
        signals = inputs = self.circuit.copies(inputs)
        start = self.circuit.position
        for indices, body in node.runs():
            for index in indices:
                signals = self.visit(body, signals, place.into(index))
        if node.span not in self._declared_at:
            sensitivity = self.circuit.sensitivity(self._region(inputs, signals, start))
            self.reject(rejections.compounding(node, sensitivity))
        return signals

    def _labelled(self, node: ir.Labelled | ir.Shared, inputs: Signals, place: Place) -> Signals:
        if isinstance(node, ir.Shared):
            place = place._replace(path=(node.name,))
        elif node.weight_count:
            place = place.into(node.label)
        is_later_copy = any(step for step in place.path if isinstance(step, int))
        if is_later_copy or not node.body.weight_count or place.path in self.parts:
            return self.visit(node.body, inputs, place)
        self.parts[place.path] = None
        inputs, start = self.circuit.copies(inputs), self.circuit.position
        outputs = self.visit(node.body, inputs, place)
        self.parts[place.path] = self._part(node, place, self._region(inputs, outputs, start))
        return outputs

    def _declared(self, node: ir.WithSensitivity, inputs: Signals, place: Place) -> Signals:
        """Paths through the part take the declared figure. Those that start inside it do not."""
        self.assumptions[f"the declared `sensitivity = {node.sensitivity:g}` is right"].add(
            node.span
        )
        detached, start = self.circuit.copies(inputs, sensitivity=0.0), self.circuit.position
        self._declared_at.add(node.span)
        inner = self.visit(node.body, detached, place)
        if id(node) not in self.declared:
            self.declared[id(node)] = self._part(node, place, self._region(detached, inner, start))
        outputs = self.circuit.copies(inner)
        for signal in inputs:
            self.circuit.add(Shortcut(signal, outputs, node.sensitivity))
        return outputs

    def _region(self, inputs: Sequence[Signal], outputs: Signals, start: int) -> Region:
        return Region(tuple(inputs), outputs, start, self.circuit.position)

    @staticmethod
    def _part(node: ir.Wrapper, place: Place, region: Region) -> PartReport:
        return PartReport(place.path, node, node.mass * place.share_per_mass, region)


_VISITORS: dict[type[ir.Node], Callable[[Propagation, Any, Signals, Place], Signals]] = {
    ir.Apply: Propagation._apply,
    ir.Call: Propagation._call,
    ir.Labelled: Propagation._labelled,
    ir.Let: Propagation._let,
    ir.Parallel: Propagation._parallel,
    ir.Read: Propagation._read,
    ir.Repeat: Propagation._repeat,
    ir.Scaled: Propagation._scaled,
    ir.Series: Propagation._series,
    ir.Shared: Propagation._labelled,
    ir.Sum: Propagation._sum,
    ir.WithBound: Propagation._with_bound,
    ir.WithMass: Propagation._with_mass,
    ir.WithSensitivity: Propagation._declared,
}
