"""Writes a graph as series and parallel, with a `let` wherever those are not enough."""

from collections.abc import Callable, Mapping, Sequence

from modspec.interop.torch_modules.expressions import Expression, Number, series
from modspec.interop.torch_modules.nesting import Item
from modspec.interop.torch_modules.values import DISPATCH, EXPERTS, OFFSET, SCALE, SUM, Value

Leaf = Callable[[Value], Expression]
Namer = Callable[[Value, Sequence[str]], str]
"""Gives a value a name that is not among those in use."""


class _Repeated(Exception):
    def __init__(self, value: Value) -> None:
        self.value = value


class Structure:
    """Of one module's body, or the model's."""

    def __init__(
        self,
        items: Sequence[Item],
        fed: Value,
        named: Mapping[Value, str],
        leaf: Leaf,
        namer: Namer,
    ) -> None:
        """The body is `fed` one value, and can name others."""
        self._items, self._fed = {item.output: item for item in items}, fed
        self._given, self._leaf, self._namer = named, leaf, namer

    def expression(self, outputs: Sequence[Value]) -> Expression:
        """A value that would be written twice is named, until there is none."""
        self._named, bound = dict(self._given), list[Value]()
        self._calls: dict[Value, Expression] = {}
        while True:
            self._seen: set[Value] = set()
            try:
                lets = [(x, series(self._chain(x, self._fed, is_defined=True))) for x in bound]
                body = series(self._joined(outputs, self._fed))
                break
            except _Repeated as repeated:
                self._named[repeated.value] = self._namer(repeated.value, [*self._named.values()])
                bound = sorted([*bound, repeated.value], key=lambda value: value.serial)
        for value, definition in reversed(lets):
            body = Expression("let", [definition, body], self._named[value])
        return body

    def _inputs(self, value: Value) -> list[Value]:
        return (
            []
            if value.name == "Parameter" and not self._items[value].call
            else self._items[value].inputs
        )

    def _leaves(self, values: Sequence[Value], source: Value) -> dict[Value, set[Value]]:
        """For these and all before them: the named values, or the source, that each comes from."""
        found, waiting = dict[Value, set[Value]](), list(values)
        while waiting:
            if (value := waiting.pop()) not in found:
                is_leaf = value is source or value in self._named or value is self._fed
                found[value] = {value} if is_leaf else set()
                waiting += [] if is_leaf else self._inputs(value)
        for value in sorted(found, key=lambda each: each.serial):
            if not found[value]:
                found[value] = set().union(*(found[x] for x in self._inputs(value)))
        return found

    def _chain(self, value: Value, source: Value, *, is_defined: bool = False) -> list[Expression]:
        """The stages that give `value` when they are fed `source`."""
        if value is source and not is_defined:
            return []
        if value in self._named and not is_defined:
            return [Expression("name", name=self._named[value])]
        if value is self._fed:
            if not is_defined:
                raise _Repeated(value)
            return []
        leaves = self._leaves(self._inputs(value), source)
        roots = set().union(*leaves.values())
        root = source if source in roots or not roots else max(roots, key=lambda x: x.serial)
        stages: list[Expression] = []
        while True:
            if value in self._seen:
                raise _Repeated(value)
            self._seen.add(value)
            fed = self._meeting(self._inputs(value), root, leaves)
            own = self._stages(self._items[value], fed)
            own[-1].types = fed.type, value.type
            stages[:0] = own
            if (value := fed) is root:
                # A name ignores what it is fed.
                start = (
                    []
                    if stages[0].form == "name" and not stages[0].value
                    else self._chain(root, source)
                )
                return _with_factors([*start, *stages])

    def _meeting(
        self, inputs: Sequence[Value], root: Value, leaves: Mapping[Value, set[Value]]
    ) -> Value:
        """The latest value that every way from the root to these passes through."""
        frontier = {x for x in inputs if root in leaves[x]}
        while len(frontier) > 1:
            frontier.remove(latest := max(frontier, key=lambda x: x.serial))
            frontier |= {x for x in self._inputs(latest) if root in leaves[x]}
        return frontier.pop() if frontier else root

    def _joined(self, values: Sequence[Value], source: Value) -> list[Expression]:
        if len(values) == 1:
            return self._chain(values[0], source)
        fed = self._meeting(values, source, self._leaves(values, source))
        branches = [series(self._chain(each, fed)) for each in values]
        return [*self._chain(fed, source), Expression("tuple", branches)]

    def _stages(self, item: Item, fed: Value) -> list[Expression]:
        value = item.output
        if item.call:
            first, *others = _main_first(item)
            if unnamed := [x for x in others if x not in self._named]:
                raise _Repeated(unnamed[0])
            call = self._call(item, first, others)
            call.names = [self._named[each] for each in others]
            return [*self._chain(first, fed), call]
        branches = [series(self._chain(each, fed)) for each in self._inputs(value)]
        if value.name in (SUM, "Multiply"):
            return [Expression("sum" if value.name == SUM else "product", branches)]
        if value.name == DISPATCH:
            return [Expression("series")]
        if value.name == EXPERTS:
            numbers = [Number(given, name) for name, given in value.arguments.items()]
            return [Expression("experts", branches, numbers=numbers)]
        if value.name == "Expand":
            return [Expression("broadcast", branches)]
        if value.name in (SCALE, OFFSET):
            form, (number,) = "scale" if value.name == SCALE else "offset", value.arguments.values()
            return [Expression(form, branches, numbers=[Number(float(number), "factor")])]
        if len(branches) > 1:
            return [Expression("tuple", branches), self._leaf(value)]
        return [*(part for x in branches for part in x.stages), self._leaf(value)]

    def _call(self, item: Item, first: Value, others: Sequence[Value]) -> Expression:
        names: list[str] = []
        for each in others:
            names.append(self._namer(each, names))
        named = dict(zip(others, names, strict=True))
        inner = Structure(item.items, first, named, self._leaf, self._namer)
        body = inner.expression([item.output])
        return Expression("call", [body], call=item.call, name=",".join(names))


def _main_first(item: Item) -> list[Value]:
    """A call is fed its stream, and is passed the rest by name."""
    output = item.output.type
    main = max(item.inputs, key=lambda x: (x.type == output, len(x.type.axes) == len(output.axes)))
    return [main, *(each for each in item.inputs if each is not main)]


def _with_factors(stages: Sequence[Expression]) -> list[Expression]:
    """`a >> 2 * Identity` becomes `2 * a`."""
    joined: list[Expression] = []
    for stage in stages:
        is_bare = stage.form in ("scale", "offset") and not stage.parts[0].stages
        if is_bare and joined and joined[-1].form != "tuple" and not _follows_tuple(joined):
            stage.parts = [before := joined.pop()]
            stage.types = before.types and stage.types and (before.types[0], stage.types[1])
        joined.append(stage)
    return joined


def _follows_tuple(stages: Sequence[Expression]) -> bool:
    return len(stages) > 1 and stages[-2].form == "tuple"
