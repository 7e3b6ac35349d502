"""The base class of generated models: the modular norm and what follows from it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ..devices import in_float64
from ..distributed.layout import whole
from ..linalg.scaling import divisor
from ..plan import Parallelism, Weight
from .starts import Restart, random_rewinder

Tensors = Mapping[str, Tensor | None] | Iterable[Tensor | None]
"""Tensors shaped like the weights: by `state_dict` key, or in the order of `parameters()`."""


class NormedModel(nn.Module):
    """A model with a modular norm. These methods are exact, by float64 SVD, and so not quick.

    A `None`, such as the gradient of a frozen weight, counts as zeros.
    """

    weight_plan: ClassVar[Sequence[Weight]]
    _parallelism: ClassVar[Parallelism]
    _params: ClassVar[Mapping[str, float]]

    def __init__(self) -> None:
        super().__init__()
        self._rewind = random_rewinder()

    def _start_as_planned(self) -> None:
        """Give new layers their starts, to which their `reset_parameters` then goes back too."""
        # Undo the draws of torch's own starts, so that a seed gives the same weights on `meta`.
        vars(self).pop("_rewind")()
        by_layer = defaultdict(list)
        for weight in self.weight_plan:
            by_layer[weight.key.rpartition(".")[0]].append(weight)
        for name, layer in self.named_modules():
            if name in by_layer:
                vars(layer)["reset_parameters"] = restart = Restart(layer, by_layer[name])
                restart()

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *rest: Any, **named: Any
    ) -> None:
        """torch calls this before it loads any submodule, so a refusal changes nothing."""
        for weight in self.weight_plan:
            if not weight.scale and isinstance(
                given := state_dict.get(prefix + weight.key), Tensor
            ):
                weight.check_bound(given)
        super()._load_from_state_dict(state_dict, prefix, *rest, **named)

    def reset_parameters(self) -> None:
        """Initialise every weight, as is needed after `to_empty`."""
        for module in self.modules():
            if module is not self and hasattr(module, "reset_parameters"):
                module.reset_parameters()  # type: ignore[operator]

    def parallel_plan(self, *, sequence: bool = False) -> dict[str, Any]:
        """For torch's `parallelize_module`: tensor parallelism, and if asked sequence too."""
        from ..distributed.parallel import styles

        return styles(self._parallelism, sequence=sequence)

    def modular_norm(self, tensors: Tensors) -> Tensor:
        """The largest, over the weights that learn, of a tensor's own norm over its scale."""
        norms = [
            weight.norm.measure(tensor) / (weight.radius * weight.scale)
            for weight, tensor in self._matched(tensors)
            if weight.scale
        ]
        return _stacked(norms).max()

    def dual_norm(self, gradients: Tensors) -> Tensor:
        """The most that a step of modular norm 1 can lower the loss, to first order."""
        norms = [
            weight.norm.dual(gradient) * (weight.radius * weight.scale)
            for weight, gradient in self._matched(gradients)
        ]
        return _stacked(norms).sum()

    def dualize(self, gradients: Tensors) -> dict[str, Tensor]:
        """The direction of modular norm 1 along which the loss rises fastest."""
        return {
            weight.key: (weight.norm.dualize(g) * (weight.radius * weight.scale)).to(g)
            for weight, g in self._matched(gradients)
        }

    def normalize(self, tensors: Tensors) -> dict[str, Tensor]:
        """Each tensor, rescaled so that its own norm is its scale."""
        return {
            weight.key: (
                in_float64(t) / divisor(weight.norm.measure(t)) * (weight.radius * weight.scale)
            ).to(t)
            for weight, t in self._matched(tensors)
        }

    def _matched(self, tensors: Tensors) -> Iterator[tuple[Weight, Tensor]]:
        plan = {weight.key: weight for weight in self.weight_plan}
        # Wrappers rename weights and the plan groups a repeat's copies, so go by identity.
        keys = {weight.find(self): key for key, weight in plan.items()}
        ordered = {keys[p]: p for p in self.parameters() if p in keys}
        if not isinstance(tensors, Mapping):
            listed = list(tensors)
            if len(listed) != len(plan):
                raise ValueError(f"expected {len(plan)} tensors, one a weight; got {len(listed)}")
            tensors = dict(zip(ordered, listed, strict=True))
        if missing := plan.keys() - tensors.keys():
            raise ValueError(f"no tensor was given for `{min(missing)}`")
        if unknown := tensors.keys() - plan.keys() - dict(self.named_buffers()).keys():
            raise ValueError(f"{type(self).__name__} has no weight `{min(unknown)}`")
        for key, parameter in ordered.items():
            given = tensors[key]
            tensor = whole(torch.zeros_like(parameter) if given is None else given)
            if tensor.shape != plan[key].shape:
                shapes = f"{list(plan[key].shape)}, but its tensor has {list(tensor.shape)}"
                raise ValueError(f"`{key}` has shape {shapes}")
            yield plan[key], tensor


def _stacked(numbers: Sequence[Tensor]) -> Tensor:
    return torch.stack([number.to(numbers[0].device) for number in numbers])
