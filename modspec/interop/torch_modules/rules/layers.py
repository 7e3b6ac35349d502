"""Operations with a matrix, a kernel or a table."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from modspec.interop.torch_modules.context import Context, rule
from modspec.interop.torch_modules.operations import Unmatched, arguments_of, name_of, shape_of
from modspec.interop.torch_modules.tracing import Stored, is_in_order
from modspec.interop.torch_modules.values import Value
from modspec.interop.torch_modules.views import Rows, View, as_rows, whole


def _state(context: Context, weight: Stored, bias: Any) -> dict[str, Stored]:
    return {"weight": weight} | ({} if bias is None else {"bias": context.trace.stored(bias)})


def same_or_pair(setting: Any) -> Any:
    numbers = [setting] if isinstance(setting, int) else list(setting)
    return numbers[0] if len(set(numbers)) == 1 else tuple(numbers)


def dense(context: Context, view: View, weight: Stored, bias: Any = None) -> View:
    """A matrix along the last axis. The columns take up any shuffling of the channels."""

    def test(each: View) -> Rows | None:
        is_sequence = each.value.type.kind == "float" or each.entries.dim() == 4
        return as_rows(each) if is_sequence else None

    if len(weight.shape) != 2:
        raise Unmatched("its weight is not a matrix")
    rows = context.regrouper.until(view, test, "its channels are the axis used here")
    x, out = rows.view.value, weight.shape[0]
    if not rows.is_in_order:
        weight = weight.at(weight.numbers[:, rows.order.argsort()])
    sizes: dict[str, Any] = {"out": out, "bias": bias is not None}
    if x.type.kind == "image":
        weight, sizes["kernel"] = weight.at(weight.numbers[..., None, None]), 1
    name = "Conv2d" if x.type.kind == "image" else "Linear"
    return rows.of(context.apply(name, x, state=_state(context, weight, bias), **sizes))


@rule("linear")
def linear(context: Context, node: Node) -> View:
    given = arguments_of(node)
    return dense(
        context, context.view(given["input"]), context.trace.stored(given["weight"]), given["bias"]
    )


@rule("addmm")
def biased_product(context: Context, node: Node) -> View:
    bias, x, matrix = node.args
    weight = context.trace.stored(matrix)
    return dense(context, context.view(x), weight.at(weight.numbers.mT), bias)


@rule("matmul", "mm", "bmm")
def product(context: Context, node: Node) -> View:
    left, right = node.args
    if right not in context.trace.activations and len(shape_of(right)) == 2:  # type: ignore[arg-type]
        weight = context.trace.stored(right)
        return dense(context, context.view(left), weight.at(weight.numbers.mT))
    a, b = context.rows(context.view(left)), context.rows(context.view(right), -2)
    is_batch = len(a.view.value.type.axes) == 1
    value = context.apply("Dot", a.view.value, b.view.value, across_batch=is_batch)
    if not all(is_in_order(rows.view.entries) for rows in (a, b)):
        raise Unmatched("it multiplies two activations, and is not attention")
    if is_batch:
        value.type = value.type.model_copy(update={"axes": (value.inputs[0].shape[0], 1)})
    pairs = whole(value).moved(lambda entries: entries.view(shape_of(node)))
    return context.scaled(pairs, len(a.order))


@rule("einsum")
def contraction(context: Context, node: Node) -> View:
    """A weight's summed axes are a matrix's columns, and its other axes the rows."""
    equation: Any
    operands: Any
    equation, operands = node.args[:2]
    terms, arrow, out = equation.replace(" ", "").partition("->")
    pairs = zip(terms.split(","), operands, strict=True)
    (own, x), *others = sorted(pairs, key=lambda pair: pair[1] not in context.trace.activations)
    if not arrow or len(others) != 1 or others[0][1] in context.trace.activations:
        raise Unmatched("it is neither attention, nor one weight's product, written with `->`")
    ((axes, weight),) = others
    summed = "".join(axis for axis in axes if axis in own)
    if not summed or set(summed) & set(out) or "." in axes:
        raise Unmatched("the axes that it shares with its weight are not all summed")
    kept, new = ("".join(axis for axis in term if axis not in summed) for term in (own, axes))
    stored = context.trace.stored(weight)
    matrix = torch.einsum(f"{axes}->{new}{summed}", stored.numbers)
    sides = matrix.shape[: len(new)]
    view = context.view(x).moved(
        lambda entries: torch.einsum(f"{own}->{kept}{summed}", entries).flatten(-len(summed))
    )
    return dense(context, view, stored.at(matrix.reshape(sides.numel(), -1))).moved(
        lambda entries: torch.einsum(
            f"{kept}{new}->{out}", entries.reshape(*entries.shape[:-1], *sides)
        )
    )


@rule("embedding")
def embedding(context: Context, node: Node) -> View:
    table, indices = node.all_input_nodes[:2]
    weight, view = context.trace.stored(table), context.view(indices)
    if not view.is_whole or len(weight.shape) != 2:
        raise Unmatched("it looks up only a part of an input; give the module that part")
    given, (count, width) = arguments_of(node), weight.shape
    if given["scale_grad_by_freq"]:
        raise Unmatched("it scales its gradient by each token's frequency")
    if any(name_of(each) == "embedding_renorm" for each in context.trace.nodes):
        raise Unmatched("it has a `max_norm`; in a spec, a table takes a `bound`")
    sizes = {"count": count, "width": width}
    sizes |= {"padding": given["padding_idx"]} if given["padding_idx"] >= 0 else {}
    value = context.apply("Embed", view.value, state={"weight": weight}, **sizes)
    return View(value, view.entries[..., None] * width + torch.arange(width), context.scope)


@rule("conv1d", "conv2d")
def convolution(context: Context, node: Node) -> View:
    given = arguments_of(node)
    view, weight = context.view(given["input"]), context.trace.stored(given["weight"])
    out, _, *kernel = weight.shape
    reaches = [(size - 1) * step for size, step in zip(kernel, given["dilation"] * 2, strict=False)]
    padding = given["padding"]
    if isinstance(padding, str):
        margins = [(r // 2, r - r // 2) if padding == "same" else (0, 0) for r in reaches]
    else:
        margins = [(each, each) for each in (padding * 2)[: len(kernel)]]
    view, margins = _unpadded(view, margins)
    settings = {name: same_or_pair(given[name]) for name in ("stride", "dilation", "groups")}
    is_pointwise = not any(reaches) and set(settings.values()) == {1} and not any(map(any, margins))
    if is_pointwise and view.value.type.kind == "float" and len(kernel) == 2:
        matrix = weight.at(weight.numbers.flatten(1))
        along = dense(context, view.moved(lambda x: x.movedim(1, -1)), matrix, given["bias"])
        return along.moved(lambda entries: entries.movedim(-1, 1))

    # A causal one pads its past, or pads both ends and then drops the last outputs.
    length, (before, after) = view.entries.shape[-1], margins[0]
    is_cut = all(name_of(user) == "slice" and shape_of(user)[-1] == length for user in node.users)
    if len(kernel) == 1 and before == reaches[0] > 0 and (not after or is_cut):
        settings["causal"] = True
    elif any(before != after for before, after in margins):
        raise Unmatched("it pads one side more than the other")
    else:
        settings["padding"] = same_or_pair(before for before, _ in margins)
    x = _sequence(context, view) if len(kernel) == 1 else context.image(view)
    value = context.apply(
        f"Conv{len(kernel)}d",
        x,
        state=_state(context, weight, given["bias"]),
        out=out,
        kernel=same_or_pair(kernel),
        bias=given["bias"] is not None,
        **settings,
    )
    entries = value.numbered() if x.type.kind == "image" else value.numbered().mT
    spare = shape_of(node)[-1] - entries.shape[-1]
    return View(value, F.pad(entries, (0, spare), value=-1), context.scope, view.mask)


def _unpadded(view: View, margins: list[tuple[int, int]]) -> tuple[View, list[tuple[int, int]]]:
    """Move any zeros that surround a tensor into the margins."""
    entries, wider = view.entries, []
    for axis, (before, after) in enumerate(margins, 2):
        real = (entries >= 0).movedim(axis, 0).flatten(1).any(1).nonzero()
        start, stop = int(real.min()), int(real.max()) + 1
        wider.append((before + start, after + entries.shape[axis] - stop))
        entries = entries.narrow(axis, start, stop - start)
    return view._replace(entries=entries), wider


def _sequence(context: Context, view: View) -> Value:
    """The value that is this [batch, channels, length], of either kind."""

    def test(each: View) -> Value | None:
        entries = each.entries if each.value.type.kind == "image" else each.entries.mT
        return each.value if entries.shape == each.value.shape and is_in_order(entries) else None

    return context.regrouper.until(view, test, "it is the sequence used here")


@rule("conv_transpose2d")
def transposed_convolution(context: Context, node: Node) -> View:
    given = arguments_of(node)
    weight = context.trace.stored(given["weight"])
    if given["groups"] != 1 or same_or_pair(given["dilation"]) != 1:
        raise Unmatched("`ConvTranspose2d` has no groups and no dilation")
    image = context.image(context.view(given["input"]))
    if image.shape[2:] == (1, 1) and not any(given["padding"]):
        given["stride"] = weight.shape[2:]  # A single position has no neighbour to overlap.
    value = context.apply(
        "ConvTranspose2d",
        image,
        state=_state(context, weight, given["bias"]),
        out=weight.shape[1],
        kernel=same_or_pair(weight.shape[2:]),
        stride=same_or_pair(given["stride"]),
        padding=same_or_pair(given["padding"]),
        extra=same_or_pair(given["output_padding"]),
        bias=given["bias"] is not None,
    )
    return whole(value)


@rule("gru")
def gru(context: Context, node: Node) -> list[View]:
    given = arguments_of(node)
    if (
        given.get("bidirectional")
        or context.uniform(given["hx"]) != 0
        or "batch_first" not in given
    ):
        raise Unmatched("`GRU` runs forwards, from a state of zeros, on a padded batch")
    view = context.view(given["input"]).moved(
        lambda x: x if given["batch_first"] else x.transpose(0, 1)
    )
    value, weights = _sequence(context, view.moved(lambda x: x.mT)), iter(given["params"])
    names = ["weight_ih_l0", "weight_hh_l0", *["bias_ih_l0", "bias_hh_l0"] * given["has_biases"]]
    width = shape_of(given["hx"])[-1]
    for layer in range(given["num_layers"]):
        if layer and given["dropout"]:
            value = context.apply("Dropout", value, p=given["dropout"])
        state = {name: context.trace.stored(next(weights)) for name in names}
        value = context.apply("GRU", value, state=state, width=width, bias=given["has_biases"])
    states = View(value, value.numbered(), context.scope, view.mask)

    def last(entries: Tensor) -> Tensor:
        """Only the last layer's is known."""
        return F.pad(entries[None, :, -1], (0, 0, 0, 0, given["num_layers"] - 1, 0), value=-1)

    outputs = states.moved(lambda x: x if given["batch_first"] else x.transpose(0, 1))
    return [outputs, states.moved(last)]
