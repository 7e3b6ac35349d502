"""How often the check's growth estimate agrees with what `modspec probe` measures."""

import argparse
import tempfile
from collections import Counter
from pathlib import Path

import torch

from growing_specs import growing_spec
from modspec import SpecError
from modspec.files import SpecFile
from modspec.training.sizes import Task, grid
from modspec.verification.probe.faults import all_series, faults
from modspec.verification.probe.measuring import measure_all
from modspec.verification.probe.readings import Protocol

LADDERS = {"width": ["32", "64", "128", "256"], "depth": ["4", "8", "16", "32"]}
PROTOCOL = Protocol(None, batch_size=4, length=8, steps=10, device=torch.device("cpu"))
OUTCOMES = {
    (True, True): "both say it holds",
    (False, False): "both say it drifts",
    (False, True): "false alarm",
    (True, False): "miss",
}


def first_fault(spec: Path, param: str) -> str:
    try:
        sizes = Task(SpecFile(spec)).sizes(grid({param: LADDERS[param]}), None)
    except SpecError as rejection:
        return rejection.diagnostics[-1].message
    for series, problem in faults(all_series(measure_all(sizes, PROTOCOL, seeds=3))):
        return f"the {series.first.quantity} of {series.first.part} {problem}"
    return ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=2000, help="the first spec's seed")
    parser.add_argument("--count", type=int, default=200)
    options = parser.parse_args()
    torch.set_num_threads(1)
    tally = Counter[tuple[str, str]]()
    with tempfile.TemporaryDirectory() as folder:
        spec = Path(folder, "net.mod")
        for seed in range(options.first, options.first + options.count):
            spec.write_text(growing_spec(seed), encoding="utf-8")
            transfers = SpecFile(spec).check({}).transfers
            for param in LADDERS:
                fault = first_fault(spec, param)
                outcome = OUTCOMES[transfers[param], not fault]
                tally[param, outcome] += 1
                print(seed, param, outcome, fault, sep="\t", flush=True)
    for (param, outcome), count in sorted(tally.items()):
        print(f"{param}, {outcome}: {count}")


if __name__ == "__main__":
    main()
