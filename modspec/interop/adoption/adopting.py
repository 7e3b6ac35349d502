"""`adopt`."""

import sys
from typing import Any

import torch
from torch import nn

from modspec.diagnostics import UsageError
from modspec.interop.adoption.observing import observed
from modspec.interop.adoption.optimizer import AdoptedOptimizer
from modspec.interop.adoption.planning import Plan, plan
from modspec.interop.adoption.summary import summary
from modspec.interop.calls import Call, ExampleInputs, unwrapped
from modspec.loading import optimizer_for
from modspec.runtime.optim.optimizer import ModularOptimizer


@torch.inference_mode(False)
def adopt(module: nn.Module, example_inputs: ExampleInputs, **settings: Any) -> ModularOptimizer:
    """Make modspec's optimizer for any torch module, and print what was found in it.

    The module is run on the example, and its weights, buffers and random state are left as they
    were.

    Args:
        module: It may be wrapped by DDP or `torch.compile`, or sharded. If it is sharded, every
            rank must make this call.
        example_inputs: A tuple of the arguments of `forward`, or a mapping of its keywords.
        **settings: Those of a generated optimizer, such as `lr`.

    Raises:
        UsageError: If the module does not run on the example, or has nothing that can be trained.
    """
    model = unwrapped(module)
    if hasattr(model, "weight_plan"):  # It was generated, and has a spec of its own.
        own: ModularOptimizer = optimizer_for(module, **settings)
        return own
    found = planned(model, example_inputs)
    optimizer = AdoptedOptimizer(module, found.weights, **settings)
    print(summary(model, found), file=sys.stderr)
    return optimizer


def planned(model: nn.Module, example_inputs: ExampleInputs) -> Plan:
    """The plan for a module's parameters."""
    for key, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise UsageError(f"`{key}` has no shape yet; run the module once before `adopt`")
        if parameter.is_complex() and parameter.requires_grad:
            fix = "store it as real pairs, with `torch.view_as_real`, or freeze it"
            raise UsageError(f"`{key}` is complex, and the optimizer's norms are real; {fix}")
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UsageError(f"the {type(model).__name__} has no parameter that requires a gradient")
    return plan(model, observed(model, Call.of(example_inputs)))
