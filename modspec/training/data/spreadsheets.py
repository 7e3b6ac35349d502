"""Reads a table's cells from a Parquet file, or from a CSV file as a spreadsheet saves it."""

import csv
import io
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl

from modspec.diagnostics import UsageError, suggestion

_SEPARATORS = ",;\t|"
_LINES_ABOVE_HEADER = 50
_TOTAL = r"(?i)^(grand )?(totals?|sum):?$"


class Sheet(NamedTuple):
    name: str
    cells: pl.DataFrame
    """Text is stripped, and an empty cell is null."""
    rows: pl.Series
    """The number that a spreadsheet would show for each."""
    separator: str = ""

    def place(self, column: str, is_at_fault: pl.Series) -> str:
        """Names the first cell that is at fault."""
        index = is_at_fault.arg_true()[0]
        value = self.cells[column][index]
        found = "is empty" if value is None else f"has {value!r}"
        return f"{self.name}, row {self.rows[index]}: `{column}` {found}"


def read_sheet(source: Any, wanted: Sequence[str]) -> Sheet:
    """`source` is a path or a data frame, which must have the `wanted` columns."""
    name, first_row, separator = "the table", 1, ""
    try:
        if not isinstance(source, Path):
            cells = pl.DataFrame(source)
        elif (name := str(source)).lower().endswith((".parquet", ".pq")):
            with source.open("rb") as file:
                cells = pl.read_parquet(file)
        else:
            cells, first_row, separator = _read_csv(source, wanted)
    except (pl.exceptions.PolarsError, csv.Error) as failure:
        raise UsageError(f"cannot read {name}: {str(failure).splitlines()[0]}") from None
    _require(wanted, cells.columns, name)
    cells = cells.with_columns(pl.selectors.by_dtype(pl.Categorical, pl.Enum).cast(pl.String))
    cells = cells.with_columns(pl.selectors.string().str.strip_chars().replace("", None))
    is_filled = cells.select(pl.any_horizontal(pl.all().is_not_null())).to_series()
    sheet = Sheet(name, cells.filter(is_filled), is_filled.arg_true() + first_row, separator)
    for column in sheet.cells.select(pl.selectors.string()):
        is_total = column.str.contains(_TOTAL).fill_null(False)
        if is_total.sum() == 1 and is_total[-1]:
            raise UsageError(f"{sheet.place(column.name, is_total)}; remove that row of totals")
    return sheet


def _read_csv(path: Path, wanted: Sequence[str]) -> tuple[pl.DataFrame, int, str]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text; save it as CSV UTF-8, or Parquet") from None
    separator, lines, names = _header(text, wanted, path)
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise UsageError(f"{path} has two columns called `{repeated[0]}`")
    body = "".join(text.split("\n", lines)[lines:])
    columns = {name or f"unnamed {number}": pl.String for number, name in enumerate(names)}
    try:
        cells = pl.read_csv(body.encode(), has_header=False, separator=separator, schema=columns)
        is_regular = not cells[:, -1].null_count()  # polars fills a short row up with nulls.
    except pl.exceptions.PolarsError:
        is_regular = False
    if not is_regular:
        cells = pl.DataFrame(_rows(body, separator, names, lines, path), columns, orient="row")
    # A column without a name is a spreadsheet's margin, or a data frame's index.
    named = [column for column, name in zip(columns, names, strict=True) if name]
    return cells.select(named), lines + 1, separator


def _reader(text: str, separator: str) -> Any:
    return csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)


def _header(text: str, wanted: Sequence[str], path: Path) -> tuple[str, int, list[str]]:
    """The header is the row that has the wanted names, which also tells the separator."""
    candidates = []
    for separator in _SEPARATORS:
        reader = _reader(text[: 2**22], separator)
        for row in itertools.islice(reader, _LINES_ABOVE_HEADER):
            candidates.append((separator, reader.line_num, _spelt(row, wanted)))

    def merit(candidate: tuple[str, int, list[str]]) -> tuple[int, int]:
        return len(set(wanted) & set(candidate[2])), sum(map(bool, candidate[2]))

    best = max(candidates or [(",", 0, [""])], key=merit)
    _require(wanted, best[2], path)
    return best


def _spelt(row: Sequence[str], wanted: Sequence[str]) -> list[str]:
    """A name that differs from a wanted one only in its case takes that one's."""
    names = [name.strip() for name in row]
    absent = {name.casefold(): name for name in wanted if name not in names}
    return [name if name in wanted else absent.get(name.casefold(), name) for name in names]


def _rows(body: str, separator: str, names: list[str], above: int, path: Path) -> list[list[str]]:
    rows, width = [], len(names)
    needed = max(number for number, name in enumerate(names, 1) if name)
    for number, row in enumerate(_reader(body, separator), above + 1):
        if any(map(str.strip, row)) and (len(row) < needed or any(map(str.strip, row[width:]))):
            raise UsageError(
                f"{path}, row {number}: it has {len(row)} cells, and the header {width}"
            )
        rows.append((row + [""] * width)[:width])
    return rows


def _require(wanted: Sequence[str], names: Sequence[str], origin: object) -> None:
    if missing := [name for name in wanted if name not in names]:
        has = f"it has {', '.join(map(repr, filter(None, names[:20]))) or 'none'}"
        raise UsageError(
            f"{origin} has no column `{missing[0]}`; {suggestion(missing[0], names, has)}"
        )
