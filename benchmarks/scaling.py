"""Count what a step sends and computes on many GPUs, from the optimizer's own schedule."""

import math
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from unittest import mock

import torch
from torch.utils.flop_counter import FlopCounterMode

import modspec
from measures import heading

MODELS = {"1.2B": {"width": 2048, "depth": 20}, "6.9B": {"width": 4096, "depth": 32}}
NODE = 8


@dataclass(frozen=True)
class Ranks:
    """Stands in for a process group, of which the schedule asks only the size."""

    count: int

    def size(self) -> int:
        return self.count


def row(package: ModuleType, replicas: int, shards: int) -> str:
    runtime = package._runtime
    layout = runtime.distributed.layout.Layout(
        *(Ranks(n) if n > 1 else None for n in (replicas, shards))
    )
    matrices = [weight for weight in package.Net.weight_plan if not weight.norm.rowwise]
    rules = (runtime.optim.rules.Dualize(),)
    slots = [
        runtime.optim.batching.Slot(w, torch.empty(w.shape, device="meta"), layout, rules=rules)
        for w in matrices
    ]
    flops = {}
    for shape in {weight.shape for weight in matrices}:
        with FlopCounterMode(display=False) as counter:
            stack = torch.empty(1, *shape, device="meta")
            runtime.linalg.polar.orthogonalize_(stack, runtime.linalg.polar.Method())
        flops[shape] = counter.get_total_flops()

    rounds = runtime.optim.batching.rounds_of(slots)
    work = sent = 0.0
    for each in rounds:  # A round lasts as long as its busiest rank takes.
        owned = [[b.shape for b in batches for _ in b.parameters] for batches in each.owned]
        work += max(sum(flops[shape] for shape in shapes) for shapes in owned)
        sizes = [4 * sum(map(math.prod, shapes)) for shapes in owned]
        sent += 2 * max(sizes) * (shards - 1) / shards
        parts = [sum(sizes[i : i + shards]) / shards for i in range(0, len(sizes), shards)]
        sent += min(max(parts) * replicas, 2 * sum(parts)) * (replicas - 1) / replicas
    collectives = len(rounds) * (2 * (shards > 1) + (replicas > 1)) + (shards > 1) + (replicas > 1)
    return f"{len(rounds)} | {collectives} | {work / 1e12:.1f} | {sent / 1e9:.2f}"


def main() -> None:
    layouts = [("one GPU", 1, 1)]
    for gpus in (8, 64, 512):
        layouts += [("DDP", gpus, 1), ("FSDP2", 1, gpus)]
        layouts += [("HSDP", gpus // NODE, NODE)] * (gpus > NODE)
    for name, sizes in MODELS.items():
        package = modspec.load(Path(__file__).with_name("whole.mod"), **sizes)
        heading(f"{name} weights", "Layout", "GPUs", "Rounds", "Collectives", "TFLOP", "GB")
        tunings = package._runtime.devices.TUNINGS
        with mock.patch.dict(tunings, meta=tunings["cuda"]):
            for layout, replicas, shards in layouts:
                print(f"| {layout} | {replicas * shards} | {row(package, replicas, shards)} |")


if __name__ == "__main__":
    main()
