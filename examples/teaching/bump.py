"""Fit a bump with a shallow and a deep network that have equally many weights."""

import torch
from matplotlib.figure import Figure

from common import fit, rms_error, save
from plane import grid, square


def bump(points: torch.Tensor) -> torch.Tensor:
    return torch.exp(-8 * points.square().sum(-1, keepdim=True))


points, held_out = square(2000, seed=0), grid(100).flatten(0, 1)
heights = {"The bump": bump(held_out)}
for name, depth, width in (("Shallow", 1, 129), ("Deep", 4, 12)):
    model = fit("bump.mod", points, bump(points), 2000, spread=True, depth=depth, width=width)
    weights = sum(weight.numel() for weight in model.parameters())
    error = rms_error(model(held_out), bump(held_out))
    title = f"{name}: {depth} × {width} units, {weights} weights\nerror {error:.4f}"
    print(title.replace("\n", ", "))
    heights[title] = model(held_out)

figure = Figure(figsize=(10, 3.5), layout="constrained")
panels = figure.subplots(1, 3)
levels = torch.linspace(-0.15, 1.05, 13)
for panel, (title, height) in zip(panels, heights.items(), strict=True):
    contours = panel.contourf(*grid(100).unbind(-1), height.view(100, 100), levels, extend="both")
    panel.set(xticks=[], yticks=[], aspect="equal")
    panel.set_title(title, fontsize=10)
figure.colorbar(contours, ax=panels, ticks=[0, 0.5, 1], label="height")
save(figure, "bump.png")
