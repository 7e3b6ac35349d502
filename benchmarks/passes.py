"""Time the generated models' forward and backward passes beside hand-written ones."""

import argparse
import functools
import statistics
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

import by_hand
import modspec
from by_hand_architectures import MODELS
from measures import heading, seconds

EXAMPLES = Path(__file__).parents[1] / "examples"
sys.path.append(str(EXAMPLES))
from small_tasks import TASKS  # noqa: E402

CPU = torch.device("cpu")
Inputs = Sequence[Tensor]


def both_passes(model: nn.Module, inputs: Inputs) -> None:
    model.zero_grad()
    sum(output.square().mean() for output in tree_leaves(model(*inputs))).backward()


def compare(name: str, first: nn.Module, second: nn.Module, inputs: Inputs, rounds: int) -> None:
    passes = [functools.partial(both_passes, model, inputs) for model in (first, second)]
    times = [[seconds(each, CPU) for each in passes] for _ in range(3 + rounds)][3:]
    milliseconds = (f"{1e3 * statistics.median(column):.1f}" for column in zip(*times, strict=True))
    ratio = statistics.median(ours / theirs for theirs, ours in times)
    print(f"| {name} | {' | '.join(milliseconds)} | {ratio:.3f} |", flush=True)


def generated(name: str, **params: int) -> nn.Module:
    package = modspec.load(EXAMPLES / f"{name}.mod", **params)
    return getattr(package, package.__all__[0])()


def cases(*, tiny: bool) -> Iterator[tuple[str, nn.Module, dict[str, int], Inputs]]:
    gpt = {"vocab": 65, "width": 32 if tiny else 128, "depth": 4}
    yield "gpt", by_hand.GPT(**gpt), gpt, [torch.randint(65, (12, 64))]
    resnet = {"channels": 3, "width": 4 if tiny else 32, "depth": 2}
    yield "resnet", by_hand.ResNet(**resnet), resnet, [torch.rand(16, 3, 32, 32)]
    for name, task in TASKS.items():
        params = task.params | {"width": 32 if tiny else 128}
        yield name, MODELS[name](**params), params, task.draw(torch.manual_seed(0), False)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dry-run", action="store_true", help="tiny sizes, to test this script")
    parser.add_argument("--only", nargs="+", choices=["gpt", "resnet", *TASKS])
    parser.add_argument("--compile", action="store_true", help="with `torch.compile`: minutes")
    options = parser.parse_args()
    rounds = 1 if options.dry_run else 40
    heading("Forward and backward", "Model", "By hand, ms", "Generated, ms", "Ratio")
    for name, hand, params, inputs in cases(tiny=options.dry_run):
        if options.only and name not in options.only:
            continue
        ours = generated(name, **params)
        for target, source in zip(hand.parameters(), ours.parameters(), strict=True):
            source.data += 0.01 * torch.randn_like(source)  # Some start at zero.
            target.data = source.detach().clone()
        if options.compile:
            # A hand-written mixture reads its counts on the host, and so breaks the graph.
            hand, ours = torch.compile(hand), torch.compile(ours, fullgraph=True)
        # Outputs at padding mean nothing, and differ.
        unpadded = [x | True if x.dtype == torch.bool and x.dim() == 2 else x for x in inputs]
        torch.testing.assert_close(ours(*unpadded), hand(*unpadded), atol=1e-3, rtol=1e-3)
        compare(f"`{name}.mod`", hand, ours, inputs, rounds)

    heading("Two active experts", "Tokens", "Of 4, ms", "Of 32, ms", "Ratio")
    few, many = (generated("moe", experts=count) for count in (4, 32))
    for batch in (1,) if options.dry_run else (4, 12, 64):
        compare(str(64 * batch), few, many, [torch.randint(65, (batch, 64))], rounds)


if __name__ == "__main__":
    main()
