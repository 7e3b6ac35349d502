"""Reads a table's columns as numbers, however its locale writes them."""

import polars as pl

from modspec.diagnostics import UsageError
from modspec.training.data.spreadsheets import Sheet

_MISSING = ["na", "n/a", "#n/a", "nan", "null", "none", "-", "–", "—", "?"]
_DECORATION = r"[\s'’\p{Sc}%]"
_DAY = 24 * 60 * 60 * 10**6


class Numbers:
    def __init__(self, sheet: Sheet, decimal: str | None) -> None:
        if decimal not in (None, ".", ","):
            raise UsageError(f"the decimal mark is '.' or ','; got {decimal!r}")
        self._sheet, self._decimal = sheet, decimal
        self._readings: dict[str, dict[str, pl.Series]] = {}

    def is_numeric(self, column: str) -> bool:
        """Whether most of it is. A stray word in it is then a fault, and not a category."""
        cells = self._sheet.cells[column]
        if cells.dtype != pl.String:
            return cells.dtype.is_numeric() or cells.dtype.is_temporal()
        read = max(each.count() for each in self._by_mark(column).values())
        return 2 * read > self._is_filled(column).sum()

    def of(self, column: str) -> pl.Series:
        """As float64, with nulls for missing values. Dates and times are in days."""
        sheet, cells = self._sheet, self._sheet.cells[column]
        if cells.dtype == pl.String:
            values = self._parsed(column)
        elif cells.dtype in (pl.Date, pl.Datetime):
            values = cells.dt.epoch() / _DAY
        else:
            values = cells.to_physical().cast(pl.Float64).fill_nan(None)
        if (is_vast := values.abs() > 1e150).any():
            raise UsageError(f"{sheet.place(column, is_vast)}, which is too large to train on")
        return values

    def _is_filled(self, column: str) -> pl.Series:
        return ~self._sheet.cells[column].str.to_lowercase().is_in(_MISSING).fill_null(True)

    def _parsed(self, column: str) -> pl.Series:
        readings, filled = self._by_mark(column), self._is_filled(column)
        mark = self._decimal or max(readings, key=lambda mark: readings[mark].count())
        point, comma = readings["."], readings[","]
        if not self._decimal and point.count() == comma.count() and not point.equals(comma):
            mark = self._usual_mark() or self._refuse_to_guess(column, point.ne_missing(comma))
        if (is_stray := filled & readings[mark].is_null()).any():
            raise UsageError(
                f"{self._sheet.place(column, is_stray)}, in a column of numbers; correct it, or "
                "name the column with --categorical or --ignore"
            )
        return readings[mark]

    def _usual_mark(self) -> str | None:
        """The one that other columns call for, or else the separator does."""
        marks = set()
        for column in self._sheet.cells.select(pl.selectors.string()).columns:
            counts = {mark: each.count() for mark, each in self._by_mark(column).items()}
            if counts["."] != counts[","] and self.is_numeric(column):
                marks.add(max(counts, key=counts.__getitem__))
        if not marks and self._sheet.separator in (",", ""):
            return "."
        return marks.pop() if len(marks) == 1 else None

    def _refuse_to_guess(self, column: str, differs: pl.Series) -> str:
        place = self._sheet.place(column, differs)
        raise UsageError(f"{place}, which can be read in two ways; give the --decimal mark")

    def _by_mark(self, column: str) -> dict[str, pl.Series]:
        """The column with each decimal mark. What is not a number then is null."""
        if column not in self._readings:
            cells = self._sheet.cells[column]
            self._readings[column] = _readings(cells)
        return self._readings[column]


def _readings(cells: pl.Series) -> dict[str, pl.Series]:
    plain = cells.cast(pl.Float64, strict=False).fill_nan(None)
    if plain.null_count() == cells.null_count() and not cells.str.contains(".", literal=True).any():
        return {".": plain, ",": plain}
    if cells.str.contains(r"^\d{4}[-/]\d\d[-/]\d\d").any():
        stamps = cells.str.replace_many({"T": " ", "/": "-"}).str.replace(r"^(.{10})$", "$1 00:00")
        stamps = stamps.str.replace(r"^(.{16})$", "$1:00").str.strip_suffix("Z")
        days = stamps.str.to_datetime("%Y-%m-%d %H:%M:%S%.f", strict=False).dt.epoch() / _DAY
        return {".": days, ",": days}
    bare = cells.str.replace_all(_DECORATION, "").str.replace(
        r"^\((.*)\)$|^−(.*)|^(.*)-$", "-$1$2$3"
    )
    scale = 1 + 99 * cells.str.contains("%", literal=True).cast(pl.Float64)
    return {mark: _with_mark(bare, mark, group) / scale for mark, group in (".,", ",.")}


def _with_mark(cells: pl.Series, mark: str, group: str) -> pl.Series:
    grouped = rf"[1-9]\d{{0,2}}([{group}]\d\d)*([{group}]\d{{3}})+"
    number = rf"(?i)^[+-]?(({grouped}|\d*)([{mark}]\d*)?(e[+-]?\d+)?|inf|infinity)$"
    plain = cells.str.replace_all(group, "", literal=True).str.replace(mark, ".", literal=True)
    is_other = ~cells.str.contains(number).fill_null(False)
    return plain.cast(pl.Float64, strict=False).set(is_other, None)
