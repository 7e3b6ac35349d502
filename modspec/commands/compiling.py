"""`check`, `explain` and `compile`. None of them imports torch."""

import json
import keyword
import sys
from argparse import Namespace
from pathlib import Path

from modspec.analysis.report import Report
from modspec.commands import views
from modspec.commands.options import Commands, add_command
from modspec.diagnostics import UsageError
from modspec.driver import package_files
from modspec.files import SpecFile, write_package


def add_commands(commands: Commands) -> None:
    check = add_command(commands, "check", "say whether a spec is well-normed", _check)
    explain = add_command(commands, "explain", "check, and list the parts and weights", _explain)
    for parser in (check, explain):
        parser.add_argument("--json", action="store_true", help="print JSON")
    compile = add_command(commands, "compile", "check, and write a Python package", _compile)
    compile.add_argument(
        "-o", dest="output", type=Path, metavar="DIR", help="default: the spec's stem, beside it"
    )


def _checked(options: Namespace) -> Report:
    report = SpecFile(options.spec).check(dict(options.overrides))
    if not getattr(options, "json", False):
        for warning in report.warnings:
            print(warning.render(report.sources), end="\n\n", file=sys.stderr)
    return report


def _check(options: Namespace) -> int:
    report = _checked(options)
    print(json.dumps(views.check_json(report), indent=1) if options.json else views.verdict(report))
    return 0


def _explain(options: Namespace) -> int:
    report = _checked(options)
    if options.json:
        print(json.dumps(views.explain_json(report), indent=1))
    else:
        print(views.explanation(report), views.verdict(report), sep="\n\n")
    return 0


def _compile(options: Namespace) -> int:
    report = _checked(options)
    folder = options.output or _default_folder(options.spec)
    write_package(package_files(report), folder)
    print(views.verdict(report), f"wrote {folder}", sep="\n")
    return 0


def _default_folder(spec: Path) -> Path:
    name = spec.stem
    if not name.isidentifier() or keyword.iskeyword(name):
        raise UsageError(f"Python cannot import a package called {name!r}; name one with -o")
    if name in {"torch", "triton", "numpy", "modspec", *sys.stdlib_module_names}:
        raise UsageError(f"a package called {name!r} would hide the real one; name one with -o")
    return spec.with_name(name)
