"""Makes one spec module of the calls of a class, with arguments for the numbers that differ."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from modspec.elaboration.builtins import BUILTINS
from modspec.interop.torch_modules.expressions import (
    Expression,
    Number,
    Piece,
    arguments,
    finished,
    pieces,
)
from modspec.interop.torch_modules.folding import KEYWORDS, identifier
from modspec.interop.torch_modules.params import Params
from modspec.python_names import GLOBALS, unused

RESERVED = frozenset({*BUILTINS, "Residual", "Broadcast", "Split", *KEYWORDS})
_ARGUMENTS = {"width": "channels", "heads": "head_count", "depth": "copies", "vocab": "rows"}


class Modules:
    def __init__(self, body: Expression, params: Params, taken: Collection[str]) -> None:
        self._params, self._taken = params, {*taken, *params.names, *RESERVED}
        self._uses: dict[Expression, list[Piece]] = {}
        self.declarations: list[str] = []
        by_height = defaultdict[int, list[Expression]](list)
        _gather(body, by_height)
        for _, calls in sorted(by_height.items()):
            groups = defaultdict(list)
            for call in calls:
                text = self._pieces(call.parts[0])
                outline = tuple(
                    x._replace(value=None) if isinstance(x, Number) else x for x in text
                )
                groups[call.call and call.call.kind, call.name, outline].append((call, text))
            for group in groups.values():
                self._declare(*zip(*group, strict=True))

    def text(self, body: Expression) -> str:
        return finished("".join(map(self._written, self._pieces(body))))

    def _pieces(self, body: Expression) -> list[Piece]:
        return pieces(body, on_call=self._uses.__getitem__)

    def _written(self, piece: Piece, name: str | None = None) -> str:
        if isinstance(piece, str):
            return piece
        if name is None and piece.keyword and piece.value == piece.default:
            return ""
        return f"{piece.keyword} = " * bool(piece.keyword) + (name or self._params.text(piece))

    def _declare(self, calls: Sequence[Expression], texts: Sequence[list[Piece]]) -> None:
        assert calls[0].call is not None
        kind = identifier(calls[0].call.kind.rpartition(".")[2], "Module")
        stem = f"Affine{kind}" if "Norm" in kind and kind in BUILTINS else kind
        self._taken.add(name := unused(stem, self._taken, GLOBALS))
        values = list(filter(None, calls[0].name.split(",")))
        columns: dict[str, tuple[Number, ...]] = {}
        written = []
        for column in zip(*texts, strict=True):
            is_fixed = len(set(column)) == 1
            argument = None if is_fixed else self._argument(column, columns, values)
            written.append(self._written(column[0], argument))
        heading = finished("".join(map(str, arguments([*columns, *values]))))
        self.declarations.append(f"module {name}{heading} = {finished(''.join(written))}")
        for number, call in enumerate(calls):
            given = [Number(each[number].value, each[number].role) for each in columns.values()]
            self._uses[call] = [name, *arguments([*given, *call.names])]

    def _argument(
        self, column: tuple[Number, ...], columns: dict[str, tuple[Number, ...]], values: list[str]
    ) -> str:
        """An earlier argument, or a multiple of one, or else a new one."""
        role = column[0].role
        for name, earlier in columns.items():
            pairs = [(a.value, b.value) for a, b in zip(column, earlier, strict=True)]
            if earlier[0].role == role:
                if all(a == b for a, b in pairs):
                    return name
                multiple = pairs[0][0] // pairs[0][1] if role == "width" else 0
                if multiple and all(a == multiple * b for a, b in pairs):
                    return f"{multiple} * {name}"
        name = unused(_ARGUMENTS.get(role, role), [*columns, *values], self._taken)
        columns[name] = column
        return name


def _gather(body: Expression, by_height: dict[int, list[Expression]]) -> int:
    """Return how deep the calls in it go."""
    height = 0
    for each in body.written():
        if each.form == "call":
            own = 1 + _gather(each.parts[0], by_height)
            by_height[own].append(each)
            height = max(height, own)
    return height
