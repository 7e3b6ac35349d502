"""Train examples/lipschitz_gpt.mod on a text at several certified bounds, and without one."""

import argparse
from pathlib import Path

import torch

from measures import heading
from modspec.analysis.bounds.wide import show
from modspec.experiments.data import Data, evaluate, loss
from modspec.experiments.sizes import compile_sizes
from modspec.experiments.sources import from_text
from modspec.experiments.trained import Trained

SPEC = Path(__file__).parents[1] / "examples" / "lipschitz_gpt.mod"
CONTEXT, BATCH = 32, 32


def run(data: Data, bound: float, width: int, steps: int) -> str:
    """A `bound` of 0 stands for none."""
    params = {"width": str(width), "lipschitz": str(bound or 4), "bounded": str(bound > 0).lower()}
    (size,) = compile_sizes(SPEC, params, [{}], data)
    model, order = size.model(0, torch.device("cpu")), torch.Generator().manual_seed(0)
    # The rate is a distance in logits, and the spec multiplies those by its bound.
    optimizer = size.optimizer(
        model, lr=max(bound, 1) ** 0.75 / 2, weight_decay=0 if bound else 0.03
    )
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)
    for _ in range(steps):
        loss(model, data.draw(BATCH, order)).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()

    with torch.no_grad():
        guesses = torch.cat([model(some).argmax(-1) for some in data.held_out.inputs.split(128)])
    accuracy = (guesses == data.held_out.targets).double().mean()
    proven = Trained(size.report, size.package, model.state_dict()).bounds().input
    error = evaluate(model, data.held_out, 128)
    return f"| {bound or 'none'} | {show(proven, 3)} | {accuracy:.1%} | {error:.3f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--bounds", type=float, nargs="+", default=[2, 4, 16, 0])
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--steps", type=int, default=1000)
    options = parser.parse_args()
    data = from_text(options.text, CONTEXT, most_held_out=10**6)
    heading("Held out", "Enforced bound", "Bound from the weights", "Accuracy", "Loss")
    for bound in options.bounds:
        print(run(data, bound, options.width, options.steps), flush=True)


if __name__ == "__main__":
    main()
