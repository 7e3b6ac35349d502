"""Recognises attention, fused or written out."""

import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from modspec.interop.torch_modules.context import Context
from modspec.interop.torch_modules.inputs import Input
from modspec.interop.torch_modules.operations import (
    CASTS,
    MOVEMENTS,
    Unmatched,
    arguments_of,
    name_of,
    operands_of,
    shape_of,
)
from modspec.interop.torch_modules.regions import run, sources_of
from modspec.interop.torch_modules.tracing import Trace
from modspec.interop.torch_modules.values import SCALE
from modspec.interop.torch_modules.views import View

_Arrange = Callable[[Tensor], Tensor]
_PRODUCTS = ("matmul", "bmm", "baddbmm", "einsum")
_HIDDEN = -9000.0  # A logit this low gives no weight in float32.
_FAR = (64.0, -64.0, 1e15)
_THRESHOLDS = frozenset({"tril", "triu", "lt", "le", "gt", "ge"})


def _same(x: Tensor) -> Tensor:
    return x


class Attention(NamedTuple):
    operands: list[Node]
    """q, k and v."""
    arrange: list[_Arrange]
    """Each to [..., time, channels], and then the result back."""
    scale: float
    added: Tensor
    """To the logits."""
    dropout: float
    mask: Input | None

    def view(self, context: Context) -> View:
        views, scale = list(map(context.view, self.operands)), self.scale
        for number, (value, *_) in enumerate(views[:2]):
            if value.name == SCALE and value.arguments["factor"] > 0:
                scale *= value.arguments["factor"]
                views[number] = views[number]._replace(value=value.inputs[0])
        q, k, v = (
            sequences(context, x.moved(f)) for x, f in zip(views, self.arrange, strict=False)
        )
        if q.value.type.has_heads:  # One head of k or v needs no bond, but for this.
            k, v = (
                x if x.value.type.has_heads else x.of(context.apply("Heads", x.value, n=1))
                for x in (k, v)
            )
        scale, values = scale * q.value.type.channels, [q.value, k.value, v.value]
        settings: dict[str, Any] = _window(self.added) | ({"mask": self.mask} if self.mask else {})
        value = context.apply("Attend", *values, scale=scale, dropout=self.dropout, **settings)

        numbers = _numbers(q)
        for other in (k, v):
            group = math.prod(q.value.shape[:-2]) // math.prod(other.value.shape[:-2])
            own = _numbers(other)
            own = own.repeat_interleave(numbers.shape[-1] // own.shape[-1], -1)
            if not (numbers // max(group, 1) == own).all():
                raise Unmatched("its heads of q meet those of k and v in an unusual order")
        entries = value.numbered().flatten(0, -3)[numbers]
        return View(value, self.arrange[3](entries), context.scope)


def _numbers(view: View) -> Tensor:
    """Which of its value's sequences each one is."""
    return view.entries[..., 0, 0] // math.prod(view.value.shape[-2:])


def sequences(context: Context, view: View) -> View:
    def test(each: View) -> View | None:
        shape = each.value.shape
        if (
            each.value.type.kind != "float"
            or len(shape) < 3
            or shape[-2:] != each.entries.shape[-2:]
        ):
            return None
        first = each.entries[..., :1, :1]
        is_whole = (each.entries - first == each.value.numbered().flatten(0, -3)[0]).all()
        return each if is_whole else None

    return context.regrouper.until(view, test, "attention runs along its time")


def _window(added: Tensor) -> dict[str, Any]:
    visible = added > _HIDDEN
    if added[visible].any():
        raise Unmatched("it adds a bias of its own to the logits")
    visible = visible.flatten(0, -3) if visible.dim() > 2 else visible[None]
    if visible.all():
        return {}
    queries, keys = visible.shape[1:]
    apart = torch.arange(queries)[:, None] - torch.arange(keys)
    causal, reach = bool(apart[visible[0]].min() >= 0), int(apart[visible[0]].abs().max()) + 1
    if (
        queries != keys
        or (visible != ((apart.abs() < reach) & (apart >= 0 if causal else True))).any()
    ):
        raise Unmatched("its mask is not causal, a window, or of padding")
    return {"causal": causal, "window": reach if reach < keys else 0}


def _check_for_longer_window(trace: Trace, masks: list[Node], length: int) -> None:
    """A window as long as the example hides nothing in it, so look at how the mask is made."""
    seen, pending = set(masks), list(masks)
    for node in pending:
        pending += (
            fresh := [x for x in operands_of(node) if trace.is_constant(x) and x not in seen]
        )
        seen.update(fresh)
        value, spans = node.meta.get("val"), []
        if not isinstance(value, Tensor):
            continue
        if not node.all_input_nodes and value.dim() > 1 and value.shape[-2] == value.shape[-1]:
            # A mask for the longest sequence, of which the example takes a corner.
            whole = trace.constant(node).flatten(0, -2)
            spans = [int((whole[-1] == whole[-1, -1]).sum()) % whole.shape[-1]]
        elif name_of(node) in _THRESHOLDS or name_of(node) in ("add", "sub", "floor_divide", "div"):
            is_of_positions = name_of(node) in _THRESHOLDS or not value.is_floating_point()
            spans = [abs(x) for x in node.args if is_of_positions and isinstance(x, int | float)]
        if (span := max(spans, default=0)) > length:
            raise Unmatched(
                f"its mask seems to have a window of {span:g} positions, which an example of "
                f"{length} cannot show; give a longer example"
            )


def attention_at(trace: Trace, node: Node) -> Attention | None:
    if name_of(node) == "scaled_dot_product_attention":
        return _fused(trace, node)
    if name_of(node) not in _PRODUCTS or not (mixing := _Product.of(trace, node)):
        return None
    if name_of(_before_copies(mixing.right)[0]) == "softmax":
        mixing = mixing.transposed()
    weights, dropout = _before_copies(mixing.left)
    if name_of(weights) != "softmax" or arguments_of(weights)["dim"] not in (
        -1,
        len(shape_of(weights)) - 1,
    ):
        return None
    logits = operands_of(weights)[0]
    for source, nodes in [(logits, []), *sources_of(trace, logits)]:
        if name_of(source) in _PRODUCTS and (scoring := _Product.of(trace, source)):
            return _written_out(trace, scoring, mixing, [source, *nodes], dropout)
    return None


def _before_copies(node: Node) -> tuple[Node, float]:
    """And the rate of any dropout on the way."""
    dropout = 0.0
    while name_of(node) in MOVEMENTS | CASTS | {"dropout"}:
        if name_of(node) == "dropout" and node.args[2]:
            dropout = arguments_of(node)["p"]
        node = operands_of(node)[0]
    return node, dropout


def _fused(trace: Trace, node: Node) -> Attention:
    given = arguments_of(node)
    q, k, v, mask = (given[name] for name in ("query", "key", "value", "attn_mask"))
    if not trace.is_constant(mask):
        raise Unmatched("it adds a learned bias to the logits")
    added = torch.zeros(shape_of(q)[-2], shape_of(k)[-2])
    if given["is_causal"]:
        added = torch.full_like(added, -math.inf).triu(1)
    if mask is not None:
        _check_for_longer_window(trace, [mask], added.shape[-1])
        extra = trace.constant(mask)
        added = added + extra if extra.is_floating_point() else added.where(extra, -math.inf)
    scale = given["scale"] or shape_of(q)[-1] ** -0.5
    return Attention(
        [q, k, v], [_same] * 4, scale, added, given["dropout_p"], trace.masks.get(mask)
    )


class _Product(NamedTuple):
    """Of two activations, which arranged are [..., rows, inner] and [..., inner, columns]."""

    left: Node
    right: Node
    arrange_left: _Arrange = _same
    arrange_right: _Arrange = _same
    arrange_result: _Arrange = _same

    def transposed(self) -> "_Product":
        return _Product(
            self.right,
            self.left,
            lambda x: self.arrange_right(x).mT,
            lambda x: self.arrange_left(x).mT,
            lambda x: self.arrange_result(x.mT),
        )

    @staticmethod
    def of(trace: Trace, node: Node) -> "_Product | None":
        if name_of(node) != "einsum":
            left, right = node.args[-2:] if name_of(node) != "baddbmm" else node.args[1:3]
            is_active = left in trace.activations and right in trace.activations
            return _Product(left, right) if is_active else None  # type: ignore[arg-type]
        equation, operands = str(node.args[0]).replace(" ", ""), node.all_input_nodes
        found = re.fullmatch(r"([\w.]+),([\w.]+)->([\w.]+)", equation)
        if not found or len(operands) != 2 or not trace.activations.issuperset(operands):
            return None
        a, b, out = (re.findall(r"\.\.\.|\w", each) for each in found.groups())
        batch = "".join(letter for letter in out if letter in a and letter in b)
        rows, columns = ([x for x in own if x not in other] for own, other in ((a, b), (b, a)))
        inner = [letter for letter in a if letter not in out]
        if not len(rows) == len(columns) == len(inner) == 1:
            return None

        def permuted(before: str, after: str) -> _Arrange:
            return lambda x: torch.einsum(f"{before}->{after}", x)

        return _Product(
            operands[0],
            operands[1],
            permuted(found[1], batch + rows[0] + inner[0]),
            permuted(found[2], batch + inner[0] + columns[0]),
            permuted(batch + rows[0] + columns[0], found[3]),
        )


def _written_out(
    trace: Trace, scoring: _Product, mixing: _Product, nodes: list[Node], dropout: float
) -> Attention:
    """The logits are a multiple of q·k plus a constant, so a few values of q·k tell all."""
    q, k = scoring.left, scoring.right
    width = scoring.arrange_left(torch.empty(shape_of(q))).shape[-1]
    added, once, *far = (
        run(trace, nodes, {q: torch.full(shape_of(q), size / width), k: torch.ones(shape_of(k))})
        for size in (0.0, 1.0, *_FAR)
    )
    slopes = (once - added)[added > _HIDDEN]
    scale = float(slopes.mean())
    for size, logits in zip(_FAR, far, strict=True):
        expected = torch.full_like(slopes, size * scale)
        if not torch.allclose((logits - added)[added > _HIDDEN], expected, rtol=1e-4):
            raise Unmatched("its logits are capped, or are not a multiple of q·k")
    _check_for_longer_window(trace, nodes, added.shape[-1])
    masks = [trace.masks[x] for node in nodes for x in node.all_input_nodes if x in trace.masks]
    arrange = [
        scoring.arrange_left,
        lambda x: scoring.arrange_right(x).mT,
        mixing.arrange_right,
        mixing.arrange_result,
    ]
    return Attention([q, k, mixing.right], arrange, scale, added, dropout, next(iter(masks), None))
