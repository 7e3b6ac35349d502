"""Turns an observed graph into the circuit that the planner takes, as it takes a spec's."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from modspec import ir
from modspec.analysis.circuit import Circuit, PlannedWeight, Region, Signal, Stacking, Step
from modspec.diagnostics import START
from modspec.interop.adoption.functions import Opaque, Selection
from modspec.interop.adoption.graph import Node, Rows, Use
from modspec.interop.adoption.observing import Observation
from modspec.primitives.atoms import Bias, Embed, Gain, Linear, Parameter, TiedHead
from modspec.primitives.base import MAX_ABS, ROW_RMS, Atom, AtomWeight, Function, Norm
from modspec.primitives.joining import Multiply
from modspec.primitives.recurrence import GRU
from modspec.runtime.norms import Spectral
from modspec.shapes import TensorType

_ROLES: dict[str, Any] = {"bias": "adds", "vector": "replaces", "recurrent": "recurs"}
_FOUR_GATES = Spectral(slices=4)
_IDS = TensorType(kind="index", axes=(1,))
# Any step may be one of many, so slopes are never taken at their steepest.
_ANYWHERE = Stacking(START)


class _Apart(Opaque):
    """A sum of experts' outputs, to which more experts may be added."""


class ObservedCircuit:
    def __init__(self, observation: Observation) -> None:
        self.circuit = Circuit()
        self.weights: dict[tuple[str, Rows | None], PlannedWeight] = {}
        """Each part of a fused parameter is a weight of its own."""
        self.uses = defaultdict[PlannedWeight, list[Use]](list)
        self.experts: dict[Step, int] = {}
        """For a step in one of several experts that are separate modules: how many there are."""
        self.lstms: set[Step] = set()
        nodes = observation.nodes
        self._tables = {u.key: u for node in nodes for u in node.uses if u.kind == "lookup"}
        picks = (node for node in nodes if isinstance(node.operation, Selection))
        self._picks = Counter(node.inputs[0] for node in picks)
        self._readers = Counter([*(x for node in nodes for x in node.inputs), *observation.outputs])
        self._matrices: dict[Node, Step] = {}
        self._signals: dict[Node, Signal] = {}
        self._experts: dict[Signal, int] = {}
        for node in nodes:
            self._signals[node] = self._visit(node)
        inputs = tuple(self._signals[node] for node in nodes if not node.inputs)
        outputs = tuple(self._signals[node] for node in observation.outputs)
        self.whole = Region(inputs, outputs, 0, self.circuit.position)
        self.steps = self.circuit.steps(self.whole)

    def _visit(self, node: Node) -> Signal:
        inputs, operation = tuple(self._signals[x] for x in node.inputs), node.operation
        if operation == "input":
            return Signal(_vectors(node.width))
        if operation == "sum" and all(x in self._experts for x in inputs):
            operation = _Apart()  # Each expert has filled in its own positions.
        if operation == "sum":
            return self._add(ir.Sum, inputs, node.width).output
        if isinstance(operation, float):
            return self._add(ir.Scaled, inputs, node.width, factor=Fraction(operation)).output
        if not isinstance(operation, Function):
            return self._layer(node, node.uses, inputs[0])
        if isinstance(operation, Selection):
            if (count := self._picks[node.inputs[0]]) == 1:
                return inputs[0]
            operation = Selection(count=count)
        step = self._add(ir.Apply, inputs, node.width, primitive=operation)
        step.bond = operation
        if isinstance(operation, Selection) and node.is_routed:
            self._experts[step.output] = operation.count
        return step.output

    def _layer(self, node: Node, uses: Sequence[Use], x: Signal) -> Signal:
        use, source = uses[0], node.inputs[0]
        if (
            use.kind == "bias"
            and self._readers[source] == 1
            and (step := self._matrices.get(source))
        ):
            step.weights = [*step.weights, self._weight(use, step)]  # As `Linear(bias = true)`.
            return x
        if use.kind == "lookup":
            x.type = _IDS
        elif use.kind == "matrix" and x.type.channels != use.fan_in:  # As for a kernel's patches.
            x = self._add(ir.Scaled, (x,), use.fan_in, factor=Fraction(1)).output
        table = self._tables.get(use.key) if use.kind == "matrix" else None
        atom = GRU.model_construct(width=node.width) if node.is_recurrent else _atom(use, table)
        step = self._add(ir.Apply, (x,), node.width, primitive=atom)
        step.weights = [self._weight(each, step) for each in uses]
        if node.is_recurrent and use.norm == _FOUR_GATES:
            self.lstms.add(step)
        if not table:
            self._matrices |= {node: step} if use.kind == "matrix" else {}
            return step.output
        # torch's tied head does not divide by the width, as `Unembed` does. If the table and the
        # input start too large for that, what they give at their start is taken as size 1.
        start = TiedHead.usual_gain * (table.size or 0) * (use.size or 1)
        factor = min(use.fan_in, 1 / start) if start else use.fan_in
        return self._add(ir.Scaled, (step.output,), node.width, factor=Fraction(factor)).output

    def _weight(self, use: Use, step: Step) -> PlannedWeight:
        is_table = use.key in self._tables
        key = use.key, None if is_table else use.rows
        if key not in self.weights:
            self.weights[key] = PlannedWeight((use.key,), _described(use), key, is_shared=False)
        weight = self.weights[key]
        weight.is_shared = bool(weight.uses)
        weight.uses.append(step)
        self.uses[weight].append(use)
        return weight

    def _add(self, kind: Any, inputs: tuple[Signal, ...], width: int, **fields: Any) -> Step:
        node = kind.model_construct(span=START, input=tuple(x.type for x in inputs), **fields)
        self.circuit.add(step := Step(node, inputs, Signal(_vectors(width)), _ANYWHERE))
        # An expert ends where its output is put together with others.
        is_inside = len(inputs) == 1 or isinstance(fields.get("primitive"), Multiply | _Apart)
        if is_inside and (count := max(self._experts.get(x, 0) for x in inputs)):
            self._experts[step.output] = self.experts[step] = count
        return step


def _vectors(width: int) -> TensorType:
    return TensorType.model_construct(kind="float", axes=(max(width, 1),))


def _atom(use: Use, table: Use | None) -> Atom:
    """Only a gain's and a table's starts are given. Matrices are planned as in a spec."""
    if table:
        return TiedHead.model_construct(width=use.fan_in, init=table.size)
    if use.kind == "lookup":
        return Embed.model_construct(init=use.size)
    if use.kind == "gain":
        return Gain.model_construct(init=use.size)
    if use.kind == "matrix":
        return Linear.model_construct(out=len(use.rows or range(use.fan_out)))
    return Bias() if use.kind == "bias" else Parameter.model_construct()


def _described(use: Use) -> AtomWeight:
    role = _ROLES.get(use.kind, "multiplies")
    if use.kind == "lookup":  # Two axes, so that it counts as a matrix where it is a tied head.
        return AtomWeight("", (use.fan_out, use.fan_in), ROW_RMS, role)
    if use.kind not in ("matrix", "recurrent"):
        return AtomWeight("", (use.fan_out,), MAX_ABS if use.kind == "gain" else ROW_RMS, role)
    norm = Norm(kind="Spectral", batch_axes=getattr(use.norm, "batch_axes", 0))
    return AtomWeight("", (len(use.rows or range(use.fan_out)), use.fan_in), norm, role)
