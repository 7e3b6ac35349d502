"""What `probe` has read, as text and as JSON."""

from collections.abc import Sequence
from typing import Any

from modspec.reports.formats import place, table
from modspec.training.sizes import Trainable
from modspec.verification.probe.faults import Fault, Series

Rows = Sequence[Sequence[Trainable]]


def by_ladder(sizes: Sequence[Trainable]) -> Rows:
    """The sizes that vary the same params, together."""
    ladders = dict.fromkeys(tuple(size.varied) for size in sizes)
    return [[size for size in sizes if tuple(size.varied) == names] for names in ladders]


def probe_text(rows: Rows, series: Sequence[Series], faults: Sequence[Fault]) -> str:
    problems = (
        "\n".join(
            f"fault{' at' if each.series.first.span else ':'} {_problem(each)}" for each in faults
        )
        or "no faults"
    )
    return "\n\n".join([*(_table(row, series) for row in rows), problems])


def probe_json(rows: Rows, series: Sequence[Series], faults: Sequence[Fault]) -> dict[str, Any]:
    sizes = [size for row in rows for size in row]
    return {
        "sizes": [size.label for size in sizes],
        "readings": [_series_json(each, sizes) for each in series],
        "faults": list(map(_problem, faults)),
    }


def _problem(fault: Fault) -> str:
    first = fault.series.first
    problem = f"the {first.quantity} of `{first.part}` {fault.problem}"
    return f"{place(first.span)}: {problem}" if first.span else problem


def _series_json(series: Series, sizes: Sequence[Trainable]) -> dict[str, object]:
    readings = [series.readings.get(size) for size in sizes]
    return {
        "part": series.first.part,
        "line": series.first.span and series.first.span.line,
        "quantity": series.first.quantity,
        "measured": [each and each.measured for each in readings],
        "predicted": [each and each.planned for each in readings],
        "exponents": {
            param: {"exponent": fit.exponent, "error": fit.error}
            for param, fit in series.fits.items()
        },
    }


def _table(sizes: Sequence[Trainable], series: Sequence[Series]) -> str:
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
