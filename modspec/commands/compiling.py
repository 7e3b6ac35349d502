"""`check`, `explain`, `compile` and `graph`. None of them imports torch."""

import keyword
import sys
from argparse import Namespace
from pathlib import Path

from modspec.analysis.report import Report
from modspec.commands import views
from modspec.commands.explanation import Explanation
from modspec.commands.options import Commands, add_command, count
from modspec.diagnostics import UsageError
from modspec.driver import package_files
from modspec.files import SpecFile, check_picture, stale_files, write_package
from modspec.writing import write_file


def add_commands(commands: Commands) -> None:
    check = add_command(commands, "check", "say whether one rate holds as a spec grows", _check)
    explain = add_command(commands, "explain", "check, and list the parts and weights", _explain)
    explain.add_argument(
        "--length",
        type=count,
        default=128,
        metavar="N",
        help="of dynamic axes, for FLOPs (default: 128)",
    )
    explain.add_argument("--bounds", action="store_true", help="list the bounds, however large")
    for parser in (check, explain):
        parser.add_argument("--json", action="store_true", help="print JSON")
    compile = add_command(commands, "compile", "check, and write a Python package", _compile)
    compile.add_argument(
        "-o", dest="output", type=Path, metavar="DIR", help="default: the spec's stem, beside it"
    )
    compile.add_argument(
        "--check", action="store_true", help="write nothing; exit with 1 if the package is stale"
    )
    graph = add_command(commands, "graph", "draw the model as an SVG", _graph)
    graph.add_argument(
        "-o", dest="output", type=Path, metavar="SVG", help="default: STEM.svg, beside the spec"
    )


def checked(options: Namespace) -> Report:
    report = SpecFile(options.spec).check(dict(options.overrides))
    if not getattr(options, "json", False):
        views.print_diagnostics(report.warnings, report.sources)
    return report


def _check(options: Namespace) -> int:
    report = checked(options)
    print(views.to_json(views.check_json(report)) if options.json else views.verdict(report))
    return 0


def _explain(options: Namespace) -> int:
    report = checked(options)
    explanation = Explanation(report, options.length)
    if options.json:
        print(views.to_json(explanation.json()))
    else:
        print(explanation.text(every_bound=options.bounds))
    return 0


def _compile(options: Namespace) -> int:
    report = checked(options)
    folder = options.output or _default_folder(options.spec)
    if options.check:
        stale = stale_files(package_files(report), folder)
        print(f"{folder} is stale: {', '.join(stale)}" if stale else f"{folder} is up to date")
        return 1 if stale else 0
    write_package(package_files(report), folder)
    print(views.verdict(report), f"wrote {folder}", sep="\n")
    return 0


def _graph(options: Namespace) -> int:
    from modspec.drawing.svg import SIGNATURE, draw

    report, path = checked(options), options.output or options.spec.with_suffix(".svg")
    check_picture(path, SIGNATURE)
    write_file(path, draw(report.model).encode())
    print(f"wrote {path}")
    return 0


def _default_folder(spec: Path) -> Path:
    name = spec.stem
    if not name.isidentifier() or keyword.iskeyword(name):
        raise UsageError(f"Python cannot import a package called {name!r}; name one with -o")
    if name in {"torch", "triton", "numpy", "modspec", *sys.stdlib_module_names}:
        raise UsageError(f"a package called {name!r} would hide the real one; name one with -o")
    return spec.with_name(name)
