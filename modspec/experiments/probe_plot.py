"""Draws each part's readings, as multiples of their predictions, against the model's size."""

from collections.abc import Collection, Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, NullFormatter

from modspec.experiments.probe import Quantity, Reading, series

_TITLES: dict[Quantity, str] = {
    "size": "size of each part's output",
    "movement": "how far a step moves the output",
    "sensitivity": "declared sensitivities",
}


def plot(
    labels: Sequence[str],
    readings: Sequence[Sequence[Reading]],
    faulty: Collection[Reading],
    path: Path,
) -> None:
    lines = series(readings)
    quantities = [each for each in _TITLES if any(key[2] == each for key in lines)]
    # Labels hold the user's text, in which `$` is only a dollar sign.
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}):
        figure = Figure(figsize=(2.4 + 3.6 * len(quantities), 4.4), layout="constrained")
        panels = figure.subplots(1, len(quantities), sharey=True, squeeze=False)[0]
        names = list(dict.fromkeys(name for name, _, _ in lines))
        legend: dict[str, Line2D] = {}
        for (name, _, quantity), across in lines.items():
            is_faulty = any(each in faulty for each in across)
            (line,) = panels[quantities.index(quantity)].plot(
                labels,
                [each.ratio or float("nan") for each in across],
                "X--" if is_faulty else ".-",
                color=matplotlib.colormaps["tab20"](names.index(name) % 20),
                linewidth=2.5 if is_faulty else 1.2,
            )
            legend.setdefault(name, line)
        for panel, quantity in zip(panels, quantities, strict=True):
            panel.axhline(1, color="black", linewidth=0.8)
            panel.set(title=_TITLES[quantity], yscale="log")
            panel.tick_params("x", labelsize=8, rotation=20)
            panel.yaxis.set_major_formatter(FuncFormatter(lambda ratio, _: f"{ratio:g}"))
            panel.yaxis.set_minor_formatter(NullFormatter())
        panels[0].set_ylabel("measured / predicted (faults are dashed)")
        figure.legend(
            legend.values(), legend, loc="outside right center", frameon=False, fontsize=7
        )
        figure.savefig(path, format="png", dpi=110)
