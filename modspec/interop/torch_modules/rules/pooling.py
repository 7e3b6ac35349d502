"""Operations that change the number of positions."""

import math
from collections.abc import Sequence

from torch.fx import Node

from modspec.interop.torch_modules.context import Context, rule
from modspec.interop.torch_modules.operations import Unmatched, arguments_of, name_of, shape_of
from modspec.interop.torch_modules.rules.layers import same_or_pair
from modspec.interop.torch_modules.values import Value
from modspec.interop.torch_modules.views import View, as_rows, whole


@rule("mean", "sum")
def mean(context: Context, node: Node) -> View:
    given = arguments_of(node)
    if not given.get("dim"):
        raise Unmatched("it reduces over the batch too")
    view = context.view(given["input"])
    is_of_one = view.entries.numel() == math.prod(shape_of(node))
    if is_of_one or (name_of(node) == "sum" and ((view.entries >= 0).sum(given["dim"]) == 1).all()):
        return view.moved(lambda x: x.amax(given["dim"], given["keepdim"]))  # The rest are zeros.
    result = _mean(context, view, given["dim"]).moved(lambda entries: entries.view(shape_of(node)))
    count = view.entries.numel() // result.entries.numel()
    return context.scaled(result, count) if name_of(node) == "sum" else result


def _mean(context: Context, view: View, axes: Sequence[int]) -> View:
    ends = tuple(range(-len(axes), 0))
    groups = view.moved(lambda entries: entries.movedim(tuple(axes), ends).flatten(ends[0]))
    product = groups.value
    if product.name == "Multiply" and len(product.type.axes) == 1 and (rows := as_rows(groups)):
        return rows.of(context.apply("Dot", *product.inputs))

    def test(each: View) -> View | None:
        value = each.value
        if len(value.type.axes) < 2 or value.type.kind == "index" or value.type.has_heads:
            return None
        # Each entry's number in the mean.
        count = math.prod(value.shape[2:]) if value.type.kind == "image" else value.shape[-2]
        kept = 1 if value.type.kind == "image" else value.type.channels
        numbers = each.entries // (count * kept) * kept + each.entries % kept
        if each.entries.shape[-1] != count or (numbers != numbers[..., :1]).any():
            return None
        mask = each.mask if value.type.kind == "float" else None
        return View(context.apply("Mean", value, mask=mask), numbers[..., 0], context.scope)

    return context.regrouper.until(groups, test, "its positions are the axes used here")


@rule("adaptive_avg_pool1d", "adaptive_avg_pool2d")
def adaptive_pool(context: Context, node: Node) -> View:
    view, sides = context.view(node.args[0]), shape_of(node)[2:]
    if set(sides) == {1}:
        pooled = _mean(context, view, range(2, 2 + len(sides)))
        return pooled.moved(lambda entries: entries.view(shape_of(node)))
    image = context.image(view)
    return whole(context.apply("AvgPool", image, kernel=_ratio(image.shape[2:], sides)))


@rule("amax", "adaptive_max_pool1d", "adaptive_max_pool2d")
def global_maximum(context: Context, node: Node) -> View | list[View]:
    image = context.image(context.view(node.args[0]))
    pooled = whole(context.apply("MaxPool", image, kernel=same_or_pair(image.shape[2:])))
    result = node.meta["val"] if name_of(node) == "amax" else node.meta["val"][0]
    if result.shape[:2] != image.shape[:2] or result.numel() != pooled.value.size:
        raise Unmatched("it is not the maximum over all of an image's positions")
    pooled = pooled.moved(lambda entries: entries.view(result.shape))
    return pooled if name_of(node) == "amax" else [pooled]


@rule("max_pool1d", "max_pool2d", "avg_pool1d", "avg_pool2d")
def pool(context: Context, node: Node) -> View:
    given = arguments_of(node)
    kernel, padding = same_or_pair(given["kernel_size"]), same_or_pair(given["padding"])
    stride = same_or_pair(given["stride"] or kernel)
    value: Value = context.apply(
        "MaxPool" if name_of(node).startswith("max") else "AvgPool",
        context.image(context.view(given["input"])),
        kernel=kernel,
        stride=None if stride == kernel else stride,
        padding=padding,
    )
    is_usual = same_or_pair(given.get("dilation", 1)) == 1 and not given.get("divisor_override")
    counts_padding = given.get("count_include_pad", True) or not padding
    if not is_usual or not counts_padding or value.shape != shape_of(node):
        raise Unmatched("pooling here has no dilation, divisor or `ceil_mode`, and counts padding")
    return whole(value)


@rule("upsample_nearest1d", "upsample_nearest2d", "upsample_linear1d", "upsample_bilinear2d")
def upsample(context: Context, node: Node) -> View:
    image, given = context.image(context.view(node.args[0])), arguments_of(node)
    factor = _ratio(shape_of(node)[2:], image.shape[2:])
    settings = {"linear": "linear" in name_of(node), "corners": given.get("align_corners", False)}
    return whole(context.apply("Upsample", image, factor=factor, **settings))


def _ratio(larger: Sequence[int], smaller: Sequence[int]) -> int | tuple[int, ...]:
    pairs = list(zip(larger, smaller, strict=True))
    if any(long % short for long, short in pairs):
        raise Unmatched("it does not change the sides by a whole factor")
    ratio: int | tuple[int, ...] = same_or_pair(long // short for long, short in pairs)
    return ratio
