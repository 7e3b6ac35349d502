"""Draws each reading against each param that was varied."""

import io
from collections.abc import Sequence

import matplotlib
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, NullFormatter

from modspec.experiments.probe.faults import Fault, Series
from modspec.experiments.probe.readings import Quantity
from modspec.experiments.sizes import Size

SIGNATURE = "modspec probe"
_TITLES: dict[Quantity, str] = {
    "untrained size": "size of the untrained output",
    "size": "size of each part's output",
    "movement": "how far a step moves the output",
    "descent": "how far it moves it down the loss",
    "sensitivity": "declared sensitivities",
}


def plot(
    rows: Sequence[Sequence[Size]], series: Sequence[Series], faults: Sequence[Fault]
) -> bytes:
    """A row of panels for each of the `rows`."""
    quantities = [each for each in _TITLES if any(s.first.quantity == each for s in series)]
    names = list(dict.fromkeys(each.first.part for each in series))
    # Labels hold the user's text, in which `$` is only a dollar sign.
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}):
        figure = Figure((2.8 + 3.4 * len(quantities), 1 + 3.4 * len(rows)), layout="constrained")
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
                panel.set(title=_TITLES[quantity], yscale="log")
                panel.tick_params("x", labelsize=8, rotation=20)
                panel.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
                panel.yaxis.set_minor_formatter(NullFormatter())
            panels[0].set_ylabel("RMS (faults are dashed)")
        figure.legend(
            legend.values(), legend, loc="outside right center", frameon=False, fontsize=7
        )
        picture = io.BytesIO()
        figure.savefig(picture, format="png", dpi=110, metadata={"Software": SIGNATURE})
    return picture.getvalue()
