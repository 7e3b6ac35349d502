"""Time whole optimizer steps on the CPU, beside Muon's, and print Markdown tables."""

import argparse
import itertools
import runpy
import statistics
import warnings
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import torch

import modspec
from contenders import Contender, PlainMuon, baseline, generated, installed_peers, torch_muon
from measures import first_step_quality, gradient, heading, prepared, require_movement, seconds

CPU = torch.device("cpu")
HERE = Path(__file__).parent


class Result(NamedTuple):
    seconds: float
    quality: str


def race(package: ModuleType, contenders: Sequence[Contender], steps: int) -> list[Result]:
    """Each one's mean step. They take turns, so that a busy moment slows all alike."""
    models = [prepared(package, CPU) for _ in contenders]
    optimizers = [each.build(model) for each, model in zip(contenders, models, strict=True)]
    firsts = [seconds(optimizer.step, CPU) for optimizer in optimizers]
    qualities = list(map(first_step_quality, contenders, models))
    too_slow = max(1.0, 3 * min(firsts))  # To repeat: bfloat16 products crawl on many CPUs.
    totals = [0.0] * len(contenders)
    for _, (n, optimizer) in itertools.product(range(steps), enumerate(optimizers)):
        totals[n] += firsts[n] if firsts[n] > too_slow else seconds(optimizer.step, CPU)
    for contender, optimizer, model in zip(contenders, optimizers, models, strict=True):
        require_movement(contender.name, optimizer.step, model)
    return [Result(total / steps, cells) for total, cells in zip(totals, qualities, strict=True)]


def compare(title: str, package: ModuleType, contenders: Sequence[Contender], steps: int) -> None:
    """The first contender is the baseline."""
    heading(title, "Optimizer", "Step, ms", "Speed", "Norm", "Efficiency")
    results = race(package, contenders, steps)
    for contender, (taken, cells) in zip(contenders, results, strict=True):
        print(
            f"| {contender.name} | {1e3 * taken:.0f} | {results[0].seconds / taken:.3g} | {cells} |"
        )


def across_widths(widths: Sequence[int], muon: Contender, steps: int) -> None:
    peers = [muon, torch_muon()]
    columns = [f"{name}, ms" for name in (*(peer.name for peer in peers), "modspec")]
    heading("One GPT-2 block", "Width", *columns, "Over the faster", "Norm", "Efficiency")
    for width in widths:
        package = block(width)
        *others, ours = results = race(package, [*peers, generated(package)], steps)
        times = " | ".join(f"{1e3 * each.seconds:.4g}" for each in results)
        speed = min(each.seconds for each in others) / ours.seconds
        print(f"| {width} | {times} | {speed:.2f} | {ours.quality} |", flush=True)


def block(width: int, *, bounded: bool = False) -> ModuleType:
    return modspec.load(HERE / "blocks.mod", width=width, bounded=bounded)


def peak_bytes(optimizer: torch.optim.Optimizer) -> int:
    """The most that torch's allocator lends during a first step, buffers kept for later too."""
    with torch.autograd.profiler.profile(use_kineto=True, profile_memory=True) as profile:
        optimizer.step()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))


def growth(cases: Sequence[tuple[str, int, int]], rounds: int) -> None:
    columns = "Model", "Step, ms", "Weights, MB", "State, MB", "Peak scratch, MB"
    heading("modspec at ten times the depth", *columns)
    for name, width, shallow in cases:
        rows = []
        for depth in (shallow, 10 * shallow):
            package = modspec.load(HERE / f"{name}.mod", width=width, depth=depth)
            model = prepared(package, CPU)
            optimizer = generated(package).build(model)
            sizes = (
                sum(weight.nbytes for weight in model.parameters()),
                sum(each.nbytes for state in optimizer.state.values() for each in state.values()),
                peak_bytes(optimizer),
            )
            rows.append((depth, optimizer, " | ".join(f"{size / 1e6:.0f}" for size in sizes), []))
        for _, (_, optimizer, _, taken) in itertools.product(range(rounds), rows):
            taken.append(seconds(optimizer.step, CPU))
        for depth, _, cells, taken in rows:
            print(f"| {name}, depth {depth} | {1e3 * statistics.median(taken):.0f} | {cells} |")


def enforcement(widths: Sequence[int], rounds: int) -> None:
    """The weights start at their bound, so every step has to bring them back."""
    heading("Enforcing `bound = 1`", "Block of width", "Step, ms", "Ball, times", "Manifold, times")
    for width in widths:
        steps = []
        for constraint in (None, "ball", "manifold"):
            package = block(width, bounded=bool(constraint))
            model = package.Net()
            for weight in model.parameters():
                weight.grad = gradient(*weight.shape, CPU).clone()
            steps.append(package.NetOptimizer(model, constraint=constraint or "ball").step)
        times = [[seconds(step, CPU) for step in steps] for _ in range(1 + rounds)][1:]
        ratios = (statistics.median(turn[n] / turn[0] for turn in times) for n in (1, 2))
        free = 1e3 * statistics.median(turn[0] for turn in times)
        print(f"| {width} | {free:.1f} | {' | '.join(f'{each:.2f}' for each in ratios)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", type=Path, help="a Python file that defines Float32Muon")
    parser.add_argument("--widths", type=int, nargs="+", help="only the first table, at these")
    parser.add_argument("--dry-run", action="store_true", help="tiny sizes, to test this script")
    options = parser.parse_args()
    muon = runpy.run_path(str(options.baseline))["Float32Muon"] if options.baseline else PlainMuon
    wide, narrow, layers = (24, 8, 2) if options.dry_run else (768, 64, 1000)
    capability = torch.backends.cpu.get_cpu_capability()
    print(f"torch {torch.__version__}, {capability}, threads: {torch.get_num_threads()}")

    def contenders(package: ModuleType) -> list[Contender]:
        accurate = generated(package, "modspec, accurate", accurate=True)
        return [baseline(muon), generated(package), accurate]

    warnings.filterwarnings("ignore", r"warning\[drift\]")  # These blocks have no residuals.
    widths = [wide] if options.dry_run else [128, 192, 256, 384, 512, 768, 1024, 1536]
    across_widths(options.widths or widths, baseline(muon), steps=20)
    if options.widths:
        return
    peers = [torch_muon(), *installed_peers(CPU)]
    compare(f"The block of width {wide}", block(wide), contenders(block(wide)) + peers, steps=5)
    tower = modspec.load(HERE / "tower.mod", width=narrow, depth=layers)
    compare(f"{layers} layers of width {narrow}", tower, contenders(tower), steps=5)
    growth([("blocks", wide, 1), ("tower", narrow, layers)], rounds=3)
    enforcement([wide, wide // 6], rounds=5)


if __name__ == "__main__":
    main()
