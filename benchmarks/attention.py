"""Causal attention with a window, beside full causal attention, forward and backward."""

import argparse
import functools
import statistics

import torch

from measures import heading, seconds
from modspec.runtime.nn.attention import attend

CPU = torch.device("cpu")


def both_passes(qkv: torch.Tensor, window: int, mask: torch.Tensor | None = None) -> None:
    attend(*qkv, mask, scale=1 / 8, causal=True, window=window).sum().backward()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, nargs="+", default=[512, 2048, 8192])
    lengths = parser.parse_args().lengths
    heading("4 heads of width 64, ms", "Tokens", "Full", "Window of 128", "The same, padded")
    for length in lengths:
        qkv = torch.randn(3, 1, 4, length, 64, requires_grad=True)
        cases = [(0,), (128,), (128, torch.arange(length)[None] > 9)]
        runs = [functools.partial(both_passes, qkv, *case) for case in cases]
        turns = [[seconds(run, CPU) for run in runs] for _ in range(3)]
        cells = (f"{1e3 * statistics.median(column):.0f}" for column in zip(*turns, strict=True))
        print(f"| {length} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
