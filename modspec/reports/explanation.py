"""What `explain` shows: a model's parts, weights, bounds and sharpness, as text and as JSON."""

import math
from functools import cached_property
from typing import Any

from modspec import ir
from modspec.analysis.bounds.certificate import FIRST_ORDER, Certificate, Slack, certify, loosest
from modspec.analysis.bounds.chain_rule import Bounds
from modspec.analysis.bounds.sharpness import loss_smoothness, part_sharpness
from modspec.analysis.bounds.wide import ratio, show
from modspec.analysis.circuit import key_of
from modspec.analysis.families import Family, families
from modspec.analysis.report import PartReport, Report
from modspec.reports.formats import place, table
from modspec.reports.verdict import check_json
from modspec.shapes import describe

_SECOND_ORDER = ("alpha", "beta", "gamma")
_LARGEST_USEFUL = 1e6
_MEANINGS = {
    "size": "size of the output",
    "input": "sensitivity to the input",
    "weights": "sensitivity to the weights",
    "alpha": "sharpness alpha",
    "beta": "sharpness beta",
    "gamma": "sharpness gamma",
}


class Explanation:
    def __init__(self, report: Report, length: int) -> None:
        """`length` stands for each dynamic axis where operations are counted."""
        self._report, self._length = report, length

    @cached_property
    def _true(self) -> Certificate:
        return certify(self._report)

    @cached_property
    def _nominal(self) -> Bounds:
        return certify(self._report, nominal=True).bounds

    @cached_property
    def _loosest(self) -> dict[str, Slack]:
        return loosest(self._report, self._true.bounds)

    def json(self) -> dict[str, Any]:
        report, bounds = self._report, self._true.bounds
        smooth = not self._true.kinks
        return check_json(report) | {
            "mass": report.model.body.mass,
            "sensitivity": report.sensitivity,
            "weights": {
                w.key: {
                    "shape": w.weight.shape,
                    "scale": w.scale,
                    "start": 0.0 if w.is_bias else w.start,
                    "share": w.share,
                    "bound": w.bound,
                }
                for w in report.weights
            },
            "bounds": {name: getattr(bounds, name) for name in FIRST_ORDER},
            "loosest": {
                name: _located(slack.node) | {"factor": slack.factor}
                for name, slack in self._loosest.items()
            },
            "sharpness": {
                "certified": self._sharpness_json(bounds) if smooth else None,
                "nominal": self._sharpness_json(self._nominal) if smooth else None,
                "not_smooth": [_located(kink) for kink in self._true.kinks],
            },
            "parts": {key_of(part.path): self._part_json(part) for part in report.parts},
        }

    def text(self, *, every_bound: bool) -> str:
        model = self._report.model
        inputs = describe(tuple(tensor for _, tensor in model.inputs))
        is_dynamic = any(
            isinstance(axis, str) for _, tensor in model.inputs for axis in tensor.axes
        )
        summary = (
            f"{model.name}: {inputs} -> {describe(model.body.output)}\n"
            f"{model.weight_count:,} weights, mass {model.body.mass:g}, "
            f"{_abbreviated(self._flops(model.body))} FLOPs an example"
            + (f" with dynamic axes of {self._length}" if is_dynamic else "")
        )
        columns = ("output", "weights", "FLOPs", "mass", "size")
        parts = table(("part", *columns), [self._part_row(p) for p in self._report.parts], 2)
        columns = ("shape", "norm", "bound", "start", "scale")
        weights = [_weight_row(family) for family in families(self._report.weights)]
        sections = [self._report.summary(), summary, parts, table(("weight", *columns), weights, 3)]
        return "\n\n".join([*sections, *self._bounds(every_bound)])

    def _flops(self, node: ir.Node) -> int:
        """Of the matrix products in a forward pass."""
        if isinstance(node, ir.Apply):
            return 2 * node.primitive.multiply_adds(node.input, self._length)
        return sum(copies * self._flops(part) for copies, part in node.counted_parts())

    def _sharpness_json(self, found: Bounds) -> dict[str, Any]:
        smoothness = loss_smoothness(self._report, found)
        steps = {loss: ratio(1, value) for loss, value in smoothness.items()}
        return _second_order(found) | {"smoothness": smoothness, "step_per_dual_norm": steps}

    def _part_json(self, part: PartReport) -> dict[str, Any]:
        sharpness = part_sharpness(self._report, part)
        return {
            "output": describe(part.node.output),
            "weights": part.node.body.weight_count,
            "flops": self._flops(part.node),
            "share": part.share,
            "sensitivity": self._report.circuit.sensitivity(part.region),
            "size": part.size,
            "sharpness": sharpness and _second_order(sharpness),
        }

    def _part_row(self, part: PartReport) -> tuple[str, ...]:
        *outer, label = (step for step in part.path if isinstance(step, str))
        weights = part.node.body.weight_count
        repeats = (node for node in part.node.walk() if isinstance(node, ir.Repeat))
        copies = next((sum(r.counts) for r in repeats if r.weight_count == weights), None)
        return (
            "  " * len(outer) + label + (f" x {copies}" if copies else ""),
            describe(part.node.output),
            f"{weights:,}",
            _abbreviated(self._flops(part.node)),
            f"{part.share:.1%}",
            f"{part.size:.3g}",
        )

    def _are_bounds_useful(self) -> bool:
        # A deep model's first-order bounds settle it, at a third of the work.
        if max(certify(self._report, second_order=False).bounds) > _LARGEST_USEFUL:
            return False
        return bool(self._true.kinks) or max(self._true.bounds) <= _LARGEST_USEFUL

    def _bounds(self, every_bound: bool) -> list[str]:
        if not (every_bound or self._are_bounds_useful()):
            return ["The worst-case bounds are too large to be of use; `--bounds` lists them."]
        report, true, kinks = self._report, self._true.bounds, self._true.kinks
        nominal = self._nominal._replace(input=report.sensitivity, weights=1.0)
        rows: list[tuple[str, ...]] = [
            (_MEANINGS[name], show(getattr(nominal, name)), show(getattr(true, name)))
            for name in (FIRST_ORDER if kinks else _MEANINGS)
        ]
        losses = [] if kinks else [loss_smoothness(report, each) for each in (self._nominal, true)]
        for loss in losses[0] if losses else ():
            rows.append(
                (f"smoothness of {loss.replace('_', ' ')}", *(show(x[loss]) for x in losses))
            )
        notes = [
            f"`{node.primitive.name}` on {place(node.span)} loosens the {_MEANINGS[name]} most, "
            f"by a factor of {show(factor, 3)}."
            for name, (node, factor) in self._loosest.items()
        ]
        if kinks:
            named = (f"`{kink.primitive.name}` on {place(kink.span)}" for kink in kinks)
            notes.append(f"The model is not smooth, because of {', '.join(named)}.")
        else:
            notes.append("Steepest descent takes lr = dual norm of the gradient / smoothness.")
        return [table(("", "nominal", "bound"), rows, 1), "\n".join(notes)]


def _second_order(found: Bounds) -> dict[str, Any]:
    return {name: getattr(found, name) for name in _SECOND_ORDER}


def _located(node: ir.Apply) -> dict[str, Any]:
    return {
        "primitive": node.primitive.name,
        "line": node.span.line,
        "file": node.span.file or None,
    }


def _abbreviated(number: int) -> str:
    power = min(5, (len(str(number)) - 1) // 3)
    return f"{number / 1000**power:.3g}{' kMGTP'[power]}".strip()


def _weight_row(family: Family) -> tuple[str, ...]:
    first = family.members[0]
    return (
        family.title,
        str(list(first.weight.shape)),
        str(first.weight.norm).removesuffix("()"),
        f"{first.bound:g}" if first.bound else "-",
        "0" if first.is_bias else _spread(family.starts),
        _spread(family.scales) if any(family.scales) else "frozen",
    )


def _spread(values: list[float]) -> str:
    low, high = min(values), max(values)
    return f"{low:.4g}" if math.isclose(low, high) else f"{low:.4g} to {high:.4g}"
