"""Lays out boxes and wires. Data flows down: a figure is entered and left at its middle."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

_CHARACTER, _LINE = 6.7, 13
_GAP, _PADDING = 10, 8


class Box(NamedTuple):
    x: float
    y: float
    width: float
    height: float
    style: str


class Text(NamedTuple):
    x: float
    y: float
    text: str
    style: str


class Wire(NamedTuple):
    x: float
    y: float
    right: float
    down: float


Mark = Box | Text | Wire


@dataclass(frozen=True)
class Figure:
    """Its marks are placed from the middle of its top edge."""

    width: float
    height: float
    marks: Sequence[Mark] = ()
    inner: Sequence[tuple[float, float, "Figure"]] = ()
    is_fed: bool = True
    """False if it starts from a named value, so that no wire should lead to it."""

    def placed(self, x: float, y: float) -> Iterator[Mark]:
        yield from (mark._replace(x=mark.x + x, y=mark.y + y) for mark in self.marks)
        for right, down, figure in self.inner:
            yield from figure.placed(x + right, y + down)


WIRE = Figure(2 * _PADDING, 0)


def box(title: str, detail: str, style: str, *, is_fed: bool = True) -> Figure:
    lines = [(title, "title"), *[(detail, "detail")] * bool(detail)]
    width = _CHARACTER * max(len(title), 0.9 * len(detail)) + 2 * _PADDING
    height = _LINE * len(lines) + 6
    texts = (Text(0, _LINE * (row + 1), *line) for row, line in enumerate(lines))
    return Figure(width, height, [Box(-width / 2, 0, width, height, style), *texts], (), is_fed)


def column(figures: Sequence[Figure]) -> Figure:
    shown = [figure for figure in figures if figure.height]
    marks, inner, y = [], [], 0.0
    for figure in shown:
        if y:
            marks += [Wire(0, y, 0, _GAP)] * figure.is_fed
            y += _GAP
        inner.append((0.0, y, figure))
        y += figure.height
    return Figure(max(f.width for f in shown), y, marks, inner, shown[0].is_fed) if shown else WIRE


def row(figures: Sequence[Figure], *, leaving: int | None = None) -> Figure:
    """Branches between two bars. With `leaving`, only that branch is joined to the lower one."""
    width = sum(figure.width + _GAP for figure in figures) - _GAP
    height = max(figure.height for figure in figures) + 2 * _GAP
    marks, inner, left = [], [], -width / 2
    for number, figure in enumerate(figures):
        x, bottom = left + figure.width / 2, _GAP + figure.height
        if figure.is_fed:
            marks += [Wire(0, 0, x, 0), Wire(x, 0, 0, _GAP)]
        if leaving in (None, number):
            marks += [Wire(x, bottom, 0, height - bottom), Wire(0, height, x, 0)]
        inner.append((x, _GAP, figure))
        left += figure.width + _GAP
    return Figure(width, height, marks, inner, any(figure.is_fed for figure in figures))


def frame(caption: str, figure: Figure, style: str) -> Figure:
    # The caption keeps to the left of the wire that comes in.
    width = max(figure.width + 2 * _PADDING, 2 * (_CHARACTER * len(caption) + _PADDING + 6))
    top = _LINE + _PADDING
    height = top + figure.height + _PADDING
    marks: list[Mark] = [
        Box(-width / 2, 0, width, height, style),
        Text(_PADDING - width / 2, _LINE + 1, caption, "caption"),
        Wire(0, height - _PADDING, 0, _PADDING),
        *[Wire(0, 0, 0, top)] * figure.is_fed,
    ]
    return Figure(width, height, marks, [(0, top, figure)], figure.is_fed)
