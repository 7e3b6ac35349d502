"""`sweep`. It imports torch only when it runs."""

import math
import sys
from argparse import ArgumentTypeError, Namespace
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any

from modspec.commands import sweep_views
from modspec.commands.experiment_options import (
    add_experiment_options,
    add_run_options,
    chosen_data,
    chosen_sizes,
)
from modspec.commands.options import INTERRUPTED, Commands, add_command
from modspec.diagnostics import UsageError
from modspec.files import digest

if TYPE_CHECKING:
    from modspec.experiments.sweep import Sweep
    from modspec.experiments.training import OptimizerName

_MOST_RATES = 100


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "sweep", "train at several sizes and learning rates", _sweep)
    add_experiment_options(parser)
    parser.add_argument(
        "--lr",
        type=rates,
        default="1/32:2",
        metavar="RATES",
        help="A,B,... or LOW:HIGH, doubling, or LOW:HIGH:FACTOR (default: %(default)s)",
    )
    parser.add_argument("--adamw", type=rates, metavar="RATES", help="also train with AdamW")
    add_run_options(parser, steps=300, seeds=1)
    for flag in ("--momentum", "--weight-decay"):
        parser.add_argument(flag, type=float, metavar="X", help="default: the optimizer's own")
    parser.add_argument(
        "-o", dest="output", type=Path, metavar="DIR", help="default: STEM-sweep, beside the spec"
    )


def rates(text: str) -> list[float]:
    """A list, or a geometric range."""
    try:
        numbers = [float(Fraction(part)) for part in text.split(":" if ":" in text else ",")]
    except (ValueError, ArithmeticError):
        raise ArgumentTypeError(f"expected rates like 0.1,0.3 or 1/32:2; got {text!r}") from None
    if min(numbers) <= 0:
        raise ArgumentTypeError(f"rates must be above 0; got {text!r}")
    if ":" in text:
        low, high, factor, *_ = (*numbers, 2)
        if len(numbers) > 3 or high < low or factor <= 1:
            raise ArgumentTypeError(f"expected LOW:HIGH:FACTOR, with FACTOR above 1; got {text!r}")
        steps = math.log(high / low, factor) + 1e-6
        if steps >= _MOST_RATES:
            raise ArgumentTypeError(f"{text!r} makes more than {_MOST_RATES} rates")
        numbers = [low * factor**step for step in range(int(steps) + 1)]
    # Rounded, so that a rate finds its finished runs however it was arrived at.
    return sorted({float(f"{number:.6g}") for number in numbers})


def _sweep(options: Namespace) -> int:
    settings = _optimizer_settings(options)

    from modspec.experiments.devices import choose_device
    from modspec.experiments.store import Store
    from modspec.experiments.sweep import Sweep
    from modspec.experiments.training import Protocol

    device = choose_device(options.device)
    data = chosen_data(options)
    sizes = chosen_sizes(options, data)
    protocol = Protocol(steps=options.steps, batch_size=options.batch_size, settings=settings)
    setup = {
        "spec": digest("".join(sizes[0].report.sources.texts.values()).encode()),
        "data": data.fingerprint,
        "context": options.context if options.text else None,
        "held_out_examples": len(data.held_out.inputs),
        **protocol.model_dump(),
    }
    folder = options.output or options.spec.with_name(f"{options.spec.stem}-sweep")
    grid: dict[OptimizerName, list[float]] = {"modspec": options.lr}
    if options.adamw:
        grid["AdamW"] = options.adamw
    sweep = Sweep(sizes, grid, range(options.seeds), Store(folder, setup, sizes))

    print(
        f"{len(sweep.grid)} runs on {device}, {len(sweep.finished)} already done", file=sys.stderr
    )
    try:
        sweep.finish(data, protocol, device)
    except KeyboardInterrupt:
        saved = f"{len(sweep.finished)} of {len(sweep.grid)} runs are saved in {folder}"
        print(f"interrupted: {saved}; the same command resumes", file=sys.stderr)
        return INTERRUPTED
    _report(sweep, setup, options, data.loss_name)
    return 0


def _optimizer_settings(options: Namespace) -> dict[str, float]:
    settings = {}
    for name, limit in (("momentum", 1), ("weight_decay", math.inf)):
        if (value := getattr(options, name)) is not None:
            if not 0 <= value < limit:
                raise UsageError(f"{name} must be at least 0 and under {limit}; got {value}")
            settings[name] = value
    return settings


def _report(sweep: "Sweep", setup: dict[str, Any], options: Namespace, loss_name: str) -> None:
    from modspec.experiments.sweep_plot import plot

    comparisons, store = sweep.comparisons(), sweep.store
    source = Path(options.text or options.arrays or options.function).name
    seeds = f", mean of {options.seeds} seeds" if options.seeds > 1 else ""
    title = f"{options.spec.name} on {source}, {options.steps} steps{seeds}"
    text = sweep_views.summary(comparisons, title, loss_name)
    store.write("table.txt", f"{text}\n".encode(errors="backslashreplace"))
    store.write_json("results.json", sweep_views.results_json(sweep, setup, loss_name))
    store.write("plot.png", plot(comparisons, title, loss_name))
    print(text, f"wrote table.txt, results.json and plot.png in {store.folder}", sep="\n\n")
