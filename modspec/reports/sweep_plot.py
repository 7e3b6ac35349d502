"""Draws loss against learning rate: a panel for each optimizer, and a curve for each size."""

import math
from collections.abc import Sequence

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from modspec.plotting import log_scale, png
from modspec.reports.sweep import heading
from modspec.training.sweeps.curves import Comparison

_MOST_TICKS, _MOST_COLUMNS = 8, 3


def plot(comparisons: Sequence[Comparison], title: str, loss_name: str) -> bytes:
    """The picture, as a PNG."""
    columns = min(len(comparisons), _MOST_COLUMNS)
    rows = math.ceil(len(comparisons) / columns)

    def draw(figure: Figure) -> None:
        panels = figure.subplots(rows, columns, sharey=True, squeeze=False).flatten()
        for panel, comparison in zip(panels, comparisons, strict=False):
            _draw(panel, comparison)
            panel.set_title(heading(comparison, comparisons))
        for panel in panels[len(comparisons) :]:
            panel.remove()
        _scale_losses(panels[0], comparisons)
        figure.supylabel(f"held-out {loss_name}", fontsize=10)
        figure.suptitle(title)
        _add_legend(figure, panels[0], comparisons)

    return png(draw, (2 + 4.5 * columns, 0.4 + 3.8 * rows))


def _draw(panel: Axes, comparison: Comparison) -> None:
    rates, count = comparison.rates, len(comparison.curves)
    for number, curve in enumerate(comparison.curves):
        colour = matplotlib.colormaps["viridis"](0.85 * (1 - number / max(1, count - 1)))
        losses = [loss if math.isfinite(loss) else math.nan for loss in curve.losses.values()]
        panel.plot(rates, losses, ".-", color=colour)
        if best := curve.best_rate:
            panel.scatter(best, curve.losses[best], 130, color=colour, marker="*", zorder=3)
        diverged = [rate for rate, loss in curve.losses.items() if math.isinf(loss)]
        heights = [0.97 - 0.12 * number / count] * len(diverged)
        along_top = panel.get_xaxis_transform()
        panel.scatter(diverged, heights, color=colour, marker="x", transform=along_top)
    panel.set(xlabel="learning rate", xscale="log")
    panel.set_xlim(rates[0] / 1.3, rates[-1] * 1.3)
    ticks = rates[:: math.ceil(len(rates) / _MOST_TICKS)]
    panel.set_xticks(ticks, [f"{rate:.3g}" for rate in ticks], fontsize=8)
    panel.set_xticks([], minor=True)
    panel.grid(alpha=0.25)


def _scale_losses(panel: Axes, comparisons: Sequence[Comparison]) -> None:
    curves = (curve for comparison in comparisons for curve in comparison.curves)
    losses = [loss for curve in curves for loss in curve.losses.values() if math.isfinite(loss)]
    if losses and 0 < 10 * min(losses) < max(losses):
        log_scale(panel, min(losses), max(losses))


def _add_legend(figure: Figure, panel: Axes, comparisons: Sequence[Comparison]) -> None:
    labels = [curve.label for curve in comparisons[0].curves]
    entries = dict(zip(labels, panel.lines, strict=True))
    entries["best rate"] = Line2D([], [], color="grey", marker="*", markersize=11, linestyle="")
    if any(math.inf in curve.losses.values() for each in comparisons for curve in each.curves):
        entries["diverged"] = Line2D([], [], color="grey", marker="x", linestyle="")
    figure.legend(
        list(entries.values()),
        list(entries),
        loc="outside right center",
        frameon=False,
        fontsize=9 if len(entries) < 18 else 6,
    )
