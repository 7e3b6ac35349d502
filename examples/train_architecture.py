"""Train one of six architectures on its small task, with the optimizer's defaults."""

import argparse
import statistics
from pathlib import Path

import torch
from torch import nn

import modspec
from small_tasks import TASKS

HERE = Path(__file__).parent


@torch.no_grad()
def held_out_loss(name: str, model: nn.Module) -> float:
    random = torch.Generator().manual_seed(0)
    batches = (TASKS[name].draw(random, True) for _ in range(40))
    return statistics.fmean(loss(model.eval()(*inputs)).item() for inputs, loss in batches)


def trained(name: str, steps: int, lr_factor: float = 1, seed: int = 0, **params: int) -> nn.Module:
    package = modspec.load(HERE / f"{name}.mod", **TASKS[name].params | params)
    model_class, optimizer_class = (getattr(package, each) for each in package.__all__)
    torch.manual_seed(seed)
    model, random = model_class(), torch.Generator().manual_seed(seed)
    optimizer = optimizer_class(model)
    optimizer.param_groups[0]["lr"] *= lr_factor

    def batch_loss() -> torch.Tensor:
        inputs, loss = TASKS[name].draw(random, False)
        return loss(model(*inputs))

    if steps:
        modspec.minimize(optimizer, batch_loss, steps)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=TASKS)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--width", type=int, default=64)
    options = parser.parse_args()
    for steps in (0, options.steps):
        model = trained(options.name, steps, width=options.width)
        print(f"held-out loss after {steps} steps: {held_out_loss(options.name, model):.3f}")


if __name__ == "__main__":
    main()
