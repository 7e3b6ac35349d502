"""Operations on each entry: functions, sums and products."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from modspec.interop.torch_modules.context import Context, rule
from modspec.interop.torch_modules.operations import Unmatched, arguments_of, name_of, shape_of
from modspec.interop.torch_modules.rules.layers import dense
from modspec.interop.torch_modules.tracing import Stored, is_in_order
from modspec.interop.torch_modules.values import OFFSET, SUM, Value
from modspec.interop.torch_modules.views import View

_FUNCTIONS = {
    name.lower(): name for name in ("ReLU", "SiLU", "Mish", "Tanh", "Sigmoid", "Abs", "Sin", "Exp")
}
_BORROWED: dict[str, tuple[str, list[float], dict[str, float]]] = {
    "relu6": ("relu6", [], {"lipschitz": 1.0}),
    "hardtanh": ("relu6", [0, 6], {"lipschitz": 1.0}),
    "hardswish": ("hardswish", [], {"lipschitz": 1.5, "gain": 1.0}),
    "hardsigmoid": ("hardsigmoid", [], {"lipschitz": 0.167, "offset": 0.5}),
    "softplus": ("softplus", [1, 20], {"lipschitz": 1.0, "offset": 0.694}),
    "log_sigmoid": ("logsigmoid", [], {"lipschitz": 1.0, "offset": 0.694}),
    "selu": ("selu", [], {"lipschitz": 1.76}),
}


@rule(*_FUNCTIONS, "gelu", "leaky_relu", "elu", "cos", "neg")
def function(context: Context, node: Node) -> View:
    given, view = arguments_of(node), context.view(node.args[0])
    match name_of(node):
        case "gelu":
            return context.pointwise(view, "GELU", tanh=given["approximate"] == "tanh")
        case "leaky_relu":
            return context.pointwise(view, "LeakyReLU", leak=given["negative_slope"])
        case "elu":
            if {given["alpha"], given["scale"], given["input_scale"]} != {1}:
                raise Unmatched("`ELU` has an alpha of 1")
            return context.pointwise(view, "ELU")
        case "cos":
            return context.pointwise(_offset(context, view, math.pi / 2), "Sin")
        case "neg":
            return context.scaled(view, -1)
    return context.pointwise(view, _FUNCTIONS[name_of(node)])


@rule(*_BORROWED)
def borrowed(context: Context, node: Node) -> View:
    """A function that the language lacks, but that torch has with these very settings."""
    name, settings, constants = _BORROWED[name_of(node)]
    if [*arguments_of(node).values()][1:] != settings:
        raise Unmatched("its settings are not the usual ones")
    path = f"torch.nn.functional.{name}"
    return context.pointwise(context.view(node.args[0]), "Custom", path=path, **constants)


@rule("glu")
def gated(context: Context, node: Node) -> View:
    view, axis = context.view(node.args[0]), arguments_of(node)["dim"]
    values, gates = (view._replace(entries=half) for half in view.entries.chunk(2, axis))
    return _product(context, context.selected(values), context.pointwise(gates, "Sigmoid"))


@rule("prelu")
def learned_leak(context: Context, node: Node) -> View:
    view, leaks = context.view(node.args[0]), context.trace.stored(node.args[1])
    leaks = leaks.at(leaks.numbers.view(-1, *[1] * (view.entries.dim() - 2)))
    below = context.pointwise(context.scaled(view, -1), "ReLU")
    leaked = context.scaled(with_stored(context, below, leaks, "Gain"), -1)
    return _sum(context, context.pointwise(view, "ReLU"), leaked)


@rule("dropout", "feature_dropout")
def dropout(context: Context, node: Node) -> View:
    given, view = arguments_of(node), context.view(node.args[0])
    if not (given["train"] and given["p"]):
        return view
    if name_of(node) != "dropout":
        raise Unmatched("`Dropout` drops single entries")
    return context.pointwise(view, "Dropout", p=given["p"])


@rule("square", "pow")
def square(context: Context, node: Node) -> View:
    if node.args[1:] not in ((), (2,)):
        raise Unmatched("it is a power other than a square")
    view = context.selected(context.view(node.args[0]))
    return view.of(context.apply("Multiply", view.value, view.value))


@rule("add", "sub", "rsub")
def add(context: Context, node: Node) -> View:
    alpha = arguments_of(node).get("alpha", 1)
    signs = {"add": (1, alpha), "sub": (1, -alpha), "rsub": (-alpha, 1)}[name_of(node)]
    terms = sorted(zip(node.args, signs, strict=False), key=lambda t: not _is_active(context, t[0]))
    (first, sign), (second, other_sign) = terms
    view = context.scaled(_expanded(context.view(first), node), sign)
    if (number := context.uniform(second)) is not None:
        return context.masked(_offset(context, view, other_sign * number), second)
    if _is_active(context, second) or (other_sign != 1 and not context.trace.is_constant(second)):
        return _sum(
            context, view, context.scaled(_expanded(context.view(second), node), other_sign)
        )
    stored = context.trace.stored(second)
    return with_stored(
        context,
        view,
        stored if other_sign == 1 else Stored(None, other_sign * stored.tensor),
        "Bias",
    )


@rule("mul", "div", "true_divide")
def multiply(context: Context, node: Node) -> View:
    trace, is_division = context.trace, name_of(node) != "mul"
    first, second = node.args[:2]
    if is_division and (not trace.is_constant(second) or node.kwargs.get("rounding_mode")):
        raise Unmatched("it divides by something that is not a constant")
    if not is_division and not _is_active(context, first):
        first, second = (
            (second, first)
            if first not in trace.weights or _is_active(context, second)
            else (first, second)
        )
    view = context.view(first)
    if (number := context.uniform(second)) is not None:
        scaled = context.scaled(view, 1 / number if is_division else number)
        return context.masked(_expanded(scaled, node), second)
    if _is_active(context, second):
        return _product(context, _expanded(view, node), _expanded(context.view(second), node))
    stored = Stored(None, 1 / trace.stored(second).tensor) if is_division else trace.stored(second)
    if view.entries.shape[-1] == 1 < stored.shape[-1:].numel() == stored.shape.numel():
        return dense(context, view, stored.at(stored.numbers.view(-1, 1)))  # An outer product.
    return with_stored(context, _expanded(view, node), stored, "Gain")


def _is_active(context: Context, argument: Any) -> bool:
    return isinstance(argument, Node) and argument in context.trace.activations


def _expanded(view: View, node: Node) -> View:
    return view.moved(lambda entries: entries.expand(shape_of(node)))


def _offset(context: Context, view: View, number: float) -> View:
    if not number:
        return view
    value = (view := context.selected(view)).value
    return view.of(Value(OFFSET, [value], value.type, context.scope, {"number": number}))


def _sum(context: Context, first: View, second: View) -> View:
    a, b = aligned(context, first, second)
    return a.of(Value(SUM, [a.value, b.value], a.value.type, context.scope))


def _product(context: Context, first: View, second: View) -> View:
    a, b = aligned(context, first, second)
    return a.of(context.apply("Multiply", a.value, b.value))


def aligned(context: Context, first: View, second: View) -> tuple[View, View]:
    """Two tensors of one shape, as two values of one type, by regrouping or broadcasting."""
    regroupings = context.regrouper.regroupings
    is_swapped = first.value.serial > second.value.serial
    # The later value gives way, which keeps a residual stream as it is.
    early, late = (second, first) if is_swapped else (first, second)
    for a in regroupings(early, most=2):
        for b in regroupings(late, most=2):
            if a.value.type == b.value.type and _agree(a.value, a.entries, b):
                pair = a, b
            elif wide := _broadcast(context, b, a):
                pair = a, wide
            elif wide := _broadcast(context, a, b):
                pair = wide, b
            else:
                continue
            a, b = pair[::-1] if is_swapped else pair
            entries = b.entries if a.value.is_uniform else a.entries
            return a._replace(entries=entries, mask=a.mask or b.mask), b
    raise Unmatched(f"no bond lines {first.value.type} up with {second.value.type} as it does")


def _agree(value: Value, entries: Tensor, view: View) -> bool:
    """What is the same for every example may be taken from any."""
    each = view.value.size // (
        view.value.shape[0] if value.is_uniform or view.value.is_uniform else 1
    )
    return (entries % each).equal(view.entries % each)


def _broadcast(context: Context, small: View, large: View) -> View | None:
    a, b = small.value, large.value
    if a.size >= b.size or a.type.channels not in (1, b.type.channels):
        return None
    try:
        value = context.apply("Expand", a, b)
    except Unmatched:
        return None
    ones = [1] * (len(b.shape) - len(a.shape))
    shape = (*a.shape, *ones) if b.type.kind == "image" else (a.shape[0], *ones, *a.shape[1:])
    sources = a.numbered().view(shape).expand(b.shape).take(large.entries)
    return large.of(value) if _agree(a, sources, small) else None


def with_stored(context: Context, view: View, stored: Stored, atom: str) -> View:
    """Add a weight or a constant, as a "Bias" does, or multiply by it as a "Gain" does."""
    is_sum, index = atom == "Bias", stored.numbers.expand(view.entries.shape)

    def test(each: View) -> View | None:
        x = each.value
        table = torch.full((x.size,), -1).put_(each.entries, index)
        if x.is_uniform:
            table = table.view(x.shape).amax(0).expand(x.shape)
        if not table.take(each.entries).equal(index):
            return None
        table = table.reshape(x.shape).movedim(x.type.channel_axis, -1)
        first = table.reshape(-1, x.type.channels)[0]
        if (table == first).all():
            if len(torch.unique(first)) < len(first):
                return None
            return each.of(_per_channel(context, x, stored.at(first), atom))
        if is_sum and x.type.kind == "float" and table.dim() == 3 and (table == table[0]).all():
            positions = _positions(context, x, stored, table[0])
            return each.of(Value(SUM, [x, positions], x.type, context.scope))
        return None

    if stored.shape.numel() > 1 or view.value.type.channels == 1:
        for each in context.regrouper.regroupings(view, most=1):
            if found := test(each):
                return found
    combine: Callable[[Context, View, View], View] = _sum if is_sum else _product
    return combine(context, view, context.parameter(stored).moved(lambda x: x.expand(index.shape)))


def _per_channel(context: Context, x: Value, stored: Stored, atom: str) -> Value:
    return context.apply(atom, x, state={"bias" if atom == "Bias" else "weight": stored})


def _positions(context: Context, x: Value, stored: Stored, rows: Tensor) -> Value:
    """With all the rows of the table that these are the first of."""
    width = x.type.channels
    if is_in_order(rows) and stored.whole.numel() % width == 0:
        rows = torch.arange(stored.whole.numel()).view(-1, width)
    # Beside the `Embed`, where there is one, as it is usually written.
    fed = x.inputs[0] if x.name == "Embed" else x
    state = {"weight": stored.at(rows)}
    return context.apply("Positions", fed, state=state, count=len(rows), width=width)
