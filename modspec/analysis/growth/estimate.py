"""Adds to a report all that rests on typical sizes, and so is an estimate and not a bound."""

from dataclasses import replace

from modspec.analysis.growth.assumptions import without_false_assumptions
from modspec.analysis.growth.balance import unbalanced, without_gradient
from modspec.analysis.growth.drift import drift
from modspec.analysis.growth.movement import Movements
from modspec.analysis.growth.variants import Variants
from modspec.analysis.report import Report


def with_estimate(report: Report, variants: Variants) -> Report:
    movements = Movements(report)
    drifts = {comparison.param: drift(comparison) for comparison in variants.comparisons()}
    dead = without_gradient(movements)
    # Drift in a weight that never learns is beside the point, and so is imbalance after drift.
    warnings = [dead] if dead else list(filter(None, drifts.values())) or unbalanced(movements)
    return replace(
        without_false_assumptions(movements),
        warnings=(*report.warnings, *warnings),
        transfers={param: not (warning or dead) for param, warning in drifts.items()},
    )
