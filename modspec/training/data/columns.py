"""Standardises a table's numbers, and numbers its categories."""

from collections.abc import Sequence

import polars as pl
import torch
from torch import Tensor

from modspec.diagnostics import UsageError
from modspec.training.data.encodings import Column
from modspec.training.data.numbers import Numbers
from modspec.training.data.spreadsheets import Sheet

_MOST_CATEGORIES = 1000
UNKNOWN = -1


class Columns:
    def __init__(self, sheet: Sheet, decimal: str | None) -> None:
        self.sheet, self.numbers = sheet, Numbers(sheet, decimal)
        for name, dtype in sheet.cells.schema.items():
            if dtype.is_nested() or dtype in (pl.Binary, pl.Object):
                raise UsageError(f"`{name}` holds {dtype}; leave it out with --ignore")

    def standardised(self, name: str, training: Tensor) -> Column:
        """The held-out rows have no say."""
        values = self.numbers.of(name).gather(training.numpy())
        mean, deviation = values.mean() or 0.0, values.std(0)
        is_constant = values.min() == values.max()
        return Column(name=name, mean=mean, deviation=1.0 if is_constant else deviation)  # type: ignore[arg-type]

    def categories(self, name: str, *, is_asked: bool) -> Column:
        labels = self.labels(name).drop_nulls()
        found = labels.unique().sort()
        if not is_asked and len(found) > min(_MOST_CATEGORIES, max(len(labels) // 2, 10)):
            raise UsageError(
                f"`{name}` has {len(found):,} different texts in {len(labels):,} rows, such as "
                f"{found[0]!r}; name it with --ignore or --categorical, or write dates as "
                "2024-12-31"
            )
        as_numbers = found.cast(pl.Float64, strict=False)
        ordered = found if as_numbers.has_nulls() else found.gather(as_numbers.arg_sort())
        return Column(name=name, categories=tuple(ordered))

    def labels(self, name: str) -> pl.Series:
        """The same text for a cell, whether a CSV file or a typed column holds it."""
        cells = self.sheet.cells[name]
        text = (cells.fill_nan(None) if cells.dtype.is_float() else cells).cast(pl.String)
        text = text.str.replace(r"^(-?\d+)[.,]0{1,2}$", "$1").str.normalize("NFC")
        return text.str.replace(r"(?i)^true$", "true").str.replace(r"(?i)^false$", "false")

    def encoded(self, column: Column) -> Tensor:
        """Standardised numbers, with NaN for a missing one, or else each category's number."""
        if column.categories is None:
            values = (self.numbers.of(column.name) - column.mean) / column.deviation
            return torch.from_numpy(values.cast(pl.Float32).to_numpy(writable=True))
        codes = self.labels(column.name).cast(pl.Enum(column.categories), strict=False)
        return torch.from_numpy(
            codes.to_physical().cast(pl.Int64).fill_null(UNKNOWN).to_numpy(writable=True)
        )


class Features:
    """A row's numbers in the table's order, and then a 0 or a 1 for each category."""

    def __init__(self, columns: Columns, features: Sequence[Column]) -> None:
        encoded = {column: columns.encoded(column) for column in features}
        numeric = [x for column, x in encoded.items() if column.categories is None]
        self.count, self.width = len(columns.sheet.cells), sum(each.width for each in features)
        self.missing = [
            column.name
            for column, x in encoded.items()
            if (x.isnan() if column.categories is None else x == UNKNOWN).any()
        ]
        self._numbers = torch.stack(numeric, 1).nan_to_num_(0.0) if numeric else None
        # One column past the end takes the 1 of an unknown category.
        places, start = [], len(numeric)
        for column, codes in encoded.items():
            if column.categories is not None:
                places.append((codes + start).where(codes != UNKNOWN, self.width))
                start += column.width
        self._places = torch.stack(places, 1) if places else None

    @property
    def tensors(self) -> list[Tensor]:
        return [each for each in (self._numbers, self._places) if each is not None]

    def __getitem__(self, rows: Tensor) -> Tensor:
        """Made as it is needed, since the whole can be far larger than the table."""
        if self._places is None:
            return self.tensors[0][rows]
        features = torch.zeros(len(rows), self.width + 1).scatter_(1, self._places[rows], 1.0)
        if self._numbers is not None:
            features[:, : self._numbers.shape[1]] = self._numbers[rows]
        return features[:, :-1]
