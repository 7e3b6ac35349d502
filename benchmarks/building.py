"""Time building a Llama of a billion weights, beside torch's default start for the same layers."""

import argparse
import warnings
from pathlib import Path

import torch
from torch import nn

import modspec
from measures import heading, seconds

LLAMA = Path(__file__).parents[1] / "examples" / "llama.mod"
CPU = torch.device("cpu")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=2048)
    parser.add_argument("--depth", type=int, default=20)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", r"warning\[drift\]")
    heads = options.width // 64
    sizes = {"width": options.width, "hidden": 11 * options.width // 4, "depth": options.depth}
    package = modspec.load(LLAMA, heads=heads, kv_heads=max(1, heads // 4), **sizes)
    shapes = {w.key: w.shape for w in package.Llama.weight_plan if len(w.shape) == 2}

    def plain() -> list[nn.Module]:
        return [
            nn.Embedding(*shape) if key == "table.weight" else nn.Linear(*shape[::-1], bias=False)
            for key, shape in shapes.items()
        ]

    heading("Building", "Weights, millions", "torch, s", "modspec, s", "Ratio")
    theirs, ours = seconds(plain, CPU), seconds(package.Llama, CPU)
    count = sum(rows * columns for rows, columns in shapes.values())
    print(f"| {count / 1e6:.0f} | {theirs:.1f} | {ours:.1f} | {ours / theirs:.2f} |")


if __name__ == "__main__":
    main()
