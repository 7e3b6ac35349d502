"""The `modspec` command. Exit status: 0 accepted, 1 the spec has errors, 2 a wrong call."""

import argparse
import gc
import io
import os
import sys
from collections.abc import Sequence
from importlib import metadata

from modspec.commands import (
    audit,
    certify,
    check,
    compile,
    explain,
    fmt,
    graph,
    import_,
    predict,
    probe,
    sweep,
    train,
)
from modspec.commands.options import CLOSED_PIPE, INTERRUPTED
from modspec.diagnostics import Sources, SpecError, UsageError, memory_named
from modspec.reports.formats import to_json
from modspec.reports.verdict import print_diagnostics, rejection_json

_COMMANDS = (
    check,
    explain,
    compile,
    graph,
    fmt,
    import_,
    train,
    predict,
    sweep,
    probe,
    certify,
    audit,
)


def main(arguments: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    # A deep model is a great many small objects, and the collector would keep walking them all.
    gc.set_threshold(100_000)
    options = _parser().parse_args(arguments)
    try:
        status = _run(options)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader has all that it wants. Python's own last flush would complain again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return CLOSED_PIPE
    except KeyboardInterrupt:
        print("modspec: interrupted", file=sys.stderr)
        return INTERRUPTED
    except (UsageError, OSError) as mistake:
        print(f"modspec: error: {mistake}", file=sys.stderr)
        return 2
    return status


def _run(options: argparse.Namespace) -> int:
    try:
        with memory_named("make the model or the batch smaller"):
            status: int = options.run(options)
    except SpecError as rejection:
        if getattr(options, "json", False):
            print(to_json(rejection_json(rejection.diagnostics)))
        else:
            sources = rejection.sources or Sources("the spec", {})
            print_diagnostics(rejection.diagnostics, sources)
            print(f"{sources.name}: rejected", file=sys.stderr)
        return 1
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="modspec", description="Compile a .mod spec into a PyTorch model and its optimizer."
    )
    parser.add_argument("--version", action="version", version=metadata.version("modspec"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in _COMMANDS:
        module.add_command(commands)
    return parser
