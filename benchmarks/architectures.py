"""Sweep the rates of six architectures over width, and the mixture's over its experts."""

import argparse
import statistics
import sys
from pathlib import Path

import torch

from measures import best_in_bold, heading

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from small_tasks import TASKS
from train_architecture import held_out_loss, trained

DEFAULT_RATE = 0.3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--names", nargs="+", choices=[*TASKS, "experts"], default=[*TASKS, "experts"]
    )
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--widths", type=int, nargs="+", default=[32, 128])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--rates", type=float, nargs="+", default=[0.15, 0.3, 0.6, 1.2, 2.4])
    options = parser.parse_args()
    torch.set_num_threads(1)
    heading("Held-out loss at each rate", "Spec", "Size", "Untrained", *map(str, options.rates))
    for name in options.names:
        spec, sizes = name, [{"width": width} for width in options.widths]
        if name == "experts":
            spec, sizes = "moe", [{"experts": count, "width": 64} for count in (4, 32)]
        for size in sizes:
            losses = [
                statistics.fmean(
                    held_out_loss(spec, trained(spec, steps, rate / DEFAULT_RATE, seed, **size))
                    for seed in options.seeds
                )
                for steps, rate in [(0, 1), *((options.steps, rate) for rate in options.rates)]
            ]
            label = " ".join(map(str, next(iter(size.items()))))
            print(f"| `{spec}.mod` | {label} | {best_in_bold(losses)} |", flush=True)


if __name__ == "__main__":
    main()
