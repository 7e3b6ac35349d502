"""Second-order figures: each part's sharpness, and how smooth the usual losses are."""

import math

from modspec import ir
from modspec.analysis.estimates import Estimate, Estimator, Range
from modspec.analysis.report import PartReport, Report


def part_sharpness(report: Report, part: PartReport) -> Estimate | None:
    """Nominal, and in the part's own modular norm. None if the part is not smooth."""
    steps, reach = report.circuit.steps(part.region), report.circuit.reach(part.region)
    paths: dict[tuple[str | int, ...], float] = {}
    for step in steps:
        for weight in step.node.weights if isinstance(step.node, ir.Apply) else ():
            path = (*step.path, weight.name)
            paths[path] = paths.get(path, 0) + reach[step.output]
    shares = {w.path: w.share for w in report.weights if w.path in paths}
    total = sum(shares.values())
    ranges = {
        path: Range(1.0, share / total / paths[path] if share and paths[path] else 0.0)
        for path, share in shares.items()
    }
    estimator = Estimator(ranges, lambda _: True)
    found = estimator.run(steps, {x: x.size for x in part.region.inputs}, part.region.outputs)
    return None if estimator.kinks else found


def loss_smoothness(report: Report, found: Estimate) -> dict[str, float]:
    """The λ of each loss: no direction of modular norm 1 has a second derivative above it.

    With an error that is σ-Lipschitz and τ-smooth in the output, λ = σ·α + τ·K².
    """
    if len(report.model.body.output) > 1:
        return {}
    classes = report.model.body.output[0].channels
    errors = {
        "squared_error": (found.size + 1, 1.0),  # Half the mean square, with targets of size 1.
        "cross_entropy": (math.sqrt(2 * classes), classes / 2),
    }
    return {
        name: found.alpha * slope + found.weights * found.weights * bend
        for name, (slope, bend) in errors.items()
    }
