"""Draws each reading against each param that was varied."""

from collections.abc import Sequence

import matplotlib
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from modspec.plotting import log_scale, png
from modspec.training.sizes import Trainable
from modspec.verification.probe.faults import Fault, Series
from modspec.verification.probe.readings import Quantity

SIGNATURE = "modspec probe"
_TITLES: dict[Quantity, str] = {
    "untrained size": "size of the untrained output",
    "size": "size of each part's output",
    "movement": "how far a step moves the output",
    "descent": "how far it moves it down the loss",
    "sensitivity": "declared sensitivities",
}


def plot(
    rows: Sequence[Sequence[Trainable]], series: Sequence[Series], faults: Sequence[Fault]
) -> bytes:
    """A row of panels for each of the `rows`."""
    quantities = [each for each in _TITLES if any(s.first.quantity == each for s in series)]
    names = list(dict.fromkeys(each.first.part for each in series))

    def draw(figure: Figure) -> None:
        grid = figure.subplots(len(rows), len(quantities), squeeze=False)
        legend: dict[str, Line2D] = {}
        for sizes, panels in zip(rows, grid, strict=True):
            for each in series:
                is_faulty = any(fault.series is each for fault in faults)
                found = (each.readings.get(size) for size in sizes)
                (line,) = panels[quantities.index(each.first.quantity)].plot(
                    [size.label for size in sizes],
                    [(reading and reading.measured) or float("nan") for reading in found],
                    "X--" if is_faulty else ".-",
                    color=matplotlib.colormaps["tab20"](names.index(each.first.part) % 20),
                    linewidth=2.5 if is_faulty else 1.2,
                )
                if each.first.quantity != "size":
                    legend.setdefault(each.first.part, line)
            for panel, quantity in zip(panels, quantities, strict=True):
                panel.axhline(1, color="black", linewidth=0.8)
                panel.set(title=_TITLES[quantity])
                panel.tick_params("x", labelsize=8, rotation=20)
                log_scale(panel)
            panels[0].set_ylabel("RMS (faults are dashed)")
        figure.legend(
            legend.values(), legend, loc="outside right center", frameon=False, fontsize=7
        )

    return png(draw, (2.8 + 3.4 * len(quantities), 1 + 3.4 * len(rows)), SIGNATURE)
