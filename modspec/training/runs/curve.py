"""Draws a run's loss against its steps."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from modspec.plotting import log_scale, png
from modspec.training.runs.log import Entry

_MOST_POINTS = 300


def loss_curve(entries: Sequence[Entry], title: str, loss_name: str) -> bytes:
    training = np.array([(each["step"], each["loss"]) for each in entries], float)
    runs = np.array_split(
        training, math.ceil(len(training) / math.ceil(len(training) / _MOST_POINTS))
    )
    steps, losses = np.array([run.mean(0) for run in runs]).T
    held_out = {each["step"]: x for each in entries if (x := each.get("held_out_loss")) is not None}

    def draw(figure: Figure) -> None:
        panel = figure.subplots()
        panel.plot(steps, losses, linewidth=1, label="training")
        panel.plot(list(held_out), list(held_out.values()), "o-", markersize=4, label="held out")
        panel.set(title=title, xlabel="step", ylabel=loss_name)
        finite = losses[np.isfinite(losses)]
        if finite.size and 0 < 10 * finite.min() < finite.max():
            log_scale(panel, finite.min(), finite.max())
        panel.grid(alpha=0.25)
        panel.legend(frameon=False)

    return png(draw, (7, 4.2))
