"""Train five seeds on a sparse, noisy spiral, and compare each with their average."""

from collections.abc import Callable

import torch
from matplotlib.figure import Figure

from common import accuracy, fit, save
from plane import draw_boundary, spiral

training, (points, classes) = spiral(150, seed=0, noise=0.05), spiral(5000, seed=1, noise=0.05)
models = [fit("classifier.mod", *training, steps=600, seed=seed) for seed in range(5)]


def ensemble(points: torch.Tensor) -> torch.Tensor:
    return torch.stack([model(points).softmax(-1) for model in models]).mean(0)


classifiers: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    **{f"Seed {seed}": model for seed, model in enumerate(models)},
    "All five": ensemble,
}
figure = Figure(figsize=(7.8, 5.6), layout="constrained")
for panel, (name, scores) in zip(figure.subplots(2, 3).flat, classifiers.items(), strict=True):
    title = f"{name}: {accuracy(scores(points), classes):.1%} held out"
    print(title)
    draw_boundary(panel, scores, training)
    panel.set_title(title, fontsize=10, fontweight="bold" if scores is ensemble else "normal")
save(figure, "ensemble.png")
