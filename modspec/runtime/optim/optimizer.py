"""Steepest descent in the modular norm, as a `torch.optim.Optimizer`."""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor, nn

from ..devices import capturing, stated_precision, tuning_for, working_dtype
from ..distributed.exchange import transform_on_owners
from ..distributed.layout import Group, local
from ..linalg.polar import Method
from ..linalg.rational import Scratch
from ..nn.model import NormedModel
from . import checkpoint
from .backend import backend
from .batching import Batch, Round, Slot, schedule
from .binding import bind, check_current, find_model
from .enforcement import enforce
from .guard import SkipCounter, all_finite
from .passes import Buffers, Settings

_BUFFERS = {"momentum": ("momentum_buffer",), "adam": ("momentum_buffer", "gradient_rms")}
_CHOICES = {
    "base": tuple(_BUFFERS),
    "update": ("dualize", "normalize"),
    "constraint": ("ball", "manifold"),
}


class _Plan(NamedTuple):
    key: object = None
    """What it was made for."""
    updates: Sequence[Round] = ()
    bounds: Sequence[Round] = ()


class ModularOptimizer(torch.optim.Optimizer):
    """Each step, apart from weight decay and enforced bounds, has modular norm `lr` and never more.

    Args:
        model: The generated model, or a wrapper or larger module that holds it.
        lr: The length of a step. Pass a tensor to change it inside a captured CUDA graph.
        momentum: How much of the running average of gradients each step keeps.
        nesterov: Whether to look one step ahead along that average.
        weight_decay: Weights shrink by `lr · scale · weight_decay` of themselves each step.
        base: Where the direction comes from: plain "momentum", or "adam".
        beta2: How much of its second moment Adam keeps.
        update: "dualize" the direction, or only "normalize" it.
        accurate: Spend more time to come closer to the exact duality map.
        constraint: Keep matrices that have a `bound` inside that "ball", or on the "manifold" of
            orthogonal matrices of that norm.
        triton: Use the Triton kernels for weights on a CUDA device.
        process_group: Ranks with equal weights and gradients, which then share the work. It is
            found without asking under `DistributedDataParallel` and `fully_shard`.
    """

    model_class: ClassVar[type[NormedModel]]

    def __init__(
        self,
        model: nn.Module,
        lr: float | Tensor = 0.2,
        momentum: float = 0.85,
        nesterov: bool = True,
        weight_decay: float = 0.0,
        *,
        base: Literal["momentum", "adam"] = "momentum",
        beta2: float = 0.99,
        update: Literal["dualize", "normalize"] = "dualize",
        accurate: bool = False,
        constraint: Literal["ball", "manifold"] = "ball",
        triton: bool = False,
        process_group: Group = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "nesterov": nesterov,
            "weight_decay": weight_decay,
            "base": base,
            "beta2": beta2,
            "update": update,
            "accurate": accurate,
            "constraint": constraint,
        }
        _validate(defaults)
        self._model = find_model(model, self.model_class)
        self._slots = bind(model, self._model, process_group)
        self._backend = backend(triton=triton)
        self._skips = SkipCounter()
        self._scratch = Scratch()
        self._plan = _Plan()
        self._captured: list[_Plan] = []
        group = {"params": [slot.parameter for slot in self._slots], "skipped_steps": 0}
        super().__init__([group | checkpoint.describe(self._slots)], defaults)
        self._place_state()

    @property
    def skipped_steps(self) -> int:
        """How many steps changed nothing because a gradient held NaN or infinity."""
        return self._skips.count

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every weight that has a gradient. Return what `closure` returns."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        check_current(self._model, self._slots)
        active = [
            slot
            for slot in self._slots
            if slot.parameter.grad is not None and slot.parameter.requires_grad
        ]
        if active:
            with torch.no_grad(), stated_precision(active[0].parameter.device):
                self._step(active)
        return loss

    # The step is batched by hand, and a trace of it would go stale with each change of `lr`.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _step(self, active: list[Slot]) -> None:
        group = self.param_groups[0]
        device = active[0].parameter.device
        plan = self._schedule(active)
        gradients = {slot.parameter: local(slot.parameter.grad) for slot in active}  # type: ignore[arg-type]
        layouts = dict.fromkeys(slot.layout for slot in active)
        finite = all_finite(list(gradients.values()), layouts, device)
        self._skips.record(finite)
        asynchronous = tuning_for(device).asynchronous
        if not asynchronous and not finite:
            return

        settings = Settings(
            lr=group["lr"],
            momentum=group["momentum"],
            nesterov=group["nesterov"],
            weight_decay=group["weight_decay"],
            beta2=group["beta2"],
            proceed=finite if asynchronous else None,
        )
        for work in plan.updates:
            self._run(work, gradients, settings)
        if isinstance(settings.lr, Tensor) or settings.lr:
            for work in plan.bounds:
                enforce(work, settings, manifold=group["constraint"] == "manifold")

    def _run(self, work: Round, gradients: dict[Tensor, Tensor], settings: Settings) -> None:
        buffers = {b: self._buffers(b, gradients) for owned in work.owned for b in owned}
        advance, descend = self._backend.advance, self._backend.descend
        directions = [[advance(b, buffers[b], settings) for b in o] for o in work.owned]
        updates = transform_on_owners(work, directions, self._transform)
        for owned, stacks in zip(work.owned, updates, strict=True):
            for batch, stack in zip(owned, stacks, strict=True):
                descend(batch, buffers[batch], stack, settings)

    def _transform(self, batch: Batch, directions: Tensor) -> Tensor:
        group = self.param_groups[0]
        method = Method(group["accurate"], self._backend.product, self._scratch)
        if group["update"] == "dualize":
            return batch.norm.dualize_stack_(directions, method)
        return batch.norm.normalize_stack_(directions, method)

    def _buffers(self, batch: Batch, gradients: dict[Tensor, Tensor]) -> Buffers:
        states = [self.state[parameter] for parameter in batch.parameters]
        return Buffers(
            weights=[local(parameter) for parameter in batch.parameters],
            gradients=[gradients[parameter] for parameter in batch.parameters],
            momenta=[local(state["momentum_buffer"]) for state in states],
            rms=[local(state["gradient_rms"]) for state in states if "gradient_rms" in state],
        )

    def _schedule(self, active: list[Slot]) -> _Plan:
        """Plan afresh only when other weights have gradients, or the model has been moved."""
        dualize = self.param_groups[0]["update"] == "dualize"
        key = dualize, [(slot, slot.parameter.device, slot.parameter.dtype) for slot in active]
        if capturing(active[0].parameter.device):
            self._check_capture(planned=key == self._plan.key)
            self._captured.append(self._plan)  # Replays read the plan's tensors.
        elif key != self._plan.key:
            self._place_state()
            bounded = schedule([slot for slot in active if slot.weight.bound], dualize=True)
            self._plan = _Plan(key, schedule(active, dualize=dualize), bounded)
        return self._plan

    def _check_capture(self, *, planned: bool) -> None:
        if not planned:
            raise RuntimeError(
                "take one ordinary step, with gradients for the same weights, before capturing a "
                "step in a CUDA graph"
            )
        lr = self.param_groups[0]["lr"]
        if isinstance(lr, Tensor) and lr.device != self._slots[0].parameter.device:
            raise RuntimeError("a CUDA graph sees changes to `lr` only if it is on the same device")

    def _place_state(self) -> None:
        """Allocate state up front, as distributed checkpoints need, and keep it by its weight."""
        for slot in self._slots:
            parameter, state = slot.parameter, self.state[slot.parameter]
            dtype = working_dtype(parameter)
            for name in _BUFFERS[self.param_groups[0]["base"]]:
                if name not in state or state[name].is_meta:
                    state[name] = torch.zeros_like(parameter, dtype=dtype)
                elif (state[name].device, state[name].dtype) != (parameter.device, dtype):
                    state[name] = state[name].to(parameter.device, dtype)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self.param_groups:
            raise ValueError("the spec fixes this optimizer's weights; train others with another")
        super().add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        self.param_groups[0]["skipped_steps"] = self.skipped_steps
        return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copy a checkpoint in, by name. torch's own would go by position, and round the state."""
        for hook in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = hook(self, state_dict) or state_dict
        group = self.param_groups[0]
        frozen = {slot.weight.key for slot in self._slots if not slot.parameter.requires_grad}
        settings, saved = checkpoint.read(state_dict, group, _BUFFERS[group["base"]], frozen)
        self._place_state()
        with torch.no_grad():
            for slot in self._slots:
                for name, buffer in self.state[slot.parameter].items():
                    if slot.weight.key in saved:
                        buffer.copy_(saved[slot.weight.key][name])
                    else:
                        buffer.zero_()
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(float(settings.pop("lr")))
            else:
                settings["lr"] = float(settings["lr"])
        group.update(settings)
        self._skips.reset(group["skipped_steps"])
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {
            "_model": self._model,
            "_slots": self._slots,
            "_backend": self._backend,
            "_skips": SkipCounter(self.skipped_steps),
            "_scratch": Scratch(),
            "_plan": _Plan(),
            "_captured": [],
        }


def _validate(settings: dict[str, Any]) -> None:
    limits = {"lr": math.inf, "weight_decay": math.inf, "momentum": 1, "beta2": 1}
    for name, limit in limits.items():
        if not 0 <= settings[name] < limit:
            raise ValueError(f"{name} must be at least 0 and under {limit}; got {settings[name]}")
    for name, choices in _CHOICES.items():
        if settings[name] not in choices:
            raise ValueError(f"{name} must be one of {choices}; got {settings[name]!r}")
