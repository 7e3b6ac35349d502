"""The arguments that many commands take, such as a spec and values for its params."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

from modspec.analysis.report import Report
from modspec.files import SpecFile
from modspec.reports.verdict import print_diagnostics

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"

# The exit statuses that shells give for SIGINT and SIGPIPE.
INTERRUPTED, CLOSED_PIPE = 130, 141


def add_spec_command(
    commands: Commands,
    name: str,
    summary: str,
    run: Callable[[argparse.Namespace], int],
    *,
    takes_modules: bool = False,
) -> argparse.ArgumentParser:
    parser = commands.add_parser(name, help=summary, description=summary)
    module = ", or FILE.py:NAME, a function that builds a torch module" if takes_modules else ""
    parser.add_argument("spec", type=Path, metavar="SPEC", help=f"a .mod file{module}")
    parser.add_argument(
        "-D",
        dest="overrides",
        action="append",
        default=[],
        type=assignment,
        metavar="NAME=VALUE",
        help="give a param another value",
    )
    parser.set_defaults(run=run)
    return parser


def add_json_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def add_output_option(parser: argparse.ArgumentParser, kind: str, default: str) -> None:
    parser.add_argument("-o", dest="output", type=Path, metavar=kind, help=f"default: {default}")


def add_count(parser: argparse.ArgumentParser, flag: str, default: int | None, help: str) -> None:
    shown = " (default: %(default)s)" * (default is not None)
    parser.add_argument(flag, type=count, default=default, metavar="N", help=help + shown)


def checked(options: argparse.Namespace) -> Report:
    report = SpecFile(options.spec).check(dict(options.overrides))
    if not getattr(options, "json", False):
        print_diagnostics(report.warnings, report.sources)
    return report


def assignment(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, as in width=256; got {text!r}")
    return name.strip(), value


def count(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number, 1 or more; got {text!r}")
    return int(text)
