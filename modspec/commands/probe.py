"""`probe`. It imports torch only when it runs."""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from modspec.commands.experiment_options import (
    add_experiment_options,
    add_run_options,
    chosen_data,
    chosen_sizes,
)
from modspec.commands.options import Commands, add_command
from modspec.commands.views import place, table, to_json
from modspec.diagnostics import UsageError
from modspec.files import SpecFile, check_picture
from modspec.writing import write_file

if TYPE_CHECKING:
    from modspec.experiments.data import Data
    from modspec.experiments.probe.faults import Series
    from modspec.experiments.sizes import Size

_RANDOM_LENGTH = 8


def add_commands(commands: Commands) -> None:
    summary = "measure how a step's effect changes as the model grows"
    parser = add_command(commands, "probe", summary, _probe)
    add_experiment_options(parser, needs_data=False)
    parser.set_defaults(batch_size=4, context=16, held_out=16)
    add_run_options(parser, steps=10, seeds=3)
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument(
        "-o",
        dest="output",
        type=Path,
        metavar="PNG",
        help="default: STEM-probe.png, beside the spec",
    )


def _probe(options: Namespace) -> int:
    from modspec.experiments.devices import choose_device
    from modspec.experiments.execution import whole_length
    from modspec.experiments.probe.faults import all_series, faults
    from modspec.experiments.probe.plot import SIGNATURE, plot
    from modspec.experiments.probe.readings import Protocol, measure_all

    picture = options.output or options.spec.with_name(f"{options.spec.stem}-probe.png")
    if picture.suffix.lower() != ".png":
        raise UsageError(f"the plot is a PNG, so name it with .png; got {picture}")
    check_picture(picture, SIGNATURE)
    device = choose_device(options.device)
    data = chosen_data(options) if options.text or options.arrays or options.function else None
    sizes = chosen_sizes(options, data, [] if options.vary else _ladders(options, data))
    length = max(whole_length(size.report.model, _RANDOM_LENGTH) for size in sizes)
    protocol = Protocol(data, options.batch_size, length, options.steps, device)
    series = all_series(measure_all(sizes, protocol, options.seeds))
    found = list(faults(series))
    ladders = dict.fromkeys(tuple(size.varied) for size in sizes)
    rows = [[size for size in sizes if tuple(size.varied) == names] for names in ladders]
    write_file(picture, plot(rows, series, found))

    problems = [
        f"{place(each.first.span)}: the {each.first.quantity} of `{each.first.part}` {problem}"
        for each, problem in found
    ]
    if options.json:
        sizes = [size for row in rows for size in row]
        readings = [_series_json(each, sizes) for each in series]
        labels = [size.label for size in sizes]
        print(to_json({"sizes": labels, "readings": readings, "faults": problems}))
    else:
        print(*(_table(row, series) for row in rows), sep="\n\n")
        print("", *([f"fault at {each}" for each in problems] or ["no faults"]), sep="\n")
        print(f"wrote {picture}")
    return 1 if found else 0


def _ladders(options: Namespace, data: "Data | None") -> list[dict[str, str]]:
    from modspec.experiments.probe.ladders import ladders
    from modspec.experiments.sizes import params_from_data

    file, fixed = SpecFile(options.spec), dict(options.overrides)
    found = ladders(file, params_from_data(file, data) | fixed, fixed)
    return [{name: value} for name, values in found.items() for value in values]


def _series_json(series: "Series", sizes: Sequence["Size"]) -> dict[str, object]:
    readings = [series.readings.get(size) for size in sizes]
    return {
        "part": series.first.part,
        "line": series.first.span.line,
        "quantity": series.first.quantity,
        "measured": [each and each.measured for each in readings],
        "predicted": [each and each.planned for each in readings],
        "exponents": {
            param: {"exponent": fit.exponent, "error": fit.error}
            for param, fit in series.fits.items()
        },
    }


def _table(sizes: Sequence["Size"], series: Sequence["Series"]) -> str:
    rows = []
    for each in sorted(series, key=lambda each: each.first.quantity, reverse=True):
        if all(size in each.readings for size in sizes):
            readings = [each.readings[size] for size in sizes]
            fits = (each.fits.get(param) for param in sizes[0].varied)
            rows.append(
                (
                    each.first.quantity,
                    each.first.part,
                    *(f"{r.measured:.3g} / {r.planned:.3g}" for r in readings),
                    *(f"{fit.exponent:+.2f} ± {fit.error:.2f}" if fit else "-" for fit in fits),
                )
            )
    powers = (f"power of {param}" for param in sizes[0].varied)
    return table(("measured / planned", "part", *(s.label for s in sizes), *powers), rows, 2)
