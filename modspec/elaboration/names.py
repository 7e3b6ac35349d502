"""Checks the names of a whole spec, used or not, before anything is evaluated."""

import graphlib
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from modspec.diagnostics import MOST_ERRORS, START, Diagnostic, Note, suggestion
from modspec.elaboration.values import MODIFIERS
from modspec.python_names import NOT_FOR_MODELS
from modspec.syntax import tree


class _Place(NamedTuple):
    """An expression, with what is known where it stands."""

    expression: tree.Expression
    local_names: frozenset[str] = frozenset()
    is_conditional: bool = False


def check_names(spec: tree.Spec, provided: Collection[str]) -> list[Diagnostic]:
    """A spec's own names hide the `provided` ones, so that new built-ins break no spec."""
    found = [
        *_model_and_input(spec),
        *_duplicates(each.name for each in spec.declarations if not isinstance(each, tree.Model)),
        *itertools.islice(_unknown_names(spec, provided), MOST_ERRORS),
    ]
    if not found:
        found += _recursion(spec)
    for module in spec.every(tree.Module):
        found += _duplicates(parameter.name for parameter in module.parameters)
        for (name, span), _ in module.parameters:
            if name in MODIFIERS:
                message = f"`{name}` is reserved as an argument of every call"
                found.append(Diagnostic("reserved-name", message, span, "rename the parameter"))
    for declaration in spec.declarations:
        for call, _, _ in _places(declaration):
            if isinstance(call, tree.Call):
                found += _argument_order(call)
    return sorted(found, key=lambda diagnostic: diagnostic.span)


def is_constant(expression: tree.Expression) -> bool:
    return not any(isinstance(each, tree.Reference) for each, _, _ in _walk(_Place(expression)))


def params_in_order(spec: tree.Spec) -> list[tree.Param]:
    """Each after those that it uses, which a used file's may not be as they stand."""
    params = {param.name.text: param for param in spec.every(tree.Param)}
    uses = {name: [each.name for each, _ in _free(param)] for name, param in params.items()}
    return [params[name] for name in graphlib.TopologicalSorter(uses).static_order()]


def recursions(spec: tree.Spec) -> dict[str, str]:
    """For each module that can call itself, the first name among those in its cycles."""
    calls = {m.name.text: {each.name for each, _ in _free(m)} for m in spec.every(tree.Module)}
    reachable = {}
    # Every cycle passes through an `if`, so only what those modules reach can be in one.
    pending = [
        module.name.text
        for module in spec.every(tree.Module)
        if any(place.is_conditional and each.name in calls for each, place in _free(module))
    ]
    while pending:
        if (name := pending.pop()) not in reachable:
            reachable[name] = reached = _reachable(name, calls)
            pending += reached if name in reached else ()
    return {
        name: min(other for other in reached if name in reachable[other])
        for name, reached in reachable.items()
        if name in reached
    }


def _reachable(start: str, calls: Mapping[str, set[str]]) -> set[str]:
    reached, frontier = set[str](), {start}
    while frontier:
        frontier = {each for name in frontier for each in calls[name] if each in calls} - reached
        reached |= frontier
    return reached


def _model_and_input(spec: tree.Spec) -> Iterator[Diagnostic]:
    models = [model.name for model in spec.every(tree.Model)]
    if not models:
        yield Diagnostic("missing", "the spec has no model", START, "add `model Net = Linear(10)`")
    if not spec.every(tree.Input):
        span = models[0].span if models else START
        yield Diagnostic("missing", "the spec has no input", span, "add `input x: float[784]`")
    for extra in models[1:]:
        first = Note(models[0].span, "the first is here")
        fix = "declare this one with `module`, or move it to a file of its own"
        yield Diagnostic("duplicate", "a spec has one model", extra.span, fix, (first,))
    for name, span in models:
        if name in NOT_FOR_MODELS:
            message = f"the model cannot be called `{name}`: its Python code needs that name"
            yield Diagnostic("reserved-name", message, span, "choose another, such as `Net`")


