"""Check the optimizer on a GPU, then time it beside its peers. Run generate.py beforehand."""

import argparse
import gc
import importlib
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import torch
from torch import nn

from contenders import Contender, fused_adamw, generated, installed_peers, torch_muon
from measures import first_step_quality, heading, prepared, require_movement, reset, seconds

HERE = Path(__file__).parent
MODELS = {
    "gpt2_blocks": "GPT-2 small, the blocks' matrices",
    "billion": "A 1B model, the blocks' matrices",
    "gpt2_whole": "GPT-2 small, with its embedding and head",
    "tower": "1000 layers of width 64",
}
WITH_PEERS = ("gpt2_blocks", "billion")
# In seconds. A peer may compile for a minute, so nothing starts late in the eight minutes.
CHECKS_LIMIT, LAST_PEER_START, LAST_START = 200, 330, 440


def checks_pass(packages: Path) -> bool:
    path = os.pathsep.join(filter(None, [str(packages), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-m", "pytest", "--noconftest", "-p", "no:cacheprovider"]
    command += ["--tb=short", str(HERE / "gpu_checks.py")]
    environment = os.environ | {"PYTHONPATH": path}
    try:
        subprocess.run(command, env=environment, timeout=CHECKS_LIMIT, check=True)
    except subprocess.SubprocessError as failure:
        print(failure)
        return False
    return True


def steady_seconds(work: Callable[[], object], device: torch.device) -> float:
    """The median of five bursts of about a tenth of a second."""
    if device.type != "cuda":
        return seconds(work, device)
    seconds(work, device, 2)  # Some peers compile again for their second step.
    repeats = max(1, round(0.1 / seconds(work, device)))
    return statistics.median(seconds(work, device, repeats) for _ in range(5))


def matmul_rate(device: torch.device) -> float:
    side = 8192 if device.type == "cuda" else 32
    matrix = torch.randn(side, side, dtype=torch.float16, device=device)
    return 2 * side**3 / steady_seconds(lambda: matrix @ matrix, device)


def measure(
    contender: Contender, model: nn.Module, device: torch.device, *, graph: bool
) -> tuple[dict[str, float], str]:
    optimizer = contender.build(reset(model))
    optimizer.step()
    cells = first_step_quality(contender, model)
    times = {contender.name: steady_seconds(optimizer.step, device)}
    require_movement(contender.name, optimizer.step, model)
    if graph and device.type == "cuda":
        with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
            optimizer.step()
        times[f"{contender.name}, CUDA graph"] = steady_seconds(captured.replay, device)
    return times, cells


def compare(package: ModuleType, device: torch.device, rate: float, start: float) -> bool:
    """Print a table. Return whether every row of modspec's could be measured."""
    # It imports Triton, which decides then whether to interpret.
    from torch.utils.flop_counter import FlopCounterMode

    columns = "Optimizer", "Step, ms", "Speed", "Norm", "Efficiency", "Share of matmul rate"
    heading(MODELS[package.__name__], *columns)
    model = prepared(package, device)
    ours = [generated(package), generated(package, "modspec, Triton", triton=True)]
    peers = installed_peers(device) if package.__name__ in WITH_PEERS else []
    # Counted on the torch path, so the kernels are credited with the triangles that they skip.
    with FlopCounterMode(display=False) as counter:
        ours[0].build(model).step()

    complete, muon_seconds = True, float("nan")
    for contender in [muon := torch_muon(), *ours, fused_adamw(), *peers]:
        try:
            if time.monotonic() - start > (LAST_PEER_START if contender in peers else LAST_START):
                raise TimeoutError("out of time")
            times, cells = measure(contender, model, device, graph=contender in ours)
        except Exception as failure:  # noqa: BLE001  One broken peer must not cost the rest.
            print(f"| {contender.name} | not measured: {failure!r:.300} |", flush=True)
            complete &= contender not in ours
            continue
        finally:
            gc.collect()
            torch.cuda.empty_cache()
        muon_seconds = times.get(muon.name, muon_seconds)
        for name, taken in times.items():
            share = f"{counter.get_total_flops() / taken / rate:.0%}" if contender in ours else ""
            row = f"{name} | {1e3 * taken:.2f} | {muon_seconds / taken:.2f} | {cells} | {share}"
            print(f"| {row} |", flush=True)
    return complete


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--packages", type=Path, default=HERE / "generated", help="their folder")
    parser.add_argument("--dry-run", action="store_true", help="on the CPU, to test this script")
    options = parser.parse_args()
    if not (options.packages / "checked").is_dir():
        parser.error(f"no packages in {options.packages}; run generate.py where modspec is")
    if not options.dry_run and not torch.cuda.is_available():
        parser.error("torch sees no CUDA device")
    os.environ["TRITON_INTERPRET"] = str(int(options.dry_run))
    sys.path.insert(0, str(options.packages))

    start, device = time.monotonic(), torch.device("cpu" if options.dry_run else "cuda")
    passed = checks_pass(options.packages)
    rate = matmul_rate(device)
    card = (
        "A dry run, whose times mean nothing" if options.dry_run else torch.cuda.get_device_name()
    )
    print(f"\n{card}; torch {torch.__version__}; {rate / 1e12:.0f} TFLOP/s in float16")
    for name in list(MODELS)[: 1 if options.dry_run else None]:
        package = importlib.import_module(name)
        if options.dry_run:
            tunings = package._runtime.devices.TUNINGS
            tunings["cpu"] = tunings["cuda"]
        passed &= compare(package, device, rate, start)
    print(f"\n{'Passed' if passed else 'FAILED'}, in {time.monotonic() - start:.0f} s")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
