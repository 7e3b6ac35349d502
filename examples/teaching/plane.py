"""Two classes of points in the plane, and a picture of the boundary between them."""

from collections.abc import Callable

import torch
from matplotlib.axes import Axes
from torch import Tensor

Points = tuple[Tensor, Tensor]
"""Coordinates and classes."""


def square(count: int, seed: int) -> Tensor:
    """Random points with both coordinates between -1 and 1."""
    return 2 * torch.rand(count, 2, generator=torch.Generator().manual_seed(seed)) - 1


def grid(side: int) -> Tensor:
    """Evenly spaced points in the same square, by row and column."""
    axis = torch.linspace(-1, 1, side)
    return torch.stack(torch.meshgrid(axis, axis, indexing="xy"), -1)


def circle(count: int, seed: int) -> Points:
    points = square(count, seed)
    return points, (points.norm(dim=1) < 0.7).long()


def xor(count: int, seed: int) -> Points:
    points = square(count, seed)
    return points, (points.prod(dim=1) < 0).long()


def spiral(count: int, seed: int, noise: float = 0.03) -> Points:
    """Two arms, each of nearly two turns."""
    generator = torch.Generator().manual_seed(seed)
    classes = torch.arange(count) % 2
    radius = 0.1 + 0.85 * torch.rand(count, generator=generator).sqrt()
    arms = torch.polar(radius, torch.pi * (4 * radius + classes))
    return torch.view_as_real(arms) + noise * torch.randn(count, 2, generator=generator), classes


def draw_boundary(panel: Axes, scores: Callable[[Tensor], Tensor], data: Points) -> None:
    where = 1.1 * grid(200)
    x, y = where.unbind(-1)
    margin = scores(where.flatten(0, 1)).diff().view_as(x)
    panel.contourf(x, y, margin, levels=[-1e9, 0, 1e9], colors=["#d6e6f4", "#fde3cc"])
    panel.contour(x, y, margin, levels=[0], colors="black", linewidths=0.8)
    points, classes = data
    for number, colour in enumerate(("tab:blue", "tab:orange")):
        x, y = points[classes == number].T
        panel.scatter(x, y, s=9, color=colour, linewidths=0)
    panel.set(xticks=[], yticks=[], xlim=(-1.1, 1.1), ylim=(-1.1, 1.1), aspect="equal")
