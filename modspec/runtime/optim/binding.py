"""Ties the plan to the live parameters of a model, however it has been wrapped."""

import sys
import warnings
from collections.abc import Collection, Container, Sequence

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..distributed.layout import Group, Layout, is_distributed, layout_of
from ..nn.model import NormedModel
from ..plan import Weight


class Binding:
    frozen: Collection[str] = ()
    """The keys of weights that have a scale, but join no group until they are unfrozen."""

    def __init__(
        self, wrapped: nn.Module, model: nn.Module, weights: Sequence[Weight], replicas: Group
    ) -> None:
        """The keys of the `weights` are those of `model`, which `wrapped` is or holds."""
        self.wrapped, self.model, self.weights = wrapped, model, weights
        for module in wrapped.modules():
            if replicas is None and isinstance(module, DistributedDataParallel):
                replicas = module.process_group if self.model in module.modules() else None
        self._replicated = Layout(replicas)
        self._massless = [weight for weight in self.weights if not weight.scale]

    def layout(self, key: str, parameter: Tensor) -> Layout:
        return layout_of(key, parameter, self._replicated.replicas)

    def plan(self) -> dict[Tensor, Weight]:
        """Each of the spec's parameters as it is now, in the order of `parameters()`."""
        # After a forward pass, FSDP2 leaves gathered copies in place of the sharded parameters.
        if fsdp := sys.modules.get("torch.distributed.fsdp"):
            for module in self.wrapped.modules():
                if isinstance(module, fsdp.FSDPModule):
                    module.reshard()
        plan: dict[Tensor, Weight] = {}
        for weight in self.weights:
            parameter = weight.find(self.model)
            if not isinstance(parameter, nn.Parameter) or parameter.shape != weight.shape:
                raise ValueError(
                    f"`{weight.key}` is no longer a parameter of shape {list(weight.shape)}, as in "
                    "the spec; change the spec and compile it again, or keep the new layer outside "
                    "the model and pass its parameters to `add_param_group`"
                )
            if parameter in plan:
                raise ValueError(
                    f"`{weight.key}` is tied to `{plan[parameter].key}`, but the spec's scales are "
                    "for separate weights"
                )
            plan[parameter] = weight
        return {p: plan[p] for p in self.model.parameters() if p in plan}

    def is_current(self, weights: Sequence[Weight], parameters: Sequence[Tensor]) -> bool:
        """Whether the model still uses these parameters, or FSDP2's gathered copies of them."""
        for weight, parameter in zip(weights, parameters, strict=True):
            found = weight.find(self.model)
            if found is not parameter and not _is_gathered(found, parameter):
                return False
        return True

    def check_massless(self, trained: Container[str]) -> None:
        for weight in self._massless:
            found = weight.find(self.model)
            is_unfrozen = found is not None and found.requires_grad and found.grad is not None
            if is_unfrozen and weight.key not in trained:
                raise RuntimeError(
                    f"`{weight.key}` has been unfrozen, but its mass is 0; give it a mass in the "
                    "spec, pass it to `add_param_group`, or call `requires_grad_(False)` on it"
                )

    def warn_of_others(self, trained: Container[Tensor]) -> None:
        named = self.wrapped.named_parameters()
        if others := [name for name, p in named if p.grad is not None and p not in trained]:
            warnings.warn(
                f"{len(others)} parameters, such as `{others[0]}`, are not in the spec, so this "
                "optimizer trains them only if they are passed to `add_param_group`",
                stacklevel=2,
            )


def _is_gathered(found: Tensor | None, parameter: Tensor) -> bool:
    if found is None or found.shape != parameter.shape:
        return False
    return is_distributed(parameter) and not is_distributed(found)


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
