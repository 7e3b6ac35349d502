"""Tables: some columns are predicted from the others."""

import os
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl
import torch
from torch import Tensor

from modspec.diagnostics import UsageError
from modspec.training.data.batches import (
    Batch,
    Data,
    Interface,
    Request,
    extremes,
    fingerprint,
    split,
)
from modspec.training.data.columns import UNKNOWN, Columns, Features
from modspec.training.data.encodings import Column, TableEncoding, inherited
from modspec.training.data.fit import param_for
from modspec.training.data.spreadsheets import read_sheet

_FEW = 20


@dataclass(frozen=True)
class Table:
    """A CSV or Parquet file, or a data frame. A fixed random tenth of its rows is held out."""

    source: Any
    target: str | Sequence[str]
    """One column of classes, or any number of columns of numbers."""
    categorical: str | Sequence[str] = ()
    """Columns to take as categories, whatever they hold."""
    ignore: str | Sequence[str] = ()
    decimal: str | None = None
    """The decimal mark, for a file in which that is ambiguous."""

    def read(self, request: Request) -> Data:
        targets, categorical, ignored = map(_listed, (self.target, self.categorical, self.ignore))
        encoding = inherited(request.encoding, TableEncoding)
        if not targets or len({*targets, *ignored}) < len(targets) + len(set(ignored)):
            raise UsageError("name one or more target columns, each once and none of them ignored")
        if encoding and targets != (earlier := [column.name for column in encoding.targets]):
            raise UsageError(f"the start was trained to predict {', '.join(earlier)}")
        kept = [column.name for column in encoding.features] if encoding else []
        sheet = read_sheet(_located(self.source), [*targets, *categorical, *ignored, *kept])
        columns = Columns(sheet._replace(cells=sheet.cells.drop(ignored)), self.decimal)
        training, held_out = split(len(sheet.cells), sheet.name)
        encoding = encoding or _encoding(columns, targets, categorical, training, request.model())
        features, wanted = Features(columns, encoding.features), _targets(columns, encoding.targets)

        def batch(rows: Tensor) -> Batch:
            return Batch((features[rows],), (wanted[rows],))

        declared = request.model().input
        is_class = encoding.targets[0].categories is not None
        outputs = sum(column.width for column in encoding.targets)
        return Data(
            batches=lambda order: map(batch, order.among(training)),
            held_out=[batch(held_out[: request.most_held_out])],
            fingerprint=fingerprint([*features.tensors, wanted, encoding.model_dump_json()]),
            extremes=extremes(Batch((features[held_out[:1]],), (wanted,))),
            params={param_for(declared.axes[-1:] if declared else (), "features"): features.width}
            | dict.fromkeys(["outputs", "classes"][: 1 + is_class], outputs),
            encoding=encoding,
            notes=list(_notes(encoding, features)),
        )


def features_of(source: Any, encoding: TableEncoding, decimal: str | None = None) -> Features:
    """New rows, as a trained model takes them."""
    names = [column.name for column in encoding.features]
    sheet = read_sheet(_located(source), names)
    return Features(Columns(sheet._replace(cells=sheet.cells[names]), decimal), encoding.features)


def _notes(encoding: TableEncoding, features: Features) -> Iterator[str]:
    if gaps := ", ".join(f"`{name}`" for name in features.missing):
        yield f"a missing value in {gaps} counts as the column's mean, or as no category"
    for column in (*encoding.features, *encoding.targets):
        spellings: dict[str, str] = {}
        for category in column.categories or ():
            plain = unicodedata.normalize("NFKC", category).casefold().strip(" .,;*_\0")
            if (first := spellings.setdefault(plain, category)) != category:
                yield f"`{column.name}` has both {first!r} and {category!r}, as two categories"
                break


def _located(source: Any) -> Any:
    return Path(source) if isinstance(source, str | os.PathLike) else source


def _listed(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _encoding(
    columns: Columns, targets: list[str], categorical: list[str], training: Tensor, model: Interface
) -> TableEncoding:
    def column(name: str, is_asked: bool) -> Column:
        if not is_asked and columns.numbers.is_numeric(name):
            return columns.standardised(name, training)
        return columns.categories(name, is_asked=is_asked)

    cells = columns.sheet.cells
    names = [name for name in cells.columns if name not in targets and cells[name].count()]
    if not names:
        raise UsageError(f"{columns.sheet.name} has no column to predict from")
    has_classes = len(targets) == 1 and _are_classes(columns, targets[0], model)
    found = tuple(column(name, has_classes or name in categorical) for name in targets)
    if len(found) > 1 and (texts := [each.name for each in found if each.categories is not None]):
        raise UsageError(f"several targets must all be numbers, and `{texts[0]}` is not")
    return TableEncoding(
        features=tuple(column(name, name in categorical) for name in names), targets=found
    )


def _are_classes(columns: Columns, name: str, model: Interface) -> bool:
    """Whole numbers are, if they are few and the model has several outputs."""
    outputs = model.output.channels if model.output else _FEW
    if outputs == 1 or not columns.numbers.is_numeric(name):
        return False
    values = columns.numbers.of(name)
    return values.n_unique() <= max(outputs, _FEW) and bool((values == values.round()).all())


def _targets(columns: Columns, targets: Sequence[Column]) -> Tensor:
    encoded = [columns.encoded(column) for column in targets]
    for column, values in zip(targets, encoded, strict=True):
        is_missing = values.isnan() if column.categories is None else values == UNKNOWN
        if is_missing.any():
            place = columns.sheet.place(column.name, pl.Series(is_missing.numpy()))
            raise UsageError(f"{place}, which the model cannot predict; correct or remove the row")
        if column.categories is not None and column.width < 2:
            raise UsageError(f"`{column.name}` has only one class")
    return torch.stack(encoded, 1) if targets[0].categories is None else encoded[0]
