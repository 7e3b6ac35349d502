"""Folds equal stages into a `Repeat`, and labels each part with its attribute's name."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from modspec.interop.torch_modules.expressions import Expression, Path, series
from modspec.python_names import ATTRIBUTES, snake_case
from modspec.syntax.parser import keywords

KEYWORDS = frozenset(keywords())
_LONGEST_PERIOD = 8
_LEAVES = re.compile(r"(weight|bias|running_mean)(_[ih]h_l\d+)?")


def identifier(text: str, otherwise: str) -> str:
    word = re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_")
    return word if word[:1].isalpha() else otherwise + word


def organise(body: Expression, within: str = "", taken: Iterable[str] = ()) -> Expression:
    """`within` is the path of the module that it is the body of, and `taken` are labels there."""
    for each in body.written():
        if each.call:
            each.path = _relative(each.call.path, within)
            each.parts = [organise(each.parts[0], each.call.path)]
        elif each.form == "primitive" and each.value and each.value.state:
            each.path = _attribute(each, within)
    body = _folded(body)
    _label(body, set(taken))
    return body


def _relative(path: str, within: str) -> Path:
    return tuple(path.removeprefix(f"{within}." if within else "").split("."))


def _attribute(primitive: Expression, within: str) -> Path:
    assert primitive.value is not None
    value = primitive.value
    name = next(iter(value.state.values())).name
    path = _relative(name, within) if name else ()
    path = path[:-1] if path and _LEAVES.fullmatch(path[-1]) else path
    if value.label in ("q", "k", "v"):
        return (*path[:-1], value.label)
    return (*path[:-1], f"{''.join(path[-1:]) or 'part'}_{value.label}_") if value.label else path


def _folded(x: Expression) -> Expression:
    if x.form != "call":
        x.parts = [_folded_part(part, x.form == "series") for part in x.parts]
    return series(_runs(x.parts)) if x.form == "series" and x.parts else series(_runs([x]))


def _folded_part(part: Expression, is_stage: bool) -> Expression:
    if not is_stage:
        return _folded(part)
    if part.form != "call":
        part.parts = list(map(_folded, part.parts))
    return part


def _runs(stages: list[Expression]) -> list[Expression]:
    """Take, at each place, the run of copies that covers the most stages."""
    outlines, folded, start = list(map(_outline, stages)), [], 0
    while start < len(stages):
        period, count = max(
            ((p, _copies(stages, outlines, start, p)) for p in range(1, _LONGEST_PERIOD + 1)),
            key=lambda run: run[0] * run[1] * (run[1] > 1),
        )
        if count > 1 or _is_lone_block(stages, start):
            period, count = (period, count) if count > 1 else (1, 1)
            starts = range(start, start + period * count, period)
            copies = [series(stages[each : each + period]) for each in starts]
            folded.append(_repeat(copies))
            start += period * count
        else:
            folded.append(stages[start])
            start += 1
    return folded


def _copies(
    stages: Sequence[Expression], outlines: Sequence[object], start: int, period: int
) -> int:
    first = stages[start : start + period]
    if len(first) < period or not _keeps_type(first) or not first[0].has_layers:
        return 0
    count = 1
    while outlines[start + count * period :][:period] == outlines[start : start + period]:
        count += 1
    # Two plain layers that happen to be alike are not a stack.
    is_block = (period == 1 and first[0].form == "call") or any(
        x.form == "sum" for each in first for x in each.walk()
    )
    return count if count > 2 or is_block else 1


def _keeps_type(stages: Sequence[Expression]) -> bool:
    typed = [each.types for each in stages if each.types]
    return bool(stages[-1].types and stages[0].types) and typed[0][0] == typed[-1][1]


def _is_lone_block(stages: Sequence[Expression], index: int) -> bool:
    """A list of one block is a `Repeat` too, so that its depth can change."""
    stage = stages[index]
    others = [each for each in stages if each is not stage and each.path[:-1] == stage.path[:-1]]
    is_listed = stage.form == "call" and stage.path[1:] and stage.path[-1] == "0"
    return bool(is_listed) and not others and _keeps_type([stage]) and stage.has_layers


def _outline(stage: Expression) -> object:
    """Equal for two stages that differ only in their weights, and in the numbers of their names."""
    return stage.types, [
        (
            each.form,
            len(each.parts),
            each.name,
            each.numbers,
            each.names,
            each.call and each.call.kind,
            _stem(each),
        )
        for each in stage.walk()
    ]


def _stem(x: Expression) -> Path:
    """Its path without indices. `block1` and `block2` count as `block`."""
    path = tuple(step for step in x.path if not step.isdecimal())
    return (*path[:-1], re.sub(r"_?\d+$", "", path[-1])) if path and x.call else path


def _repeat(copies: list[Expression]) -> Expression:
    members = [each for each in copies[0].written() if each.path]
    stems = {_stem(each) for each in members}
    for each in members:
        # A label that they all share goes to the `Repeat`.
        own = tuple(step for step in each.path if not step.isdecimal())
        each.path = own if len(stems) > 1 else ()
    path = stems.pop() if len(stems) == 1 else ()
    return Expression("repeat", copies, path=path or ("blocks",))


def _label(body: Expression, taken: set[str]) -> None:
    """With the last name of each path, and as many before it as tell it from the others."""
    members: list[Expression] = []
    waiting = [body]
    while waiting:
        each = waiting.pop(0)
        members += [each] * bool(each.path and each.has_layers)
        if each.form == "repeat":
            _label(each.parts[0], set())
        elif each.form == "experts":
            for part in each.parts:
                _label(part, set())
        elif each.form != "call":
            waiting[:0] = each.parts
    shortest = Counter(_name(each, short=True) for each in members)
    for each in members:
        stem = label = _name(each, short=shortest[_name(each, short=True)] == 1)
        number = 1
        while label in taken:
            label = f"{stem}_{(number := number + 1)}"
        taken.add(label)
        each.label = label


def _name(x: Expression, *, short: bool) -> str:
    names = [number for number, step in enumerate(x.path) if not step.isdecimal()]
    path = x.path[names[-1] if names and short else 0 :]
    kind = snake_case(x.call.kind.rpartition(".")[2]) if x.call else x.name.lower()
    label = identifier("_".join(path), identifier(kind, "layer"))
    return f"{label}_layer" if label in ATTRIBUTES or label in KEYWORDS else label
