"""`modspec sweep`."""

import math
import sys
from argparse import ArgumentTypeError, Namespace
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any

from modspec.commands import training_options as shared
from modspec.commands.options import (
    INTERRUPTED,
    Commands,
    add_count,
    add_output_option,
    add_spec_command,
    count,
)
from modspec.files import beside
from modspec.writing import write_file, write_json

if TYPE_CHECKING:
    from modspec.training.sweeps.grid import Sweep
    from modspec.training.sweeps.trial import OptimizerName

_MOST_RATES = 100


def add_command(commands: Commands) -> None:
    summary = "train at several sizes and learning rates"
    parser = add_spec_command(commands, "sweep", summary, _run, takes_modules=True)
    shared.add_data_options(parser)
    shared.add_vary_option(parser)
    parser.add_argument(
        "--lr",
        type=rates,
        default="1/32:2",
        metavar="RATES",
        help="A,B,... or LOW:HIGH, doubling, or LOW:HIGH:FACTOR (default: %(default)s)",
    )
    parser.add_argument("--adamw", type=rates, metavar="RATES", help="also train with AdamW")
    for flag, default, meaning in (
        ("--steps", "300", "steps in a run (default: 300)"),
        ("--batch-size", None, "examples in a step (default: a loader's own, or 32)"),
    ):
        parser.add_argument(flag, type=_counts, default=default, metavar="N,...", help=meaning)
    add_count(parser, "--seeds", 1, "how many to average over")
    shared.add_training_options(parser)
    add_output_option(parser, "DIR", "STEM-sweep, beside the spec")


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


def _counts(text: str) -> list[int]:
    return sorted(set(map(count, text.split(","))))


def _run(options: Namespace) -> int:
    from modspec.training.devices import choose_device
    from modspec.training.execution import Execution
    from modspec.training.settings import DEFAULT_BATCH_SIZE, check_settings
    from modspec.training.sweeps.grid import Sweep
    from modspec.training.sweeps.store import Store, setup_of

    check_settings(settings := shared.optimizer_settings(options))
    execution = Execution(choose_device(options.device), **shared.execution_settings(options))
    task, data = shared.task_and_data(options)
    assert data is not None
    sizes = shared.chosen_sizes(options, task, data)
    setup = setup_of(sizes[0], data, settings)
    store = Store(options.output or beside(options.spec, "-sweep"), setup, sizes)
    grid: dict[OptimizerName, list[float]] = {"modspec": options.lr}
    if options.adamw:
        grid["AdamW"] = options.adamw
    batch_sizes = options.batch_size or [data.batch_size or DEFAULT_BATCH_SIZE]
    sweep = Sweep(sizes, grid, options.steps, batch_sizes, range(options.seeds), store)

    done = f"{len(sweep.finished)} already done"
    print(f"{len(sweep.grid)} runs on {execution.device}, {done}", file=sys.stderr)
    try:
        sweep.finish(data, settings, execution)
    except KeyboardInterrupt:
        saved = f"{len(sweep.finished)} of {len(sweep.grid)} runs are saved in {store.folder}"
        print(f"interrupted: {saved}; the same command resumes", file=sys.stderr)
        return INTERRUPTED
    _report(sweep, setup, options, sizes[0].objective.name(data.held_out[0]))
    return 0


def _report(sweep: "Sweep", setup: dict[str, Any], options: Namespace, loss_name: str) -> None:
    from modspec.reports.sweep import results_json, summary
    from modspec.reports.sweep_plot import plot

    comparisons, folder = sweep.comparisons(), sweep.store.folder
    seeds = f", mean of {options.seeds} seeds" if options.seeds > 1 else ""
    steps = f", {options.steps[0]} steps" if len(options.steps) == 1 else ""
    title = f"{options.spec.name} on {Path(shared.data_name(options)).name}{steps}{seeds}"
    text = summary(comparisons, title, loss_name)
    write_file(folder / "table.txt", f"{text}\n".encode(errors="backslashreplace"))
    write_json(folder / "results.json", results_json(sweep, setup, loss_name))
    write_file(folder / "plot.png", plot(comparisons, title, loss_name))
    print(text, f"wrote table.txt, results.json and plot.png in {folder}", sep="\n\n")
