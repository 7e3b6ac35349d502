"""The `modspec` command. Exit status: 0 accepted, 1 the spec has errors, 2 a wrong call."""

import argparse
import io
import json
import sys
from collections.abc import Sequence
from importlib import metadata

from modspec.commands import compiling, sweep, views
from modspec.diagnostics import SpecError, UsageError


def main(arguments: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    options = _parser().parse_args(arguments)
    try:
        status: int = options.run(options)
    except SpecError as rejection:
        if getattr(options, "json", False):
            print(json.dumps(views.rejection_json(rejection.diagnostics), indent=1))
        else:
            print(f"{rejection}\n\n{options.spec}: rejected", file=sys.stderr)
        return 1
    except (UsageError, OSError) as mistake:
        print(f"modspec: error: {mistake}", file=sys.stderr)
        return 2
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="modspec", description="Compile a .mod spec into a PyTorch model and its optimizer."
    )
    parser.add_argument("--version", action="version", version=metadata.version("modspec"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    compiling.add_commands(commands)
    sweep.add_commands(commands)
    return parser
