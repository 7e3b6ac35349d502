"""Checks the names of a whole spec, used or not, before anything is evaluated."""

import graphlib
import itertools
from collections.abc import Collection, Iterable, Iterator

from modspec.diagnostics import START, Diagnostic, Note, suggestion
from modspec.elaboration.values import MODIFIERS
from modspec.python_names import GLOBALS
from modspec.syntax import tree

_MOST_UNKNOWN_NAMES = 20


def check_names(spec: tree.Spec, provided: Collection[str]) -> list[Diagnostic]:
    """A spec's own names hide the `provided` ones, so that new built-ins break no spec."""
    found = [
        *_declarations(spec),
        *_duplicates([p.name for p in spec.params] + [m.name for m in spec.modules]),
        *_duplicates([each.name for each in spec.inputs]),
        *itertools.islice(_unknown_names(spec, provided), _MOST_UNKNOWN_NAMES),
        *_recursion(spec),
    ]
    for module in spec.modules:
        found += _duplicates([parameter.name for parameter in module.parameters])
        for (name, span), _ in module.parameters:
            if name in (*MODIFIERS, "bound"):
                message = f"`{name}` is reserved as an argument of every call"
                found.append(Diagnostic("reserved-name", message, span, "rename the parameter"))
    for _, expression, _ in _scoped_expressions(spec):
        for call in _walk(expression):
            if isinstance(call, tree.Call):
                found += _argument_order(call)
    return sorted(found, key=lambda diagnostic: diagnostic.span)


def is_constant(expression: tree.Expression) -> bool:
    return not any(isinstance(node, tree.Reference) for node in _walk(expression))


def _declarations(spec: tree.Spec) -> Iterator[Diagnostic]:
    if not spec.models:
        yield Diagnostic("missing", "the spec has no model", START, "add `model Net = Linear(10)`")
    if not spec.inputs:
        span = spec.models[0].name.span if spec.models else START
        yield Diagnostic("missing", "the spec has no input", span, "add `input x: float[784]`")
    for extra in spec.models[1:]:
        first = Note(spec.models[0].name.span, "the first is here")
        fix = "declare this one with `module`, or move it to a file of its own"
        yield Diagnostic("duplicate", "a spec has one model", extra.name.span, fix, (first,))
    for (name, span), _ in spec.models:
        if name in GLOBALS:
            message = f"the model cannot be called `{name}`: its Python code needs that name"
            yield Diagnostic("reserved-name", message, span, "choose another, such as `Net`")
    for unused in spec.inputs[1:]:
        message = f"`{unused.name.text}` is never used: the model is fed the first input"
        yield Diagnostic("unused-input", message, unused.name.span, "remove it", (), "warning")


def _duplicates(words: Iterable[tree.Word]) -> Iterator[Diagnostic]:
    seen: dict[str, tree.Word] = {}
    for word in sorted(words, key=lambda word: word.span):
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


def _walk(expression: tree.Expression) -> Iterator[tree.Expression]:
    pending = [expression]
    while pending:
        yield (current := pending.pop())
        pending += reversed(current.children)


def _scoped_expressions(
    spec: tree.Spec,
) -> Iterator[tuple[tree.Module | tree.Param | None, tree.Expression, set[str]]]:
    """Each top-level expression, with its owner and the module parameters that it can see."""
    for param in spec.params:
        yield param, param.value, set()
    for input in spec.inputs:
        yield from ((None, axis, set()) for axis in input.axes if isinstance(axis, tree.Expression))
    for module in spec.modules:
        visible: set[str] = set()
        for name, default in module.parameters:
            if default:
                yield module, default, visible
            visible.add(name.text)
        yield module, module.body, visible
    yield from ((None, model.body, set()) for model in spec.models)


def _free_references(
    spec: tree.Spec,
) -> Iterator[tuple[tree.Module | tree.Param | None, tree.Reference]]:
    for owner, expression, parameters in _scoped_expressions(spec):
        for node in _walk(expression):
            if isinstance(node, tree.Reference) and node.name not in parameters:
                yield owner, node


def _unknown_names(spec: tree.Spec, provided: Collection[str]) -> Iterator[Diagnostic]:
    params = {param.name.text: param.name.span for param in reversed(spec.params)}
    known = {*provided, *params, *(module.name.text for module in spec.modules)}
    for owner, reference in _free_references(spec):
        name, span = reference.name, reference.span
        if name not in known:
            nearby = [*known, "true", "false"]
            if isinstance(owner, tree.Module):
                nearby += [parameter.name.text for parameter in owner.parameters]
            fix = suggestion(name, sorted(set(nearby) - {name}), "declare it as a param or module")
            if any(name == input.name.text for input in spec.inputs):
                fix = "leave it out: the model is fed its first input without naming it"
            yield Diagnostic("unknown-name", f"no param or module is called `{name}`", span, fix)
        elif isinstance(owner, tree.Param) and not (
            name in params and params[name] < owner.name.span
        ):
            message = f"a param can use only earlier params, and `{name}` is not one"
            yield Diagnostic("unknown-name", message, span, f"declare `param {name}` above it")


def _recursion(spec: tree.Spec) -> Iterator[Diagnostic]:
    uses: dict[str, dict[str, tree.Reference]] = {}
    for owner, reference in _free_references(spec):
        if isinstance(owner, tree.Module):
            uses.setdefault(owner.name.text, {}).setdefault(reference.name, reference)
    try:
        graphlib.TopologicalSorter(uses).prepare()
    except graphlib.CycleError as cycle:
        used, user = cycle.args[1][:2]
        fix = "use `Repeat`, or give the module a name of its own"
        message = f"`{used}` is defined in terms of itself"
        yield Diagnostic("recursion", message, uses[user][used].span, fix)
