"""What the teaching examples share: training a spec, and saving a picture."""

from pathlib import Path

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor, nn

import modspec

BATCH = 256

# These networks are too small to gain from more threads.
torch.set_num_threads(1)


def fit(
    spec: str,
    inputs: Tensor,
    targets: Tensor,
    steps: int,
    seed: int = 0,
    spread: bool = False,
    **params: int,
) -> nn.Module:
    """Train a spec of this folder: by squared error on floats, and cross-entropy on classes."""
    package = modspec.load(Path(__file__).with_name(spec), **params)
    torch.manual_seed(seed)
    model: nn.Module = package.Net()
    if spread:
        # Biases start at 0, so all units bend at the origin, and in few dimensions move as one.
        first = next(layer for layer in model.modules() if isinstance(layer, nn.Linear))
        nn.init.uniform_(first.bias, -1, 1)
    loss = F.mse_loss if targets.is_floating_point() else F.cross_entropy

    def batch_loss() -> Tensor:
        rows = torch.randperm(len(inputs))[:BATCH]
        return loss(model(inputs[rows]), targets[rows])

    modspec.minimize(package.NetOptimizer(model), batch_loss, steps)
    return model.eval().requires_grad_(False)


def accuracy(scores: Tensor, classes: Tensor) -> float:
    return (scores.argmax(-1) == classes).float().mean().item()


def rms_error(outputs: Tensor, targets: Tensor) -> float:
    return F.mse_loss(outputs, targets).sqrt().item()


def save(figure: Figure, name: str) -> None:
    figure.savefig(name, dpi=90)
    print(f"wrote {name}")
