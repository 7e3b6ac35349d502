"""Translates a trace into a graph of primitives."""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from typing import Protocol

from torch.fx import Node

from modspec.diagnostics import UsageError
from modspec.interop.torch_modules.attention import attention_at
from modspec.interop.torch_modules.context import RULES, Context
from modspec.interop.torch_modules.exporting import location_of
from modspec.interop.torch_modules.generated import operator_at
from modspec.interop.torch_modules.idioms import idiom_at
from modspec.interop.torch_modules.operations import (
    CASTS,
    MOVEMENTS,
    Unmatched,
    name_of,
    operands_of,
    shape_of,
)
from modspec.interop.torch_modules.tracing import Trace, is_in_order
from modspec.interop.torch_modules.values import Call, Value
from modspec.interop.torch_modules.views import View

importlib.import_module("modspec.interop.torch_modules.rules")

LOSSES = frozenset(
    """
    cross_entropy_loss nll_loss nll_loss_nd mse_loss l1_loss smooth_l1_loss huber_loss
    binary_cross_entropy binary_cross_entropy_with_logits
    """.split()  # noqa: SIM905
)


class Pattern(Protocol):
    """Several operations that are one bond."""

    @property
    def operands(self) -> list[Node]: ...

    @property
    def view(self) -> Callable[[Context], View]: ...


def translated(trace: Trace) -> dict[int | None, Value]:
    """The module's outputs, by their number among its tensors. None is what it takes a loss of."""
    outputs, context = _wanted(trace), Context(trace)
    patterns, needed = dict[Node, Pattern](), set(outputs.values())
    for node in reversed(trace.nodes):
        if node in needed and node in trace.activations and node.op == "call_function":
            with _blaming(node):
                pattern = (
                    operator_at(trace, node) or attention_at(trace, node) or idiom_at(trace, node)
                )
            if pattern:
                patterns[node] = pattern
            needed.update(pattern.operands if pattern else operands_of(node))

    for node in trace.nodes:
        if node in needed and node in trace.activations and node.op == "call_function":
            stack = node.meta.get("nn_module_stack", {})
            context.regrouper.scope = tuple(
                Call(key, *call) for key, call in stack.items() if call[0]
            )
            with _blaming(node):
                if node in patterns:
                    context.views[node] = patterns[node].view(context)
                elif name_of(node) in RULES:
                    context.views[node] = RULES[name_of(node)](context, node)
                else:
                    raise Unmatched

    def test(view: View) -> Value | None:
        """Axes of length 1 make no difference."""
        ours, theirs = (
            [n for n in shape if n > 1] for shape in (view.value.shape, view.entries.shape)
        )
        is_uniform = view.value.is_uniform and ours[1:] == theirs
        return view.value if (ours == theirs or is_uniform) and is_in_order(view.entries) else None

    found, context.regrouper.scope = {}, ()
    for number, node in outputs.items():
        with _blaming(node):
            found[number] = context.regrouper.until(context.view(node), test, "it is the output")
    return found


def _wanted(trace: Trace) -> dict[int | None, Node]:
    """A spec ends before the loss, for a module that returns one."""
    active = {n: x for n, x in enumerate(trace.outputs) if x in trace.activations}
    if tensors := {n: x for n, x in active.items() if shape_of(x)}:
        return dict(tensors)  # type: ignore[arg-type]
    losses = [node for node in active.values() if name_of(node) in LOSSES]
    if len(losses) != 1:
        raise UsageError("the module must return tensors that depend on its inputs, a batch each")
    scores = operands_of(losses[0])[0]
    while name_of(scores) in MOVEMENTS | CASTS | {"broadcast_tensors"}:
        scores = operands_of(scores)[0]
    return {None: scores}


@contextlib.contextmanager
def _blaming(node: Node) -> Iterator[None]:
    try:
        yield
    except Unmatched as unmatched:
        reason = f" as it is used here: {unmatched}" if unmatched.args else ""
        raise UsageError(
            f"a spec has no counterpart of `{name_of(node)}`{reason}\n  {location_of(node)}\n"
            "  A spec written by hand can call a function of yours through `Custom`."
        ) from None
