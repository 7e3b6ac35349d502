"""Fit one curve with ReLU and with Tanh, as the hidden layer widens from two units."""

import torch
from matplotlib.figure import Figure

from common import fit, rms_error, save

x = torch.linspace(-1, 1, 128)[:, None]
y = torch.cos(4 * x) / 2 + x / 4

figure = Figure(figsize=(10, 5), layout="constrained")
rows = figure.subplots(2, 4, sharex=True, sharey=True)
for row, activation in zip(rows, ("ReLU", "Tanh"), strict=True):
    for panel, width in zip(row, (2, 4, 16, 64), strict=True):
        model = fit("curve.mod", x, y, 1500, spread=True, width=width, smooth=activation == "Tanh")
        title = f"{activation}, {width} units: error {rms_error(model(x), y):.3f}"
        print(title)
        panel.plot(x, y, color="lightgrey", linewidth=5, label="target")
        panel.plot(x, model(x), label="network")
        panel.set_title(title, fontsize=10)
figure.legend(handles=panel.lines, loc="outside lower center", ncols=2, frameon=False)
save(figure, "curve.png")
