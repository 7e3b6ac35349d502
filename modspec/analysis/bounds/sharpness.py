"""Second-order figures: each part's sharpness, and how smooth the usual losses are."""

import math
from collections import defaultdict

from modspec.analysis.bounds.chain_rule import Bounds, ChainRule, Range
from modspec.analysis.circuit import leverage
from modspec.analysis.report import PartReport, Report


def part_sharpness(report: Report, part: PartReport) -> Bounds | None:
    """Nominal, and in the part's own modular norm. None if the part is not smooth."""
    steps, reach = report.circuit.steps(part.region), report.circuit.reach(part.region)
    uses = defaultdict(list)
    for step in steps:
        for weight in step.weights:
            uses[weight].append(step)
    total = sum(weight.share for weight in uses)
    ranges = {}
    for weight, inside in uses.items():
        moved = weight.share and leverage(inside, weight, reach)
        ranges[weight.path] = Range(1.0, moved and weight.share / total / moved)
    chain = ChainRule(ranges, lambda _: True)
    found = chain.run(steps, {x: x.size for x in part.region.inputs}, part.region.outputs)
    return None if chain.kinks else found


def loss_smoothness(report: Report, found: Bounds) -> dict[str, float]:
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
        name: found.alpha * slope + found.weights * found.weights * curvature
        for name, (slope, curvature) in errors.items()
    }