def _duplicates(words: Iterable[tree.Word]) -> Iterator[Diagnostic]:
    seen: dict[str, tree.Word] = {}
    for word in words:
        if (first := seen.setdefault(word.text, word)) is not word:
            notes = (Note(first.span, "the first is here"),)
            message = f"`{word.text}` is named twice"
            yield Diagnostic("duplicate", message, word.span, "rename or remove one", notes)


def _argument_order(call: tree.Call) -> Iterator[Diagnostic]:
    yield from _duplicates(name for name, _ in call.arguments if name)
    for before, after in itertools.pairwise(call.arguments):
        if before.name and not after.name:
            message = "an argument without a name follows one with a name"
            yield Diagnostic("arguments", message, after.value.span, "move it to the front")


def _walk(start: _Place) -> Iterator[_Place]:
    pending = [start]
    while pending:
        yield (place := pending.pop())
        expression, names, is_conditional = place
        first, later = place, place
        if isinstance(expression, tree.Binding):
            later = _Place(expression, names | {expression.name.text}, is_conditional)
        elif isinstance(expression, tree.Conditional):
            later = _Place(expression, names, is_conditional=True)
        for index, child in reversed(list(enumerate(expression.children))):
            pending.append((later if index else first)._replace(expression=child))


def _places(declaration: tree.Declaration) -> Iterator[_Place]:
    names = frozenset[str]()
    if isinstance(declaration, tree.Input):
        for axis in declaration.axes:
            yield from _walk(_Place(axis)) if isinstance(axis, tree.Expression) else ()
    if isinstance(declaration, tree.Module):
        for name, default in declaration.parameters:
            yield from _walk(_Place(default, names)) if default else ()
            names |= {name.text}
    if isinstance(declaration, tree.Equation):
        yield from _walk(_Place(declaration.body, names))


def _free(declaration: tree.Declaration) -> Iterator[tuple[tree.Reference, _Place]]:
    """The mentions of names from outside a declaration."""
    for place in _places(declaration):
        reference = place.expression
        if isinstance(reference, tree.Reference) and reference.name not in place.local_names:
            yield reference, place


def _unknown_names(spec: tree.Spec, provided: Collection[str]) -> Iterator[Diagnostic]:
    params = {param.name.text: param.name.span for param in reversed(spec.every(tree.Param))}
    declared = (each.name.text for each in spec.declarations if not isinstance(each, tree.Model))
    known = {*provided, *declared}
    for owner in spec.declarations:
        for reference, place in _free(owner):
            name, span, own = reference.name, reference.span, owner.name.span
            if name not in known:
                nearby = sorted({*known, *place.local_names, "true", "false"})
                fix = suggestion(name, nearby, "declare it as a param or a module")
                yield Diagnostic("unknown-name", f"nothing is called `{name}`", span, fix)
            elif isinstance(owner, tree.Param) and (
                name not in params or (params[name].file == own.file and params[name] >= own)
            ):
                message = f"a param can use only earlier params, and `{name}` is not one"
                yield Diagnostic("unknown-name", message, span, f"declare `param {name}` above it")


def _recursion(spec: tree.Spec) -> Iterator[Diagnostic]:
    """A module may call itself, but only in a branch of an `if`."""
    uses = {
        owner.name.text: {
            reference.name: reference
            for reference, place in _free(owner)
            if not (place.is_conditional and isinstance(owner, tree.Module))
        }
        for owner in spec.declarations
        if not isinstance(owner, tree.Model)
    }
    try:
        graphlib.TopologicalSorter(uses).prepare()
    except graphlib.CycleError as cycle:
        used, user = cycle.args[1][:2]
        fix = "use `Repeat`, end a module's recursion with `if`, or choose another name"
        message = f"`{used}` is defined in terms of itself"
        yield Diagnostic("recursion", message, uses[user][used].span, fix)
