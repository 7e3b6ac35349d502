"""Walks the unrolled model once, wiring up the circuit and sharing out the mass."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

from modspec import ir
from modspec.analysis.circuit import (
    Circuit,
    Path,
    PlannedWeight,
    Region,
    Shortcut,
    Signal,
    Signals,
    Stacking,
    Step,
    key_of,
    pattern,
)
from modspec.analysis.report import PartReport
from modspec.diagnostics import Span
from modspec.primitives.base import Bond


class _Recursion(NamedTuple):
    name: str
    span: Span
    """Of its outermost call."""
    key: str
    """Where the outermost recursion around it began."""


class _Place(NamedTuple):
    path: Path
    share_per_mass: float
    """The share of the whole model that one unit of mass has here."""
    bound: float | None = None
    is_shared: bool = False
    stacking: Stacking = Stacking()
    recursion: _Recursion | None = None
    sites: Mapping[int, Hashable] | None = None
    """In a recursion, whose paths grow with its depth: the site of each atom, by its `id`."""

    def into(self, step: str | int) -> "_Place":
        return _Place((*self.path, step), *self[1:])

    def stacked(self, span: Span, count: int) -> "_Place":
        return self._replace(stacking=Stacking(span, self.stacking.copies * count))


class Unrolled:
    def __init__(self, model: ir.Model) -> None:
        self.circuit = Circuit()
        self.weights: dict[Path, PlannedWeight] = {}
        self.parts: dict[Path, PartReport | None] = {}
        """None holds a part's place in the order while the parts inside it are visited."""
        self.declared: dict[int, PartReport] = {}
        inputs = {name: Signal(tensor) for name, tensor in model.inputs}
        self._values: dict[str, Signals] = {name: (signal,) for name, signal in inputs.items()}
        first = self._values[model.inputs[0][0]]
        outputs = self._visit(model.body, first, _Place((), 1 / model.body.mass))
        self.whole = self._region(tuple(inputs.values()), outputs, 0)

    def _visit(self, node: ir.Node, inputs: Signals, place: _Place) -> Signals:
        return _VISITORS[type(node)](self, node, inputs, place)

    def _series(self, node: ir.Series, inputs: Signals, place: _Place) -> Signals:
        for stage in node.parts:
            inputs = self._visit(stage, inputs, place)
        return inputs

    def _parallel(self, node: ir.Parallel, inputs: Signals, place: _Place) -> Signals:
        return tuple(out for part in node.parts for out in self._visit(part, inputs, place))

    def _read(self, node: ir.Read, inputs: Signals, place: _Place) -> Signals:
        return self._values[node.name]

    def _let(self, node: ir.Let, inputs: Signals, place: _Place) -> Signals:
        self._values[node.name] = self._visit(node.parts[0], inputs, place)
        return self._visit(node.parts[1], inputs, place)

    def _call(self, node: ir.Call, inputs: Signals, place: _Place) -> Signals:
        if node.recursion:
            recursion = place.recursion
            if not recursion or recursion.name != node.recursion:
                key = recursion.key if recursion else pattern(place.path, "*")
                recursion = _Recursion(node.recursion, node.span, key)
            nested = place.stacking._replace(is_nested=True)
            place = place._replace(recursion=recursion, stacking=nested)
        return self._visit(node.body, inputs, place)

    def _copy(self, node: ir.Copy, inputs: Signals, place: _Place) -> Signals:
        assert place.recursion is not None
        applied = (each for each in node.walk() if isinstance(each, ir.Apply))
        sites = {
            id(each): (place.recursion.key, node.pattern, position)
            for position, each in enumerate(applied, node.offset)
        }
        place = place.stacked(place.recursion.span, node.count)._replace(sites=sites)
        return self._with_mass(node, inputs, place)

    def _repeat(self, node: ir.Repeat, inputs: Signals, place: _Place) -> Signals:
        place = _reweighted(place, node).stacked(node.span, sum(node.counts))
        for indices, body in node.runs():
            for index in indices:
                inputs = self._visit(body, inputs, place.into(index))
        return inputs

    def _with_mass(self, node: ir.Wrapper, inputs: Signals, place: _Place) -> Signals:
        return self._visit(node.body, inputs, _reweighted(place, node))

    def _with_bound(self, node: ir.WithBound, inputs: Signals, place: _Place) -> Signals:
        return self._visit(node.body, inputs, place._replace(bound=_least(place.bound, node.bound)))

    def _sum(self, node: ir.Sum, inputs: Signals, place: _Place) -> Signals:
        inner = place
        if not place.stacking.is_nested:
            # A stack inside a branch has a stream of its own.
            inner = place._replace(stacking=Stacking(place.stacking.stack))
        outputs = [
            self._visit(term, inputs, place if isinstance(term, ir.Sum) else inner)
            for term in node.parts
        ]
        return tuple(self._step(node, terms, place).output for terms in zip(*outputs, strict=True))

    def _scaled(self, node: ir.Scaled, inputs: Signals, place: _Place) -> Signals:
        scaled = self._visit(node.body, inputs, place)
        return tuple(self._step(node, (x,), place).output for x in scaled)

    def _apply(self, node: ir.Apply, inputs: Signals, place: _Place) -> Signals:
        step = self._step(node, inputs, place)
        step.mask = next(iter(self._values[node.mask.name]), None) if node.mask else None
        step.layer = key_of(place.path) if node.has_layers else None
        if not node.weights:
            assert isinstance(node.primitive, Bond)
            step.bond = node.primitive
            return (step.output,)
        site = place.sites and not place.is_shared and place.sites[id(node)]
        site = site or pattern(place.path, "*")
        step.weights = weights = []
        for each in node.weights:
            path = (*place.path, each.name)
            if path not in self.weights:
                self.weights[path] = PlannedWeight(path, each, (site, each.name), place.is_shared)
            weights.append(weight := self.weights[path])
            weight.share += place.share_per_mass
            weight.bound = _least(weight.bound, place.bound)
            weight.uses.append(step)
        return (step.output,)

    def _step(self, node: ir.Apply | ir.Sum | ir.Scaled, inputs: Signals, place: _Place) -> Step:
        output = Signal(node.output[0] if type(node) is ir.Apply else inputs[0].type)
        self.circuit.add(step := Step(node, inputs, output, place.stacking))
        return step

    def _labelled(self, node: ir.Labelled | ir.Shared, inputs: Signals, place: _Place) -> Signals:
        if isinstance(node, ir.Shared):
            place = place._replace(path=(node.name,), is_shared=True)
            self._values |= {name: self._values[m.name] if m else () for name, m in node.masks}
        elif node.has_layers:
            place = place.into(node.label)
        is_later_copy = any(step for step in place.path if isinstance(step, int))
        if is_later_copy or not node.body.weight_count or place.path in self.parts:
            return self._visit(node.body, inputs, place)
        self.parts[place.path] = None
        inputs, start = self.circuit.copies(inputs), self.circuit.position
        outputs = self._visit(node.body, inputs, place)
        self.parts[place.path] = _part(node, place, self._region(inputs, outputs, start))
        return outputs

    def _declared(self, node: ir.WithSensitivity, inputs: Signals, place: _Place) -> Signals:
        """Paths through the part take the declared figure. Those that start inside it do not."""
        detached, start = self.circuit.copies(inputs, sensitivity=0.0), self.circuit.position
        inner = self._visit(node.body, detached, place)
        if id(node) not in self.declared:
            self.declared[id(node)] = _part(node, place, self._region(detached, inner, start))
        outputs = self.circuit.copies(inner)
        for signal in inputs:
            self.circuit.add(Shortcut(signal, outputs, node.sensitivity))
        return outputs

    def _region(self, inputs: Signals, outputs: Signals, start: int) -> Region:
        return Region(inputs, outputs, start, self.circuit.position)


def _reweighted(place: _Place, node: ir.Node) -> _Place:
    return place._replace(share_per_mass=place.share_per_mass * node.mass_factor)


def _least(first: float | None, second: float | None) -> float | None:
    return min(first, second) if first and second else first or second


def _part(node: ir.Wrapper, place: _Place, region: Region) -> PartReport:
    return PartReport(place.path, node, node.mass * place.share_per_mass, region)


_VISITORS: dict[type[ir.Node], Callable[[Unrolled, Any, Signals, _Place], Signals]] = {
    ir.Apply: Unrolled._apply,
    ir.Call: Unrolled._call,
    ir.Copy: Unrolled._copy,
    ir.Labelled: Unrolled._labelled,
    ir.Let: Unrolled._let,
    ir.Parallel: Unrolled._parallel,
    ir.Read: Unrolled._read,
    ir.Repeat: Unrolled._repeat,
    ir.Scaled: Unrolled._scaled,
    ir.Series: Unrolled._series,
    ir.Shared: Unrolled._labelled,
    ir.Sum: Unrolled._sum,
    ir.WithBound: Unrolled._with_bound,
    ir.WithMass: Unrolled._with_mass,
    ir.WithSensitivity: Unrolled._declared,
}
