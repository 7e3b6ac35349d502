"""The arguments of commands that run a model: its sizes, its data and its device."""

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from modspec.commands.options import assignment, count
from modspec.commands.views import print_diagnostics
from modspec.diagnostics import UsageError

if TYPE_CHECKING:
    from modspec.experiments.data import Data
    from modspec.experiments.sizes import Size


def add_experiment_options(parser: argparse.ArgumentParser, *, needs_data: bool = True) -> None:
    parser.add_argument(
        "--vary",
        action="append",
        default=[],
        type=_values,
        metavar="NAME=A,B,...",
        help="try a param at each value; several of these make a grid",
    )
    source = parser.add_mutually_exclusive_group(required=needs_data)
    source.add_argument("--text", type=Path, metavar="FILE", help="UTF-8; predict its characters")
    source.add_argument("--arrays", type=Path, metavar="FILE", help=".npz of inputs and targets")
    source.add_argument(
        "--function",
        metavar="FILE.py:NAME",
        help="or MODULE:NAME; called with (size, generator, held_out) for inputs and targets",
    )
    for flag, default, meaning in (
        ("--batch-size", 32, "examples in a step"),
        ("--context", 64, "characters in an example of text"),
        ("--held-out", 1024, "the most held-out examples to measure the loss on"),
    ):
        parser.add_argument(
            flag, type=count, default=default, metavar="N", help=f"{meaning} (default: %(default)s)"
        )
    parser.add_argument("--device", help="default: a GPU if there is one")


def add_run_options(parser: argparse.ArgumentParser, *, steps: int, seeds: int) -> None:
    for flag, default, meaning in (
        ("--steps", steps, "in a run"),
        ("--seeds", seeds, "to average over"),
    ):
        summary = f"how many {meaning} (default: {default})"
        parser.add_argument(flag, type=count, default=default, metavar="N", help=summary)


def chosen_data(options: argparse.Namespace) -> "Data":
    from modspec.experiments import sources

    if options.text:
        return sources.from_text(options.text, options.context, options.held_out)
    if options.arrays:
        return sources.from_arrays(options.arrays, options.held_out)
    return sources.from_function(options.function, options.held_out)


def chosen_sizes(
    options: argparse.Namespace, data: "Data | None", choices: Sequence[Mapping[str, str]] = ()
) -> list["Size"]:
    """Check and compile each choice of params, or else `--vary`'s, and show the spec's warnings."""
    from modspec.experiments.sizes import compile_sizes, grid

    fixed = dict(options.overrides)
    names = [*fixed, *(name for name, _ in options.vary)]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise UsageError(f"`{repeated[0]}` is given twice; name it in one -D or one --vary")
    sizes = compile_sizes(options.spec, fixed, choices or grid(dict(options.vary)), data)
    warnings = {(each.code, each.span): each for size in sizes for each in size.report.warnings}
    print_diagnostics(warnings.values(), sizes[0].report.sources)
    return sizes


def _values(text: str) -> tuple[str, list[str]]:
    name, listed = assignment(text)
    values = [value.strip() for value in listed.split(",")]
    if not all(values):
        raise argparse.ArgumentTypeError(f"expected values, as in width=32,64,128; got {text!r}")
    return name, values
