"""Steepest descent in the modular norm, as a `torch.optim.Optimizer`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from ..devices import capturing, stated_precision
from ..distributed.layout import Group, whole
from ..nn.model import NormedModel
from . import checkpoint
from .backend import backend
from .binding import Binding, find_model
from .groups import Groups
from .guard import SkipCounter
from .rules import Rule
from .settings import Base, Constraint, Update, settings_of, validate
from .state import saved_shapes
from .stepper import Stepper


class Norms(NamedTuple):
    """Both are in the weight's own norm."""

    weight: float
    """An estimate for a matrix, which may read a few percent low."""
    update: float
    """The most that the last step moved it, apart from weight decay and enforced bounds."""


class ModularOptimizer(torch.optim.Optimizer):
    """Each step, apart from weight decay and enforced bounds, has modular norm `lr` or less.

    Args:
        model: The generated model, or a wrapper or larger module that holds it.
        lr: The full length of a step. Pass a tensor to change it inside a captured CUDA graph.
        momentum: How much of the running average of gradients each step keeps.
        nesterov: Whether to look one step ahead along that average.
        weight_decay: Weights shrink by `lr · scale · weight_decay` of themselves each step.
        slow_momentum: How much of a second, longer average matrices add. 0 saves its memory.
        base: Where the direction comes from: plain "momentum", or "adam".
        beta2: How much of its second moment Adam keeps.
        update: "dualize" the direction, or only "normalize" it.
        accurate: Spend more time to come closer to the exact duality map.
        constraint: Keep matrices that have a `bound` inside that "ball", or on the "manifold" of
            orthogonal matrices of that norm.
        by_label: Any of the settings above for parts of the model, as in `{"head": {"lr": 0.1}}`.
        rules: Rules of your own, which run just before the duality map.
        triton: Use the Triton kernels for weights on a CUDA device.
        process_group: Ranks with equal weights and gradients, which then share the work. It is
            found without asking under `DistributedDataParallel` and `fully_shard`.
    """

    model_class: ClassVar[type[NormedModel]]

    def __init__(
        self,
        model: nn.Module,
        lr: float | Tensor = 0.3,
        momentum: float = 0.8,
        nesterov: bool = True,
        weight_decay: float = 0.0,
        *,
        slow_momentum: float = 2.0,
        base: Base = "momentum",
        beta2: float = 0.99,
        update: Update = "dualize",
        accurate: bool = False,
        constraint: Constraint = "ball",
        by_label: Mapping[str, Mapping[str, Any]] | None = None,
        rules: Sequence[Rule] = (),
        triton: bool = False,
        process_group: Group = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "nesterov": nesterov,
            "weight_decay": weight_decay,
            "slow_momentum": slow_momentum,
            "base": base,
            "beta2": beta2,
            "update": update,
            "accurate": accurate,
            "constraint": constraint,
        }
        self._groups = Groups(self._bound(model, process_group), tuple(rules))
        self._backend, self._skips = backend(triton=triton), SkipCounter()
        self._stepper: Stepper | None = None
        self._stepper_key: object = None
        self._is_built = False
        self._captured: list[object] = []
        super().__init__(self._groups.of_spec(by_label or {}), defaults)
        self.param_groups[0]["skipped_steps"] = 0
        self._is_built = True
        self._allocate_state()

    def _allocate_state(self) -> None:
        """Otherwise torch.distributed.checkpoint would take a step of its own to get the state."""
        self._prepare()

    def _bound(self, wrapped: nn.Module, replicas: Group) -> Binding:
        model = find_model(wrapped, self.model_class)
        return Binding(wrapped, model, model.weight_plan, replicas)

    @property
    def skipped_steps(self) -> int:
        """How many steps changed nothing because a gradient held NaN or infinity."""
        return self._skips.count

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Train weights that the spec lacks, or gives mass 0. Each steps by `lr` times "scale"."""
        group = dict(param_group)
        super().add_param_group(group)
        try:
            validate(group)
            group.update(checkpoint.describe(self._groups.add(group)))
        except ValueError:
            self.param_groups.pop()
            raise
        if isinstance(group["lr"], Tensor) and "lr" not in param_group and self.param_groups[1:]:
            group["lr"] = group["lr"].clone()  # Schedulers change each group's in place.
        if self._is_built:
            self._prepare()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every weight that has a gradient. Return what `closure` returns."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step()
        return loss

    # The step is batched by hand, and a trace of it would go stale with each change of `lr`.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @torch.no_grad()
    def _step(self) -> None:
        stepper = self._prepare()
        self._groups.check_massless()
        if stepper is None or stepper.is_idle:
            return
        if capturing(stepper.device):
            self._check_capture(stepper)
        if any(group["scale_factors"] is None for group in self.param_groups):
            # Left until the first step, by when any weights have been loaded.
            self._groups.plan_from_weights(self.param_groups)
            stepper = self._prepare() or stepper
        with stated_precision(stepper.device):
            stepper.step([settings_of(group) for group in self.param_groups], self._skips)

    @torch.no_grad()
    def norms(self) -> dict[str, Norms]:
        """For logging: each weight that learns, and its last update. All ranks must call it."""
        stepper = self._prepare()
        updates = stepper.update_norms() if stepper else {}
        return {
            weight.key: Norms(
                float(weight.norm.estimate(whole(parameter))) / weight.radius,
                updates.get(weight.key, 0.0),
            )
            for weight, parameter in self._groups.members()
        }

    @torch.no_grad()
    def _prepare(self) -> Stepper | None:
        """Catch up with any change to the model, the groups or the state. None if all is frozen."""
        self._groups.follow(self.param_groups, self.state)
        key = [_structure(group) for group in self.param_groups]
        if key == self._stepper_key:
            if self._stepper:
                self._stepper.store.adopt(self.state)
            return self._stepper

        self._stepper, self._stepper_key = None, None
        slots = []
        for slot in self._groups.slots(self.param_groups):
            if slot.parameter.requires_grad:
                slots.append(slot)
                self.state.setdefault(slot.parameter, {})  # In the order of the groups.
            elif slot.parameter in self.state:  # Views would keep the old stacks alive.
                self.state[slot.parameter] = _cloned(self.state[slot.parameter])
        self._stepper = Stepper(slots, self.state, self._backend) if slots else None
        self._stepper_key = key
        return self._stepper

    def _check_capture(self, stepper: Stepper) -> None:
        if not stepper.is_warm:
            raise RuntimeError(
                "take one ordinary step, with gradients for the same weights, before capturing a "
                "step in a CUDA graph"
            )
        rates = (group["lr"] for group in self.param_groups)
        if any(isinstance(lr, Tensor) and lr.device != stepper.device for lr in rates):
            raise RuntimeError("a CUDA graph sees changes to `lr` only if it is on the same device")
        self._captured.append(stepper.tensors_in_use)

    def state_dict(self) -> dict[str, Any]:
        self._prepare()
        self.param_groups[0]["skipped_steps"] = self.skipped_steps
        for group in self.param_groups:
            pairs = zip(group["weights"], group["params"], strict=True)
            group["frozen"] = tuple(key for (key, _), p in pairs if not p.requires_grad)
        return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copy a checkpoint in, by name. torch's own would go by position, and round the state."""
        state_dict = state_dict.copy()
        for hook in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = hook(self, state_dict) or state_dict
        self._groups.follow(self.param_groups, self.state)
        saved = checkpoint.read(state_dict, self.param_groups)
        merged = [old | new.settings for old, new in zip(self.param_groups, saved, strict=True)]
        # As in torch, state that belongs to no parameter is kept as it is.
        indices = {index for group in state_dict["param_groups"] for index in group["params"]}
        state = {key: value for key, value in state_dict["state"].items() if key not in indices}
        for slot in self._groups.slots(merged):
            group, key = saved[slot.group], slot.weight.key
            entries = group.state.get(key, {})
            if entries or (
                slot.parameter.requires_grad and key not in merged[slot.group]["frozen"]
            ):
                checkpoint.check_state(group, key, saved_shapes(slot))
                state[slot.parameter] = dict(entries)

        for current, loaded in zip(self.param_groups, merged, strict=True):
            lr, rate = current["lr"], float(loaded["lr"])
            current.update(loaded, lr=lr.fill_(rate) if isinstance(lr, Tensor) else rate)
        self.state.clear()
        self.state.update(state)
        self._prepare()
        self._skips.reset(self.param_groups[0]["skipped_steps"])
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {
            "_groups": self._groups,
            "_backend": self._backend,
            "_skips": SkipCounter(self.skipped_steps),
            "_stepper": None,
            "_stepper_key": None,
            "_is_built": True,
            "_captured": [],
        }


def _structure(group: Mapping[str, Any]) -> object:
    """What a `Stepper` is built from. Other settings may change from step to step."""
    rules = group["base"], group["update"], group["slow_momentum"] > 0
    parameters = [(id(p), p.requires_grad, p.device, p.dtype) for p in group["params"]]
    return rules, parameters, group["scale_factors"] or ()


def _cloned(entries: Mapping[str, Any]) -> dict[str, Any]:
    return {name: x.clone() if isinstance(x, Tensor) else x for name, x in entries.items()}
