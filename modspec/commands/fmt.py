"""`modspec fmt`."""

from argparse import Namespace
from pathlib import Path

from modspec.commands.options import Commands
from modspec.files import SpecFile


def add_command(commands: Commands) -> None:
    summary = "space and indent specs in the standard way"
    parser = commands.add_parser("fmt", help=summary, description=summary)
    parser.add_argument("specs", nargs="+", type=Path, metavar="SPEC")
    parser.add_argument(
        "--check", action="store_true", help="change nothing; exit with 1 if it would"
    )
    parser.set_defaults(run=_format)


def _format(options: Namespace) -> int:
    # All are read first, so that an error in one changes none.
    results = [(file := SpecFile(path), file.formatted()) for path in options.specs]
    changes = [(file, text) for file, text in results if text != file.source]
    for file, text in changes:
        if not options.check:
            file.replace(text)
        print(f"{'would format' if options.check else 'formatted'} {file.path}")
    return 1 if options.check and changes else 0
