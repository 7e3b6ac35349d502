"""Elaborates a whole spec: its params, its input and its model."""

import functools
from collections import ChainMap
from collections.abc import Mapping
from fractions import Fraction
from typing import get_args

from modspec import ir, limits
from modspec.diagnostics import Diagnostic, SpecError, UsageError, error, suggestion
from modspec.elaboration import parts
from modspec.elaboration.budget import Budget
from modspec.elaboration.builtins import BUILTINS
from modspec.elaboration.evaluation import Scope, define
from modspec.elaboration.labels import name_weights
from modspec.elaboration.names import check_names, is_constant
from modspec.elaboration.values import Value, as_count, wrong_value
from modspec.shapes import Axis, Kind, TensorType
from modspec.syntax import tree
from modspec.syntax.parser import grammar_file, parse_expression, parse_spec


def elaborate(spec: tree.Spec, overrides: Mapping[str, str]) -> tuple[ir.Model, list[Diagnostic]]:
    """Return the model and any warnings. `overrides` gives params other values, as source text."""
    budget = Budget()
    provided: dict[str, Value] = dict(BUILTINS)
    for module in _prelude().modules:
        provided[module.name.text] = define(module, Scope(provided, budget), in_prelude=True)
    diagnostics = check_names(spec, provided)
    if any(diagnostic.severity == "error" for diagnostic in diagnostics):
        raise SpecError(diagnostics)

    scope = Scope(ChainMap({}, provided), budget)
    params = _set_params(spec, overrides, scope)
    for module in spec.modules:
        scope.names[module.name.text] = define(module, scope)
    input, *_ = [_input_type(declared, scope) for declared in spec.inputs]
    (model,) = spec.models
    body = parts.build(scope.part(model.body, "a model"), (input,), budget)
    elaborated = ir.Model(
        name=model.name.text,
        span=model.name.span,
        params=tuple(params.items()),
        input_name=spec.inputs[0].name.text,
        input=input,
        body=name_weights(body),
    )
    return elaborated, diagnostics


@functools.cache
def _prelude() -> tree.Spec:
    return parse_spec(grammar_file("prelude.mod"))


def _set_params(
    spec: tree.Spec, overrides: Mapping[str, str], scope: Scope
) -> dict[str, bool | Fraction]:
    declared = [param.name.text for param in spec.params]
    for name in overrides:
        if name not in declared:
            listed = f"it has {', '.join(declared) or 'none'}"
            raise UsageError(
                f"the spec has no param {name!r}; {suggestion(name, declared, listed)}"
            )

    values = {}
    for (name, _), expression in spec.params:
        given = scope.evaluate(expression)
        if not isinstance(value := given.value, bool | Fraction):
            raise wrong_value(f"`{name}`", "a number or a boolean", given, "declare it a `module`")
        if name in overrides:
            value = _override(name, overrides[name], value)
        scope.names[name] = values[name] = value
    return values


def _override(name: str, text: str, default: bool | Fraction) -> bool | Fraction:
    expected = "`true` or `false`" if isinstance(default, bool) else "a number"
    problem = f"param `{name}` must be {expected}, not {text!r}"
    try:
        expression = parse_expression(text)
        value = Scope({}, Budget()).evaluate(expression).value if is_constant(expression) else None
    except SpecError as failure:
        raise UsageError(f"{problem}: {failure}") from None
    if not isinstance(value, type(default)):
        raise UsageError(problem)
    return value


def _input_type(declared: tree.Input, scope: Scope) -> TensorType:
    kind, span = declared.kind
    if kind not in get_args(Kind):
        fix = suggestion(kind, get_args(Kind), "the types are `float`, `image` and `index`")
        raise error("unknown-name", f"no type is called `{kind}`", span, fix)
    axes: list[Axis] = [
        axis.text
        if isinstance(axis, tree.Word)
        else as_count(scope.evaluate(axis), "an axis", 1, limits.AXIS_LENGTH)
        for axis in declared.axes
    ]
    if len(axes) > limits.AXES:
        raise error("too-large", f"an input has at most {limits.AXES} axes", span, "join some")
    if kind != "index" and not (axes and isinstance(axes[0 if kind == "image" else -1], int)):
        place = "first" if kind == "image" else "last"
        message = f"the {place} axis of `{kind}[…]` holds the channels, and needs a known length"
        raise error("shape", message, span, "write `float[?time, 64]` or `image[3, 32, 32]`")
    return TensorType.model_validate({"kind": kind, "axes": axes})
