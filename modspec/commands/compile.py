"""`modspec compile`."""

import keyword
import sys
from argparse import Namespace
from pathlib import Path

from modspec.commands.options import Commands, add_output_option, add_spec_command, checked
from modspec.diagnostics import UsageError
from modspec.driver import package_files
from modspec.files import beside, stale_files, write_package


def add_command(commands: Commands) -> None:
    parser = add_spec_command(commands, "compile", "check, and write a Python package", _run)
    add_output_option(parser, "DIR", "the spec's stem, beside it")
    parser.add_argument(
        "--check", action="store_true", help="write nothing; exit with 1 if the package is stale"
    )


def _run(options: Namespace) -> int:
    report = checked(options)
    folder = options.output or _importable(beside(options.spec, ""))
    if options.check:
        stale = stale_files(package_files(report), folder)
        print(f"{folder} is stale: {', '.join(stale)}" if stale else f"{folder} is up to date")
        return 1 if stale else 0
    write_package(package_files(report), folder)
    print(report.summary(), f"wrote {folder}", sep="\n")
    return 0


def _importable(folder: Path) -> Path:
    name = folder.name
    if not name.isidentifier() or keyword.iskeyword(name):
        raise UsageError(f"Python cannot import a package called {name!r}; name one with -o")
    if name in {"torch", "triton", "numpy", "modspec", *sys.stdlib_module_names}:
        raise UsageError(f"a package called {name!r} would hide the real one; name one with -o")
    return folder
