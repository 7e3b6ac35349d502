"""The arguments that every command takes: a spec, and values for its params."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"

# The exit statuses that shells give for SIGINT and SIGPIPE.
INTERRUPTED, CLOSED_PIPE = 130, 141


def add_command(
    commands: Commands, name: str, summary: str, run: Callable[[argparse.Namespace], int]
) -> argparse.ArgumentParser:
    parser = commands.add_parser(name, help=summary, description=summary)
    parser.add_argument("spec", type=Path, metavar="SPEC", help="a .mod file")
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


def assignment(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, as in width=256; got {text!r}")
    return name.strip(), value


def count(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number, 1 or more; got {text!r}")
    return int(text)
