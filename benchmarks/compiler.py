"""Time the commands in fresh processes, under a 2 GB cap, beside `import torch`. Needs Linux."""

import argparse
import os
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

GPT = str(Path(__file__).parents[1] / "examples" / "gpt.mod")
DOUBLING = "module M0 = Bias\n" + "".join(f"module M{i + 1} = M{i} >> M{i}\n" for i in range(60))
OVERSIZED = {
    "`9 ** 9 ** 9`": "model Net = Linear(9 ** 9 ** 9)",
    "`Repeat(10 ** 9, …)`": "model Net = Repeat(10 ** 9, Linear(8))",
    "sixty doubling modules": DOUBLING + "model Net = M60",
}


def measured(arguments: list[str], status: int, *, capped: bool) -> tuple[float, float]:
    """Processor seconds, and peak megabytes."""
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, *arguments], **quiet) as child:
        if capped:
            resource.prlimit(child.pid, resource.RLIMIT_AS, (2**31, 2**31))
        _, ending, usage = os.wait4(child.pid, 0)
    if os.waitstatus_to_exitcode(ending) != status:
        raise SystemExit(f"{arguments} did not exit with {status}")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dry-run", action="store_true", help="tiny sizes, to test this script")
    dry_run = parser.parse_args().dry_run
    with tempfile.TemporaryDirectory() as folder:
        commands = {"`modspec check examples/gpt.mod`": (["check", GPT], 0)}
        for depth in (2,) if dry_run else (1000, 10_000):
            arguments = ["compile", GPT, f"-Ddepth={depth}", "-o", f"{folder}/gpt"]
            commands[f"compiling it at depth {depth}"] = arguments, 0
        deep = ["explain", GPT, f"-Ddepth={2 if dry_run else 1000}"]
        commands["`explain` at depth 1000"] = deep, 0
        commands["the same with `--json`, which has every bound"] = [*deep, "--json"], 0
        for number, (name, source) in enumerate(OVERSIZED.items()):
            (spec := Path(folder, f"{number}.mod")).write_text(f"input x: float[8]\n{source}")
            commands[f"refusing {name}"] = ["check", str(spec)], 1

        print("| Command | Seconds | Peak MB |\n|---|---|---|")
        rows = {"`import torch`": (["-c", "import torch"], 0)}
        rows |= {
            name: (["-m", "modspec", *words], status) for name, (words, status) in commands.items()
        }
        for name, (arguments, status) in rows.items():
            runs = [
                measured(arguments, status, capped=name in commands)
                for _ in range(1 if dry_run else 3)
            ]
            time, memory = map(statistics.median, zip(*runs, strict=True))
            print(f"| {name} | {time:.2f} | {memory:.0f} |", flush=True)


if __name__ == "__main__":
    main()
