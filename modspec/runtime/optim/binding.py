"""Ties the plan to the live parameters of a model, however it has been wrapped."""

import warnings
from collections.abc import Sequence
from operator import attrgetter

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..distributed.layout import Group, is_distributed, layout_of
from ..nn.model import NormedModel
from ..plan import Weight
from .batching import Slot


def find_model(wrapped: nn.Module, model_class: type[NormedModel]) -> NormedModel:
    name = model_class.__name__
    if not isinstance(wrapped, nn.Module):
        raise TypeError(
            f"the optimizer takes the {name} itself, not its parameters; "
            f"got a {type(wrapped).__name__}"
        )
    found = [module for module in wrapped.modules() if isinstance(module, model_class)]
    if not found:
        raise TypeError(
            f"this {type(wrapped).__name__} neither is nor holds a {name} of the package that "
            "the optimizer comes from"
        )
    if len(found) > 1:
        raise ValueError(f"found {len(found)} {name} models; give each an optimizer of its own")
    return found[0]


def bind(wrapped: nn.Module, model: NormedModel, replicas: Group) -> list[Slot]:
    """A slot for each weight that learns, in the order of `parameters()`."""
    for module in wrapped.modules():
        if replicas is None and isinstance(module, DistributedDataParallel):
            replicas = module.process_group if model in module.modules() else None

    plan: dict[nn.Parameter, Weight] = {}
    for weight in model.weight_plan:
        parameter = attrgetter(weight.key)(model)
        if not isinstance(parameter, nn.Parameter) or parameter.shape != weight.shape:
            raise ValueError(
                f"`{weight.key}` is no longer a parameter of shape {list(weight.shape)}, as in "
                "the spec; change the spec and compile it again"
            )
        if parameter in plan:
            raise ValueError(
                f"`{weight.key}` is tied to `{plan[parameter].key}`, but the spec's scales are "
                "for separate weights"
            )
        plan[parameter] = weight

    others = [name for name, p in wrapped.named_parameters() if p.requires_grad and p not in plan]
    if others:
        warnings.warn(
            f"{len(others)} parameters, such as `{others[0]}`, are not in the spec, so this "
            "optimizer will not train them",
            stacklevel=3,
        )
    return [
        Slot(plan[p], p, layout_of(plan[p].key, p, replicas))
        for p in model.parameters()
        if p in plan and plan[p].scale
    ]


def check_current(model: NormedModel, slots: Sequence[Slot]) -> None:
    """Refuse to go on updating parameters that the model no longer uses."""
    for slot in slots:
        current = attrgetter(slot.weight.key)(model)
        # Between passes, FSDP may leave its gathered copy in place of the sharded parameter.
        gathered = is_distributed(slot.parameter) and not is_distributed(current)
        if current is not slot.parameter and not gathered:
            raise RuntimeError(
                f"`{slot.weight.key}` was replaced after the optimizer was built; build the "
                "optimizer after `fully_shard`, `to_empty` and `load_state_dict(assign=True)`"
            )
