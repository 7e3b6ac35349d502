"""A sweep's results as text and as JSON."""

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from modspec.commands.views import table
from modspec.experiments.curves import Comparison, Curve

if TYPE_CHECKING:
    from modspec.experiments.sweep import Sweep


def summary(comparisons: Sequence[Comparison], title: str, loss_name: str) -> str:
    sections = [title]
    for comparison in comparisons:
        sections += [
            f"{comparison.optimizer}: held-out {loss_name} by learning rate (* marks the best)",
            _losses(comparison),
            "\n".join(_advice(comparison)),
        ]
    return "\n\n".join(sections)


def _losses(comparison: Comparison) -> str:
    def cell(curve: Curve, rate: float) -> str:
        loss = curve.losses[rate]
        mark = "*" if rate == curve.best_rate else ""
        return f"{mark}{loss:#.4g}" if math.isfinite(loss) else "diverged"

    rates = comparison.rates
    rows = [
        (curve.label, f"{curve.weight_count:,}", *(cell(curve, rate) for rate in rates))
        for curve in comparison.curves
    ]
    return table(("size", "weights", *(f"{rate:g}" for rate in rates)), rows, 1)


def _advice(comparison: Comparison) -> Iterator[str]:
    rates = comparison.rates
    if (rate := comparison.rate_to_use) is None:
        yield "Every rate diverged at some size: try lower rates."
    elif cost := comparison.worst_cost(rate):
        yield f"Use lr = {rate:g}. It is within {cost:.3g} of the best loss at every size."
    else:
        yield f"Use lr = {rate:g}."

    if len(rates) == 1:
        yield "Only one rate was tried."
        return
    for edge, beyond in ((rates[0], "lower"), (rates[-1], "higher")):
        if labels := ", ".join(comparison.best_at(edge)):
            yield f"The best rate is at the grid's edge for {labels}: try {beyond} rates."
    if len(comparison.curves) > 1:
        yield from _transfer(comparison)


def _transfer(comparison: Comparison) -> Iterator[str]:
    if comparison.drift == 1:
        yield "The best rate is the same at every size."
        return
    if comparison.drift:
        yield f"The best rate moves by a factor of {comparison.drift:.3g} across sizes."
    if costs := comparison.transfer_costs:
        yield f"The smallest model's best rate, {comparison.curves[0].best_rate:g}, costs:"
        for label, cost in costs.items():
            yield f"  {f'{cost:.3g}' if math.isfinite(cost) else 'divergence'} at {label}"


def results_json(sweep: "Sweep", setup: dict[str, Any], loss_name: str) -> dict[str, Any]:
    return {
        "setup": setup,
        "loss": loss_name,
        "optimizers": {each.optimizer: _comparison_json(each) for each in sweep.comparisons()},
        "runs": [
            {"size": size.label, "params": run.params}
            | run.trial.model_dump()
            | run.outcome.model_dump()
            for size, run in sweep.finished
        ],
    }


def _comparison_json(comparison: Comparison) -> dict[str, Any]:
    rates, costs = comparison.rates, comparison.transfer_costs
    return {
        "rates": rates,
        "rate_to_use": comparison.rate_to_use,
        "drift": comparison.drift,
        "sizes": [
            {
                "size": curve.label,
                "weights": curve.weight_count,
                "losses": [_finite(loss) for loss in curve.losses.values()],
                "best_rate": curve.best_rate,
                "best_at_edge": curve.best_rate in (rates[0], rates[-1]),
                "transfer_cost": _finite(costs.get(curve.label, math.inf)),
            }
            for curve in comparison.curves
        ],
    }


def _finite(number: float) -> float | None:
    return number if math.isfinite(number) else None
