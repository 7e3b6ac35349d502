"""Draws loss against learning rate: a panel for each optimizer, and a curve for each size."""

import io
import math
from collections.abc import Sequence

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from modspec.experiments.curves import Comparison

_MOST_TICKS = 8


def plot(comparisons: Sequence[Comparison], title: str, loss_name: str) -> bytes:
    """The picture, as a PNG."""
    # Titles and labels hold the user's text, in which `$` is only a dollar sign.
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}):
        figure = Figure(figsize=(2 + 4.5 * len(comparisons), 4.2), layout="constrained")
        panels = figure.subplots(1, len(comparisons), sharey=True, squeeze=False)[0]
        for panel, comparison in zip(panels, comparisons, strict=True):
            _draw(panel, comparison)
        _scale_losses(panels[0], comparisons)
        panels[0].set_ylabel(f"held-out {loss_name}")
        figure.suptitle(title)
        _add_legend(figure, panels[0], comparisons)
        picture = io.BytesIO()
        figure.savefig(picture, format="png", dpi=110)
    return picture.getvalue()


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
    panel.set(title=comparison.optimizer, xlabel="learning rate", xscale="log")
    panel.set_xlim(rates[0] / 1.3, rates[-1] * 1.3)
    ticks = rates[:: math.ceil(len(rates) / _MOST_TICKS)]
    panel.set_xticks(ticks, [f"{rate:.3g}" for rate in ticks], fontsize=8)
    panel.set_xticks([], minor=True)
    panel.grid(alpha=0.25)


def _scale_losses(panel: Axes, comparisons: Sequence[Comparison]) -> None:
    curves = (curve for comparison in comparisons for curve in comparison.curves)
    losses = [loss for curve in curves for loss in curve.losses.values() if math.isfinite(loss)]
    if losses and 0 < 10 * min(losses) < max(losses):
        panel.set_yscale("log")
        few_decades = max(losses) < 1000 * min(losses)
        panel.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if few_decades else (1,)))
        # The default labels of a log axis are mathtext.
        panel.yaxis.set_major_formatter(FuncFormatter(lambda loss, _: f"{loss:g}"))
        panel.yaxis.set_minor_formatter(NullFormatter())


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
