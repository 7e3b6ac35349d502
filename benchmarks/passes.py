"""Time the generated models' forward and backward passes beside hand-written ones."""

import argparse
import functools
import statistics
from pathlib import Path

import torch
from torch import Tensor, nn

import by_hand
import modspec
from measures import heading, seconds

EXAMPLES = Path(__file__).parents[1] / "examples"
CPU = torch.device("cpu")


def both_passes(model: nn.Module, x: Tensor) -> None:
    model.zero_grad()
    model(x).square().mean().backward()


def compare(name: str, hand: nn.Module, generated: nn.Module, x: Tensor, rounds: int) -> None:
    torch.testing.assert_close(generated(x), hand(x), atol=1e-3, rtol=1e-3)
    passes = [functools.partial(both_passes, model, x) for model in (hand, generated)]
    times = [[seconds(each, CPU) for each in passes] for _ in range(3 + rounds)][3:]
    milliseconds = (f"{1e3 * statistics.median(column):.1f}" for column in zip(*times, strict=True))
    ratio = statistics.median(ours / theirs for theirs, ours in times)
    print(f"| {name} | {' | '.join(milliseconds)} | {ratio:.3f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dry-run", action="store_true", help="tiny sizes, to test this script")
    parser.add_argument("--only", choices=["GPT", "ResNet"])
    options = parser.parse_args()
    dry_run = options.dry_run
    gpt = {"vocab": 65, "width": 32 if dry_run else 128, "depth": 4}
    resnet = {"channels": 3, "width": 4 if dry_run else 32, "depth": 2}
    cases = {
        "GPT": (
            by_hand.GPT(**gpt),
            modspec.load(EXAMPLES / "gpt.mod", **gpt).GPT(),
            torch.randint(65, (12, 64)),
        ),
        "ResNet": (
            by_hand.ResNet(**resnet),
            modspec.load(EXAMPLES / "resnet.mod", **resnet).ResNet(),
            torch.rand(16, 3, 32, 32),
        ),
    }
    heading("Forward and backward", "Model", "By hand, ms", "Generated, ms", "Ratio")
    for name, (hand, generated, x) in cases.items():
        if options.only not in (None, name):
            continue
        for target, source in zip(hand.parameters(), generated.parameters(), strict=True):
            target.data = source.detach().clone()
        compare(f"{name}, eager", hand, generated, x, rounds=1 if dry_run else 40)
        if not dry_run:
            compiled = (torch.compile(model, fullgraph=True) for model in (hand, generated))
            compare(f"{name}, compiled", *compiled, x, rounds=40)


if __name__ == "__main__":
    main()
