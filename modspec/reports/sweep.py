"""A sweep's results as text and as JSON."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from modspec.reports.formats import table
from modspec.training.sweeps.curves import Comparison, Curve
from modspec.training.sweeps.grid import Sweep
from modspec.training.sweeps.rule import fitted_rule


def summary(comparisons: Sequence[Comparison], title: str, loss_name: str) -> str:
    sections = [title]
    for comparison in comparisons:
        name = heading(comparison, comparisons)
        sections += [
            f"{name}: held-out {loss_name} by learning rate (* marks the best)",
            _losses(comparison),
            "\n".join(_advice(comparison)),
        ]
    if rule := fitted_rule(comparisons):
        sections.append(f"For another run, `modspec train --sweep` takes lr = {rule}.")
    return "\n\n".join(sections)


def heading(comparison: Comparison, among: Sequence[Comparison]) -> str:
    """Its optimizer, and whatever else tells it from the others."""
    parts = [comparison.optimizer]
    parts += [f"{comparison.steps} steps"] * any(x.steps != comparison.steps for x in among)
    has_batches = any(other.batch_size != comparison.batch_size for other in among)
    return ", ".join(parts + [f"batches of {comparison.batch_size}"] * has_batches)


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


def results_json(sweep: Sweep, setup: dict[str, Any], loss_name: str) -> dict[str, Any]:
    comparisons = sweep.comparisons()
    rule = fitted_rule(comparisons)
    return {
        "setup": setup,
        "loss": loss_name,
        "optimizers": {each.optimizer: _comparison_json(each) for each in comparisons},
        "comparisons": list(map(_comparison_json, comparisons)),
        "rule": rule and rule.model_dump(),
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
        "optimizer": comparison.optimizer,
        "steps": comparison.steps,
        "batch_size": comparison.batch_size,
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
