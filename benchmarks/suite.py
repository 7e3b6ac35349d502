"""modspec's defaults beside AdamW and Muon, each tuned for each of six workloads.

It needs `apt-get install dict-gcide dataset-fashion-mnist`, and a copy of Tiny Shakespeare.
"""

import argparse
import statistics
import time
from pathlib import Path

import torch
from torch import nn
from torch.optim import AdamW, Optimizer

import modspec
from contenders import DECAY, MOMENTUM, PlainMuon
from measures import heading
from workloads import Data, Workload, workloads

CONTENDERS = ("adamw", "muon", "muon-on-spec", "modspec", "adopt")
TABLE_LR = 0.09


def build(
    workload: Workload, contender: str, factor: float, examples: torch.Tensor
) -> tuple[nn.Module, list[Optimizer]]:
    """`factor` multiplies the main rate."""
    if contender in ("adamw", "muon", "adopt"):
        model = workload.model()
    else:
        package = modspec.load(workload.spec, **workload.params)
        model_class, optimizer_class = (getattr(package, name) for name in package.__all__)
        model = model_class()
    if contender in ("modspec", "adopt"):
        is_own = contender == "adopt"
        optimizer = modspec.adopt(model, (examples,)) if is_own else optimizer_class(model)
        optimizer.param_groups[0]["lr"] *= factor
        return model, [optimizer]
    if contender == "adamw":
        lr = factor * workload.adamw_lr
        return model, [AdamW(model.parameters(), lr, (0.9, 0.99), weight_decay=0.01)]

    tables = [m.weight for m in model.modules() if isinstance(m, nn.Embedding)]
    *hidden, _ = (m.weight for m in model.modules() if isinstance(m, nn.Linear | nn.Conv2d))
    rest = [p for p in model.parameters() if p not in {*tables, *hidden}]
    groups = [{"params": rest}, {"params": tables, "lr": TABLE_LR}]
    return model, [
        PlainMuon(hidden, factor * workload.muon_lr, MOMENTUM, DECAY),
        AdamW(groups, workload.side_lr, (0.9, 0.95), weight_decay=0),
    ]


def run(
    workload: Workload, data: Data, contender: str, steps: int, factor: float, seed: int
) -> tuple[float, float]:
    """The held-out loss, and the seconds of training. The rate falls linearly to zero."""
    (inputs, targets), held_out = data
    torch.manual_seed(seed)
    model, optimizers = build(workload, contender, factor, inputs[:2])
    warm_up = 1 + (0.05 * steps if contender == "adamw" else 0)
    schedules = [
        torch.optim.lr_scheduler.LambdaLR(
            each, lambda s: (1 - s / steps) * min(1, (s + 1) / warm_up)
        )
        for each in optimizers
    ]
    order, start = torch.Generator().manual_seed(seed), time.process_time()
    for _ in range(steps):
        rows = torch.randint(len(inputs), (workload.batch_size,), generator=order)
        workload.loss(model(inputs[rows]), targets[rows]).backward()
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            schedule.step()
        model.zero_grad()
    seconds = time.process_time() - start

    model.eval().requires_grad_(False)
    batches = zip(*(part.split(50) for part in held_out), strict=True)
    total = sum(len(x) * workload.loss(model(x), y).item() for x, y in batches)
    return total / len(held_out[0]), seconds


def main() -> None:
    names = list(workloads(Path()))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=names, default=names)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=["muon", "modspec"])
    parser.add_argument("--shakespeare", type=Path, default=Path("tinyshakespeare.txt"))
    parser.add_argument("--share", type=float, default=0.8, help="of the steps, for modspec")
    parser.add_argument("--steps", type=int, help="in place of each workload's own number")
    parser.add_argument("--lr-factor", type=float, default=1.0)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    options = parser.parse_args()
    torch.set_num_threads(1)
    heading("Held-out loss", "Workload", "Optimizer", "Steps", "Mean", "Each seed", "Seconds")
    for name in options.workloads:
        workload = workloads(options.shakespeare)[name]
        data = workload.data()
        for contender in options.contenders:
            share = options.share if contender == "modspec" else 1
            steps = round(share * (options.steps or workload.steps))
            runs = [
                run(workload, data, contender, steps, options.lr_factor, s) for s in options.seeds
            ]
            loss, seconds = map(statistics.fmean, zip(*runs, strict=True))
            each = ", ".join(f"{found:.5g}" for found, _ in runs)
            row = f"| {name} | {contender} | {steps} | {loss:.5g} | {each} | {seconds:.1f} |"
            print(row, flush=True)


if __name__ == "__main__":
    main()
