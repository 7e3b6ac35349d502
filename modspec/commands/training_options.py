"""The arguments of commands that train a model. torch is imported only when they run."""

import argparse
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import modspec
from modspec.commands.options import add_count, assignment
from modspec.diagnostics import UsageError
from modspec.files import names_python
from modspec.reports.verdict import print_diagnostics

if TYPE_CHECKING:
    from modspec.training.data.batches import Data, Source
    from modspec.training.modules import ModuleSize, ModuleTask
    from modspec.training.sizes import Size, Task

_SOURCES = {
    "text": ("FILE", "UTF-8, or a folder of .txt and .md; predict what comes next"),
    "tokens": ("FILE", ".bin as nanoGPT writes it, or .npy; predict what comes next"),
    "table": ("FILE", "CSV or Parquet; predict --target"),
    "images": ("FOLDER", "with a folder of pictures for each class"),
    "arrays": ("FILE", ".npz of inputs and targets"),
    "function": ("FILE.py:NAME", "called with (size, generator, held_out) for inputs and targets"),
    "dataset": ("FILE.py:NAME", "a Dataset or DataLoader, or a pair, or a function that gives one"),
}
_ONLY_FOR = {
    "tokenizer": ("text", "tokens"),
    "token_type": ("tokens",),
    "image_size": ("images",),
    **dict.fromkeys(("target", "categorical", "ignore", "decimal"), ("table",)),
}


def add_data_options(parser: argparse.ArgumentParser, *, required: bool = True) -> None:
    source = parser.add_mutually_exclusive_group(required=required)
    for name, (kind, meaning) in _SOURCES.items():
        source.add_argument(f"--{name}", metavar=kind, help=meaning)
    add_count(parser, "--context", None, "characters or tokens in an example")
    parser.add_argument("--tokenizer", metavar="NAME", help="on the Hugging Face hub, or a path")
    parser.add_argument("--token-type", metavar="TYPE", help="of a .bin file (default: uint16)")
    for flag, meaning in (
        ("--target", "to predict"),
        ("--categorical", "to take as categories"),
        ("--ignore", "to leave out"),
    ):
        summary = f"a column {meaning}; may be repeated"
        parser.add_argument(flag, action="append", default=[], metavar="COLUMN", help=summary)
    add_decimal_option(parser)
    add_count(parser, "--image-size", None, "the side of a picture, for a model that takes any")
    add_count(parser, "--held-out", 1024, "the most held-out examples to measure the loss on")
    parser.add_argument("--loss", metavar="FILE.py:NAME", help="called with (outputs, targets)")
    parser.add_argument("--device", help="default: a GPU if there is one")
    parser.set_defaults(usual_context=None)


def add_decimal_option(parser: argparse.ArgumentParser) -> None:
    summary = "a table's decimal mark, if that is ambiguous"
    parser.add_argument("--decimal", choices=".,", metavar="MARK", help=summary)


def add_vary_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--vary",
        action="append",
        default=[],
        type=_values,
        metavar="NAME=A,B,...",
        help="try a param at each value; several of these make a grid",
    )


def add_training_options(parser: argparse.ArgumentParser) -> None:
    summary = "a file of weights, a run's folder, or a Hugging Face name or folder"
    parser.add_argument("--start", metavar="CHECKPOINT", help=summary)
    for flag in ("--momentum", "--weight-decay"):
        parser.add_argument(flag, type=float, metavar="X", help="default: the optimizer's own")
    summary = "default: bfloat16 on a GPU that has it; the weights stay in float32"
    parser.add_argument("--precision", choices=("float32", "bfloat16"), help=summary)
    parser.add_argument("--compile", action="store_true", help="use torch.compile")
    add_count(parser, "--accumulate", 1, "run each batch in this many pieces")
    parser.add_argument("--recompute", action="store_true", help="checkpoint the activations")


def optimizer_settings(options: argparse.Namespace) -> dict[str, float]:
    given = {name: getattr(options, name) for name in ("momentum", "weight_decay")}
    return {name: value for name, value in given.items() if value is not None}


def execution_settings(options: argparse.Namespace) -> dict[str, Any]:
    names = "precision", "compile", "accumulate", "recompute"
    return {name: getattr(options, name) for name in names}


def data_name(options: argparse.Namespace) -> str:
    return next((str(given) for name in _SOURCES if (given := getattr(options, name))), "")


def chosen_source(options: argparse.Namespace) -> "Source | None":
    from modspec.training.data.own_code import NamedDataset, NamedFunction

    kind = next((name for name in _SOURCES if getattr(options, name) is not None), None)
    for name, kinds in _ONLY_FOR.items():
        if getattr(options, name) and kind not in kinds:
            raise UsageError(f"--{name.replace('_', '-')} goes with --{' or --'.join(kinds)}")
    given, context = data_name(options), options.context or options.usual_context
    match kind:
        case "text":
            return modspec.Text(given, context, options.tokenizer)
        case "tokens":
            return modspec.Tokens(given, context, options.tokenizer, options.token_type or "uint16")
        case "table":
            if not options.target:
                raise UsageError("--table needs a --target column")
            columns = options.target, options.categorical, options.ignore
            return modspec.Table(Path(given), *columns, options.decimal)
        case "images":
            return modspec.Images(given, options.image_size)
        case "arrays":
            return modspec.Arrays(given)
        case "function":
            return NamedFunction(given)
        case "dataset":
            return NamedDataset(given)
    return None


def task_and_data(options: argparse.Namespace) -> tuple["Task | ModuleTask", "Data | None"]:
    from modspec.training.modules import ModuleTask
    from modspec.training.recipe import task_of

    fixed, source = dict(options.overrides), chosen_source(options)
    names = [*fixed, *(name for name, _ in options.vary)]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise UsageError(f"`{repeated[0]}` is given twice; name it in one -D or one --vary")
    if options.loss and source is None:
        raise UsageError("--loss needs data to take its targets from")
    task: Task | ModuleTask
    if not names_python(options.spec):
        task = task_of(options.spec, fixed, options.start, options.loss)
    elif options.start:
        raise UsageError("--start is for specs; have the module's function load its weights")
    else:
        task = ModuleTask(str(options.spec), fixed, options.loss)
    first = {name: values[0] for name, values in options.vary}
    return task, task.read(source, options.held_out, first) if source else None


def chosen_sizes(
    options: argparse.Namespace,
    task: "Task | ModuleTask",
    data: "Data | None",
    choices: Sequence[Mapping[str, str]] = (),
) -> Sequence["Size | ModuleSize"]:
    """Check and compile each choice of params, or else `--vary`'s, and show the spec's warnings."""
    from modspec.training.sizes import Task, grid, remarks

    if not isinstance(task, Task):
        modules = task.sizes(grid(dict(options.vary)), data)
        notes = (f"note: {note}" for note in (data.notes if data else ()))
        print(modules[0].summary, *notes, sep="\n", file=sys.stderr)
        return modules
    sizes = task.sizes(choices or grid(dict(options.vary)), data)
    warnings = {(each.code, each.span): each for size in sizes for each in size.report.warnings}
    print_diagnostics(warnings.values(), sizes[0].report.sources)
    for note in remarks(sizes, data):
        print(f"note: {note}", file=sys.stderr)
    return sizes


def _values(text: str) -> tuple[str, list[str]]:
    name, listed = assignment(text)
    values = [value.strip() for value in listed.split(",")]
    if not all(values):
        raise argparse.ArgumentTypeError(f"expected values, as in width=32,64,128; got {text!r}")
    return name, values
