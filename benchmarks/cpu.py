"""Time whole optimizer steps on the CPU, beside Muon's, and print Markdown tables."""

import argparse
import itertools
import runpy
import statistics
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

import torch

import modspec
from contenders import Contender, PlainMuon, baseline, generated, installed_peers, torch_muon
from measures import first_step_quality, gradient, heading, prepared, seconds

CPU = torch.device("cpu")
HERE = Path(__file__).parent


def compare(title: str, package: ModuleType, contenders: Sequence[Contender], rounds: int) -> None:
    """Take turns, so that a busy moment slows all alike. The first contender is the baseline."""
    heading(title, "Optimizer", "Step, ms", "Speed", "Norm", "Efficiency")
    steps, firsts, qualities = [], [], []
    for contender in contenders:
        model = prepared(package, CPU)
        steps.append(contender.build(model).step)
        firsts.append(seconds(steps[-1], CPU))
        qualities.append(first_step_quality(contender, model))

    too_slow = max(1.0, 5 * firsts[0])  # To repeat: bfloat16 products crawl on most CPUs.
    times: list[list[float]] = [[] for _ in contenders]
    for _ in range(rounds):
        for step, first, taken in zip(steps, firsts, times, strict=True):
            taken.append(first if first > too_slow else seconds(step, CPU))
    for contender, first, taken, cells in zip(contenders, firsts, times, qualities, strict=True):
        name = contender.name + " (one step)" * (first > too_slow)
        speed = statistics.median(base / own for base, own in zip(times[0], taken, strict=True))
        print(f"| {name} | {1e3 * statistics.median(taken):.0f} | {speed:.3g} | {cells} |")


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
            package = modspec.load(HERE / "blocks.mod", width=width, bounded=bool(constraint))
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
    parser.add_argument("--full-peers", action="store_true", help="peers at full width: minutes")
    parser.add_argument("--dry-run", action="store_true", help="tiny sizes, to test this script")
    options = parser.parse_args()
    muon = runpy.run_path(str(options.baseline))["Float32Muon"] if options.baseline else PlainMuon
    wide, narrow, layers = (24, 8, 2) if options.dry_run else (768, 64, 1000)
    capability = torch.backends.cpu.get_cpu_capability()
    print(f"torch {torch.__version__}, {capability}, threads: {torch.get_num_threads()}")

    def contenders(package: ModuleType) -> list[Contender]:
        accurate = generated(package, "modspec, accurate", accurate=True)
        return [baseline(muon), generated(package), accurate]

    peers = [torch_muon(), *installed_peers(CPU)]
    for width, others in (
        {wide: peers} if options.full_peers else {wide: [], wide // 3: peers}
    ).items():
        block = modspec.load(HERE / "blocks.mod", width=width)
        compare(f"One GPT-2 block of width {width}", block, contenders(block) + others, rounds=5)
    tower = modspec.load(HERE / "tower.mod", width=narrow, depth=layers)
    compare(f"{layers} layers of width {narrow}", tower, contenders(tower), rounds=5)
    growth([("blocks", wide, 1), ("tower", narrow, layers)], rounds=3)
    enforcement([wide, wide // 6], rounds=5)


if __name__ == "__main__":
    main()
