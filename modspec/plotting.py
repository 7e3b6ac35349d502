"""What every plot shares."""

import io
from collections.abc import Callable

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter


def png(draw: Callable[[Figure], None], size: tuple[float, float], software: str = "") -> bytes:
    # Titles and labels hold the user's text, in which `$` is only a dollar sign.
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}):
        draw(figure := Figure(size, layout="constrained"))
        picture = io.BytesIO()
        figure.savefig(picture, format="png", dpi=110, metadata={"Software": software or None})
    return picture.getvalue()


def log_scale(panel: Axes, least: float = 0, most: float = 0) -> None:
    """For the vertical axis. Values that span only a few decades get more ticks."""
    panel.set_yscale("log")
    panel.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if most < 1000 * least else (1,)))
    # The default labels of a log axis are mathtext.
    panel.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    panel.yaxis.set_minor_formatter(NullFormatter())
