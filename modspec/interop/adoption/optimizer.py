"""The optimizer of an adopted module, whose plan follows which weights learn."""

from collections.abc import Collection, Sequence
from dataclasses import asdict, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from modspec.interop.adoption.parameters import ModuleWeight, scaled
from modspec.interop.calls import unwrapped
from modspec.runtime import norms
from modspec.runtime.distributed.layout import Group
from modspec.runtime.optim.binding import Binding
from modspec.runtime.optim.optimizer import ModularOptimizer
from modspec.runtime.optim.state import saved_shapes

_NORMS = {
    kind.__name__: kind
    for kind in (norms.Spectral, norms.Transposed, norms.RowRMS, norms.SlicedRMS, norms.MaxAbs)
}


class AdoptedOptimizer(ModularOptimizer):
    """A `ModularOptimizer` for a module that was not generated.

    A frozen parameter joins its group at the first step for which it has a gradient.
    """

    def __init__(self, model: nn.Module, plan: Sequence[ModuleWeight], **settings: Any) -> None:
        self._plan = {weight.key: weight for weight in plan}
        self._ranks_agree = False
        super().__init__(model, **settings)

    @property
    def weight_plan(self) -> Sequence[ModuleWeight]:
        """Each parameter's norm, scale and role."""
        return self._binding.weights  # type: ignore[return-value]

    def _bound(self, wrapped: nn.Module, replicas: Group) -> Binding:
        model = unwrapped(wrapped)
        frozen = {key for key in self._plan if not model.get_parameter(key).requires_grad}
        self._binding = Binding(wrapped, model, scaled(self._plan.values(), frozen), replicas)
        self._binding.frozen = frozen
        return self._binding

    def _allocate_state(self) -> None:
        """Not until it is needed, as in torch: a large module is often sharded after `adopt`."""

    def _replan(self, plan: dict[str, ModuleWeight], frozen: Collection[str]) -> None:
        self._groups.follow(self.param_groups, self.state)
        self._plan, self._binding.frozen = plan, frozen
        self._binding.weights = scaled(self._plan.values(), frozen)
        self._groups.replan(self.param_groups)
        self._stepper_key = None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _step(self) -> None:
        if not self._ranks_agree:
            self._agree_with_other_ranks()
        model, frozen = self._binding.model, self._binding.frozen
        found = ((key, self._plan[key].find(model)) for key in frozen)
        thawed = {
            k: p for k, p in found if p is not None and p.requires_grad and p.grad is not None
        }
        if thawed:  # Unless they have been given a group of their own.
            added = {id(p) for group in self.param_groups for p in group["params"]}
            thawed = {key: p for key, p in thawed.items() if id(p) not in added}
        if thawed:
            self._replan(self._plan, set(frozen) - thawed.keys())
        super()._step()
        # `zero_grad` and a `GradScaler` did not know of these gradients, so they set no precedent.
        for parameter in thawed.values():
            self.state[parameter].clear()

    def _agree_with_other_ranks(self) -> None:
        """Ranks see different examples, which may reach different experts. The first one's wins."""
        self._ranks_agree = True
        layouts = (self._binding.layout(w.key, p) for p, w in self._binding.plan().items())
        groups = dict.fromkeys(g for each in layouts for g in (each.shards, each.replicas) if g)
        message = [self._plan]
        for group in groups:
            dist.broadcast_object_list(message, group=group, group_src=0)
        if message[0] != self._plan:
            # State has another shape under another norm. The rest may be a checkpoint's.
            for parameter, weight in self._binding.plan().items():
                if weight.norm != message[0][weight.key].norm:
                    self.state.pop(parameter, None)
            self._replan(message[0], self._binding.frozen)

    def state_dict(self) -> dict[str, Any]:
        """It holds the plan too, which depends on the example and on the gains at adoption."""
        saved = super().state_dict()
        for group in saved["param_groups"]:
            if "scale" not in group:
                group["weights"] = tuple((*w, _stored(self._plan[w[0]])) for w in group["weights"])
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        groups = [dict(group) for group in state_dict.get("param_groups", ())]
        entries = [w for g in groups if "scale" not in g for w in g.get("weights", ())]
        plan = self._plan | {
            key: _restored(stored)
            for key, shape, *rest in entries
            for stored in rest
            if key in self._plan and self._plan[key].shape == tuple(shape)
        }
        for group in groups:
            group["weights"] = tuple(entry[:2] for entry in group.get("weights", ()))
        before = self._plan, self._binding.frozen
        loaded = state_dict | {"param_groups": groups}
        try:
            self._replan(plan, set(before[1]) - {entry[0] for entry in entries})
            has_plan = all(len(entry) > 2 for entry in entries)
            super().load_state_dict(loaded if has_plan else self._migrated(loaded))
        except ValueError:
            self._replan(*before)
            raise

    def _migrated(self, saved: dict[str, Any]) -> dict[str, Any]:
        """A checkpoint without a plan may have had another norm for a weight.

        Its momentum is kept, and any statistics of another shape start again.
        """
        slots = {slot.weight.key: slot for slot in self._groups.slots(self.param_groups)}
        state = dict(saved["state"])
        for group in saved["param_groups"]:
            for (key, _), index in zip(group["weights"], group["params"], strict=False):
                if key in slots and isinstance(index, int) and state.get(index):
                    state[index] = state[index] | {
                        name: torch.zeros(shape)
                        for name, shape in saved_shapes(slots[key]).items()
                        if name != "momentum_buffer"
                        and getattr(state[index].get(name), "shape", None) != shape
                    }
        return saved | {"state": state}

    def __getstate__(self) -> dict[str, Any]:
        own = {"_plan": self._plan, "_binding": self._binding, "_ranks_agree": self._ranks_agree}
        return super().__getstate__() | own


def _stored(weight: ModuleWeight) -> dict[str, Any]:
    """In plain types, which `torch.load` takes with `weights_only=True`."""
    return asdict(weight) | {"norm": (type(weight.norm).__name__, asdict(weight.norm))}  # type: ignore[call-overload]


def _restored(stored: dict[str, Any]) -> ModuleWeight:
    kind, fields = stored["norm"]
    return replace(ModuleWeight(**stored), norm=_NORMS[kind](**fields))
