"""`modspec predict`."""

import csv
import sys
from argparse import Namespace
from pathlib import Path

import modspec
from modspec.commands.options import Commands, add_count
from modspec.commands.training_options import add_decimal_option
from modspec.diagnostics import UsageError
from modspec.reports.run import printable


def add_command(commands: Commands) -> None:
    summary = "apply a finished run to new rows or pictures, or continue a text"
    parser = commands.add_parser("predict", help=summary, description=summary)
    parser.add_argument("folder", type=Path, metavar="DIR", help="that `train` wrote")
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--table", type=Path, metavar="FILE", help="CSV or Parquet")
    source.add_argument("--images", type=Path, metavar="PATH", help="a picture, or a folder")
    source.add_argument("--prompt", metavar="TEXT")
    add_decimal_option(parser)
    add_count(parser, "--length", 200, "characters or tokens to write")
    parser.add_argument("--temperature", type=float, default=0.8, help="0 picks the likeliest")
    parser.add_argument("--seed", type=int, default=0)
    parser.set_defaults(run=_run)


def _run(options: Namespace) -> int:
    from modspec.training.data.encodings import ImageEncoding, TableEncoding
    from modspec.training.data.images import pictures_in

    run, output = modspec.load_run(options.folder), csv.writer(sys.stdout, lineterminator="\n")
    if options.prompt is not None:
        text = run.generate(options.prompt, options.length, options.temperature, options.seed)
        print(printable(options.prompt + text))
    elif options.table and isinstance(run.encoding, TableEncoding):
        rows = run.predict(options.table, decimal=options.decimal)
        output.writerow(column.name for column in run.encoding.targets)
        output.writerows(row if isinstance(row, list) else [row] for row in rows)
    elif options.images and isinstance(run.encoding, ImageEncoding):
        paths = pictures_in(options.images)
        output.writerows([("picture", "class"), *zip(paths, run.predict(paths), strict=True)])
    else:
        kind = run.encoding.kind if run.encoding else "tensors"
        raise UsageError(f"the run in {options.folder} was trained on {kind}")
    return 0
