"""Elaborates a whole spec: its params, its inputs, its values and its model."""

import functools
from collections import ChainMap
from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import get_args

from modspec import ir, limits
from modspec.diagnostics import Diagnostic, Span, SpecError, UsageError, each_of, error, suggestion
from modspec.elaboration import parts
from modspec.elaboration.arithmetic import named
from modspec.elaboration.budget import Budget
from modspec.elaboration.builtins import BUILTINS
from modspec.elaboration.evaluation import Scope, define
from modspec.elaboration.labels import name_weights
from modspec.elaboration.names import check_names, is_constant, params_in_order, recursions
from modspec.elaboration.padding import with_masks
from modspec.elaboration.recursion import mark_copies
from modspec.elaboration.sharing import shared
from modspec.elaboration.values import Mention, Value, as_count, wrong_value
from modspec.resources import shipped_text
from modspec.shapes import Axis, Kind, TensorType
from modspec.syntax import tree
from modspec.syntax.parser import parse_expression, parse_spec


def elaborate(spec: tree.Spec, overrides: Mapping[str, str]) -> tuple[ir.Model, list[Diagnostic]]:
    """Return the model and any warnings. `overrides` gives params other values, as source text."""
    budget = Budget()
    provided: dict[str, Value | Mention] = dict(BUILTINS)
    for module in _prelude().every(tree.Module):
        provided[module.name.text] = define(module, Scope(provided, budget), in_prelude=True)
    diagnostics = check_names(spec, provided)
    if any(diagnostic.severity == "error" for diagnostic in diagnostics):
        raise SpecError(diagnostics)

    scope = Scope(ChainMap({}, provided), budget)
    params = _set_params(spec, overrides, scope)
    recursive = recursions(spec)
    for declared in spec.declarations:
        name = declared.name.text
        if isinstance(declared, tree.Module):
            scope.names[name] = define(declared, scope, recursive.get(name))
        elif isinstance(declared, tree.Shared):
            scope.names[name] = Mention(functools.partial(_shared, declared, scope))
        elif isinstance(declared, tree.Input | tree.Value):
            scope.names[name] = Mention(functools.partial(parts.read, name))

    inputs = each_of(spec.every(tree.Input), lambda each: (each.name.text, _type(each, scope)))
    (model,) = spec.every(tree.Model)
    equations: list[tree.Equation] = [*spec.every(tree.Value), model]
    *values, part = each_of(equations, lambda each: scope.part(each.body, f"`{each.name.text}`"))
    for declared, value in reversed(list(zip(equations, values, strict=False))):
        part = parts.let(declared.name.text, value, part, value.span)
    build = parts.Builder(budget, {name: (tensor,) for name, tensor in inputs})
    body = name_weights(build(part, (inputs[0][1],)))

    elaborated = ir.Model(
        name=model.name.text,
        span=model.name.span,
        params=tuple(params.items()),
        inputs=tuple(inputs),
        body=mark_copies(body),
    )
    masked, padding_warnings = with_masks(elaborated)
    return masked, [*diagnostics, *_unused_inputs(spec, body), *padding_warnings]


def _shared(declared: tree.Shared, scope: Scope, span: Span) -> parts.Part:
    name = declared.name.text
    return shared(name, scope.part(declared.body, f"`{name}`"), span)


def _unused_inputs(spec: tree.Spec, body: ir.Node) -> Iterator[Diagnostic]:
    read = {need.name for need in body.needs}
    for name, span in (each.name for each in spec.every(tree.Input)[1:]):
        if name not in read:
            fix = f"start a branch with it, as in `{name} >> …`, or remove it"
            yield Diagnostic("unused-input", f"`{name}` is never used", span, fix, (), "warning")


@functools.cache
def _prelude() -> tree.Spec:
    return parse_spec(shipped_text("grammar", "prelude.mod"))


def _set_params(
    spec: tree.Spec, overrides: Mapping[str, str], scope: Scope
) -> dict[str, bool | Fraction]:
    declared = [param.name.text for param in spec.every(tree.Param)]
    for name in overrides:
        if name not in declared:
            listed = f"it has {', '.join(declared) or 'none'}"
            raise UsageError(
                f"the spec has no param {name!r}; {suggestion(name, declared, listed)}"
            )

    values = {}
    for param in params_in_order(spec):
        name, given = param.name.text, scope.evaluate(param.body)
        if not isinstance(value := given.value, bool | Fraction):
            raise wrong_value(f"`{name}`", "a number or a boolean", given, "declare it a `module`")
        if name in overrides:
            value = _override(name, overrides[name], value)
        scope.names[name] = values[name] = value if isinstance(value, bool) else named(name, value)
    return {name: values[name] for name in declared}


def _override(name: str, text: str, default: bool | Fraction) -> bool | Fraction:
    expected = "`true` or `false`" if isinstance(default, bool) else "a number"
    problem = f"param `{name}` must be {expected}, not {text!r}"
    try:
        expression = parse_expression(text)
        value = Scope({}, Budget()).evaluate(expression).value if is_constant(expression) else None
    except SpecError as failure:
        raise UsageError(f"{problem}: {failure}") from None
    if not isinstance(value, bool if isinstance(default, bool) else Fraction):
        raise UsageError(problem)
    return value


def _type(declared: tree.Input, scope: Scope) -> TensorType:
    kind, span = declared.kind
    if kind not in (kinds := (*get_args(Kind), "documents")):
        fix = suggestion(kind, kinds, f"the types are {', '.join(f'`{each}`' for each in kinds)}")
        raise error("unknown-name", f"no type is called `{kind}`", span, fix)
    axes: list[Axis] = [
        axis.text
        if isinstance(axis, tree.Word)
        else as_count(scope.evaluate(axis), "an axis", 1, limits.AXIS_LENGTH)
        for axis in declared.axes
    ]
    if len(axes) > limits.AXES:
        raise error("too-large", f"an input has at most {limits.AXES} axes", span, "join some")
    if kind in ("float", "image") and not (
        axes and isinstance(axes[0 if kind == "image" else -1], int)
    ):
        place = "first" if kind == "image" else "last"
        message = f"the {place} axis of `{kind}[…]` holds the channels, and needs a known length"
        fix = "write `float[?time, 64]`, `image[3, 32, 32]`, or for pairs `float[?n, ?n, 1]`"
        raise error("shape", message, span, fix)
    if kind == "documents":
        if len(axes) != 1:
            message = "`documents[…]` numbers the positions of one axis"
            raise error("shape", message, span, "write `documents[?time]`")
        return TensorType(kind="mask", axes=tuple(axes), is_packed=True)
    return TensorType.model_validate({"kind": kind, "axes": tuple(axes)})
