"""`modspec train`."""

import os
import sys
from argparse import Namespace
from pathlib import Path

import modspec
from modspec.commands import training_options as shared
from modspec.commands.options import (
    INTERRUPTED,
    Commands,
    add_count,
    add_output_option,
    add_spec_command,
)
from modspec.files import beside
from modspec.reports.run import run_text


def add_command(commands: Commands) -> None:
    parser = add_spec_command(commands, "train", "train a model, or resume a run", _run)
    shared.add_data_options(parser)
    add_count(parser, "--steps", 1000, "of the optimizer")
    add_count(parser, "--batch-size", None, "examples in a step (default: the sweep's, or 32)")
    rate = parser.add_mutually_exclusive_group()
    rate.add_argument("--lr", type=float, metavar="X", help="default: the optimizer's own")
    rate.add_argument("--sweep", type=Path, metavar="DIR", help="work the rate out from a sweep")
    shared.add_training_options(parser)
    summary = "under torchrun (default: fsdp for a large model)"
    parser.add_argument("--parallel", choices=("ddp", "fsdp"), help=summary)
    summary = "default: as often as takes a hundredth of the time"
    parser.add_argument("--save-every", type=float, metavar="SECONDS", help=summary)
    parser.add_argument("--seed", type=int, default=0)
    add_output_option(parser, "DIR", "STEM-run, beside the spec")


def _run(options: Namespace) -> int:
    is_local = options.spec.exists() or options.spec.suffix == ".mod"
    folder = options.output or beside(options.spec if is_local else Path(options.spec.name), "-run")
    is_first = os.environ.get("RANK", "0") == "0"
    names = (
        "steps",
        "batch_size",
        "sweep",
        "start",
        "loss",
        "seed",
        "device",
        "parallel",
        "save_every",
    )
    settings = shared.execution_settings(options)
    settings |= shared.optimizer_settings(options)
    settings |= {name: getattr(options, name) for name in names}
    if options.lr is not None:
        settings["lr"] = options.lr
    try:
        run = modspec.train(
            options.spec,
            shared.chosen_source(options),
            folder,
            params=dict(options.overrides),
            most_held_out=options.held_out,
            **settings,
        )
    except KeyboardInterrupt:
        if is_first:
            print(f"interrupted: the same command resumes the run in {folder}", file=sys.stderr)
        return INTERRUPTED
    if is_first:
        print(run_text(run.result), f"the weights, the log and its plot are in {folder}", sep="\n")
    return 0
