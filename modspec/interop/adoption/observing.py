"""Runs a module on its example, and gives the graph of that run."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from modspec.diagnostics import UsageError
from modspec.interop.adoption.graph import Node, ancestors
from modspec.interop.adoption.isolation import copied, isolated
from modspec.interop.adoption.recording import Recording
from modspec.interop.calls import Call


class Observation(NamedTuple):
    nodes: list[Node]
    """In an order in which they can be computed."""
    outputs: list[Node]
    unknown: set[str]
    """The names of the operations that became opaque nodes."""

    @property
    def keys(self) -> set[str]:
        return {use.key for node in self.nodes for use in node.uses}


def observed(module: nn.Module, call: Call) -> Observation:
    """In evaluation mode, where no layer is dropped at random.

    If that fails or misses a parameter, as it would an auxiliary head, training mode is tried too.
    A module that runs only when it is not watched gives an empty graph.
    """
    wanted, failures = {key for key, _ in module.named_parameters()}, []
    for is_watched, variant in (
        (x, each) for x in (True, False) for each in _variants(module, call)
    ):
        found = []
        for training in (False, True):
            try:
                found.append(_run(module, variant, training=training, is_watched=is_watched))
            except UsageError:
                raise
            except Exception as failure:  # noqa: BLE001  The module's own code may raise anything.
                failures.append(failure)
            if found and found[-1].keys >= wanted:
                break
        if found:
            return max(found, key=lambda each: len(each.keys))
    reason = str(failures[0]).strip().partition("\n")[0]
    raise UsageError(
        f"the {type(module).__name__} does not run on `example_inputs`, which must be a tuple of "
        f"its arguments or a mapping of its keywords: {type(failures[0]).__name__}: {reason}"
    ) from failures[0]


def _variants(module: nn.Module, call: Call) -> Iterator[Call]:
    """As given, and then on the module's device and in its precision."""
    yield call
    weight = next(p for p in module.parameters() if p.is_floating_point())

    def converted(x: Tensor) -> Tensor:
        return x.to(weight.device, weight.dtype if x.is_floating_point() else x.dtype)

    yield call.map(converted)


def _run(module: nn.Module, call: Call, *, training: bool, is_watched: bool) -> Observation:
    with isolated(module) as snapshot, torch.compiler.set_stance("force_eager"):
        # Not by `train()`, which some modules override to merge adapters into their weights.
        for layer in module.modules():
            layer.training = training
        call, recording = copied(call), Recording(module, snapshot)
        recording.add_inputs(call)
        if not is_watched:
            snapshot.copy_all()
        keys = dict(module.named_parameters()).keys()
        with torch.enable_grad(), recording.watching() if is_watched else contextlib.nullcontext():
            result = module(*call.args, **call.kwargs)
        if new := dict(module.named_parameters()).keys() - keys:
            raise UsageError(
                f"`{min(new)}` is made by `forward`; run the module once before `adopt`"
            )
        outputs = recording.outputs(result)
    nodes = sorted(ancestors(outputs), key=lambda node: node.serial)
    # What came after the last weight, as a loss does, has no bearing on the plan.
    last = max((node.serial for node in nodes if node.uses), default=0)
    return Observation(
        nodes, outputs, {name for name, at in recording.unknown.items() if at < last}
    )
