"""Fit how the best rate moves with a run's steps and batch size, on four small workloads."""

import argparse
import gzip
import statistics
import tempfile
from pathlib import Path

import torch

import modspec
from measures import heading
from modspec.files import SpecFile
from modspec.training.data.own_code import Objects
from modspec.training.execution import Execution
from modspec.training.sizes import Task
from modspec.training.sweeps.grid import Sweep
from modspec.training.sweeps.rule import exponents
from modspec.training.sweeps.store import Store
from workloads import EXAMPLES, GCIDE, HERE

RATES = [0.3 * 2**power for power in range(-3, 4)]
SPECS = {
    "gpt": (EXAMPLES / "gpt.mod", {"width": "32", "depth": "2"}),
    "prenorm": (HERE.parent / "tests/specs/ordinary/prenorm.mod", {"width": "32", "depth": "2"}),
    "classes": (EXAMPLES / "mlp.mod", {}),
    "surface": (EXAMPLES / "mlp.mod", {"outputs": "1"}),
}


def classes(size: int, generator: torch.Generator, held_out: bool) -> tuple[torch.Tensor, ...]:
    """Labels drawn from a fixed random network."""
    fixed = torch.Generator().manual_seed(1)
    first, second = (torch.randn(shape, generator=fixed) for shape in ((16, 64), (64, 10)))
    points = torch.randn(size, 16, generator=generator)
    chances = ((points @ first / 3).tanh() @ second / 2).softmax(1)
    return points, torch.multinomial(chances, 1, generator=generator)[:, 0]


def surface(size: int, generator: torch.Generator, held_out: bool) -> tuple[torch.Tensor, ...]:
    """A smooth function of some of the inputs, with a little noise."""
    points = torch.randn(size, 16, generator=generator)
    a, b, c, d = points[:, :4].T
    heights = (2 * a).sin() * b + (c * d).tanh() + points[:, 4:8].square().mean(1) - 1
    return points, heights + 0.1 * torch.randn(size, generator=generator)


def source(name: str, folder: Path) -> object:
    if name in ("classes", "surface"):
        return Objects(globals()[name])
    with gzip.open(GCIDE) as file:  # A part that the suite does not read.
        text = file.read(23_000_000)[20_000_000:].decode("ascii", "ignore")
    (path := folder / "text.txt").write_text(" ".join(text.split()), encoding="utf-8")
    return modspec.Text(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--names", nargs="+", choices=SPECS, default=list(SPECS))
    parser.add_argument("--steps", type=int, nargs="+", default=[100, 400, 1600])
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[8, 32])
    options = parser.parse_args()
    torch.set_num_threads(1)
    protocols = [f"{n} × {batch}" for n in options.steps for batch in options.batch_sizes]
    heading("Best rate at each steps × batch", "Workload", *protocols, "Steps^", "Batch^")
    found = []
    for name in options.names:
        with tempfile.TemporaryDirectory() as folder:
            task = Task(SpecFile(SPECS[name][0]), SPECS[name][1])
            data = task.read(source(name, Path(folder)), 1024, {})
            sizes = task.sizes([{}], data)
            store, seeds = Store(Path(folder, "sweep"), {}, sizes), range(1 if data.encoding else 3)
            sweep = Sweep(
                sizes, {"modspec": RATES}, options.steps, options.batch_sizes, seeds, store
            )
            sweep.finish(data, {}, Execution(torch.device("cpu")))
        comparisons = sweep.comparisons()
        found.append(exponents(comparisons, prior_weight=1e-9))
        best = (each.curves[0].vertex or each.curves[0].best_rate for each in comparisons)
        print(f"| `{name}` |", *(f"{x:.2f} |" for x in (*best, *found[-1])), flush=True)
    medians = (f"{statistics.median(each):.2f} |" for each in zip(*found, strict=True))
    print("| Median |", *["|"] * len(protocols), *medians)


if __name__ == "__main__":
    main()
