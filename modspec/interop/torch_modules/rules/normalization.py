"""torch's normalisations, with their gains and biases, and the softmax."""

from typing import Any

from torch.fx import Node

from modspec.interop.torch_modules.context import Context, rule
from modspec.interop.torch_modules.operations import Unmatched, arguments_of, name_of
from modspec.interop.torch_modules.rules.arithmetic import with_stored
from modspec.interop.torch_modules.views import View, whole


def along(context: Context, view: View, axis: int, name: str, **arguments: Any) -> View:
    """A bond that treats all channels alike, on that axis."""
    rows = context.rows(view, axis, any_order=True).view
    return rows.of(context.apply(name, rows.value, **arguments)).moved(
        lambda x: x.movedim(-1, axis)
    )


def _affine(context: Context, view: View, given: dict[str, Any], axis: int) -> View:
    trailing = [1] * (view.entries.dim() - 1 - axis % view.entries.dim())
    for name, atom in (("weight", "Gain"), ("bias", "Bias")):
        if given.get(name) is not None:
            stored = context.trace.stored(given[name])
            view = with_stored(context, view, stored.at(stored.numbers.view(-1, *trailing)), atom)
    return view


@rule("layer_norm", "rms_norm")
def channel_norm(context: Context, node: Node) -> View:
    given = arguments_of(node)
    if len(given["normalized_shape"]) != 1:
        raise Unmatched("it normalises over more than the channels")
    name = "LayerNorm" if name_of(node) == "layer_norm" else "RMSNorm"
    eps = {} if given["eps"] is None else {"eps": given["eps"]}
    return _affine(
        context, along(context, context.view(given["input"]), -1, name, **eps), given, -1
    )


@rule("batch_norm")
def batch_norm(context: Context, node: Node) -> View:
    given = arguments_of(node)
    if given["running_mean"] is None:
        raise Unmatched("it keeps no running statistics")
    rows = context.rows(context.view(given["input"]), 1).view
    state = {name: context.trace.stored(given[name]) for name in ("running_mean", "running_var")}
    settings = {"eps": given["eps"], "momentum": given["momentum"] or 0.1}
    value = context.apply("BatchNorm", rows.value, state=state, **settings)
    return _affine(context, rows.of(value).moved(lambda x: x.movedim(-1, 1)), given, 1)


@rule("group_norm", "instance_norm")
def group_norm(context: Context, node: Node) -> View:
    given = arguments_of(node)
    if given.get("running_mean") is not None:
        raise Unmatched("it keeps running statistics of single examples")
    view = context.view(given["input"])
    # Attention blocks normalise an image whose positions they have flattened.
    if view.value.type.kind == "image" and view.entries.numel() == view.value.size:
        image = context.image(view.moved(lambda x: x.reshape(view.value.shape)))
    else:
        image = context.image(view)
    groups = given.get("num_groups", image.type.channels)
    normalised = whole(context.apply("GroupNorm", image, groups=groups, eps=given["eps"]))
    return _affine(context, normalised.moved(lambda x: x.view(view.entries.shape)), given, 1)


@rule("softmax", "log_softmax")
def softmax(context: Context, node: Node) -> View:
    given, name = arguments_of(node), "Softmax" if name_of(node) == "softmax" else "LogSoftmax"
    return along(context, context.view(given["input"]), given["dim"], name)
