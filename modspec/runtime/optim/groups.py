"""Which weights each parameter group holds."""

import fnmatch
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from ..norms import MaxAbs, Norm, RowRMS, Spectral
from ..plan import Weight
from .batching import Slot
from .binding import Binding
from .checkpoint import describe
from .replanning import scale_factors
from .rules import Rule, rules_for
from .settings import Settings, settings_of
from .state import State

ADDED_SCALE = 0.1
"""For a weight that has no scale from the spec. At the default rate it is a usual rate for Muon."""


class Groups:
    """What the parameters in `param_groups` stand for. The spec's groups come first."""

    def __init__(self, binding: Binding, rules: Sequence[Rule]) -> None:
        self._binding, self._rules = binding, rules
        self._by_label: Mapping[str, Mapping[str, Any]] = {}
        self._planned: list[list[Weight]] = []
        """The weights of the spec's groups."""
        self._weights: list[list[Weight]] = []
        self._parameters: list[list[Tensor]] = []
        """Those that the state was last kept under."""

    def of_spec(self, by_label: Mapping[str, Mapping[str, Any]]) -> list[dict[str, Any]]:
        self._by_label = by_label
        groups = _split_by_label(plan := self._binding.plan(), by_label)
        for group in groups:
            group["params"] = [
                p for p in group["params"] if plan[p].key not in self._binding.frozen
            ]
        self._planned = [[plan[parameter] for parameter in group["params"]] for group in groups]
        return groups

    def replan(self, groups: Sequence[dict[str, Any]]) -> None:
        """Follow a change in the binding's weights, or in which of them are frozen."""
        for number, fresh in enumerate(self.of_spec(self._by_label)):
            self._weights[number] = self._planned[number]
            self._parameters[number] = list(fresh["params"])
            groups[number]["params"] = fresh["params"]
            groups[number]["weights"] = describe(self._planned[number])["weights"]

    def add(self, group: dict[str, Any]) -> list[Weight]:
        if (number := len(self._weights)) < len(self._planned):
            weights = self._planned[number]
        else:
            group.setdefault("scale", ADDED_SCALE)
            weights = _added_weights(group, number, self._binding)
        self._weights.append(weights)
        self._parameters.append(list(group["params"]))
        return weights

    def members(self) -> Iterator[tuple[Weight, Tensor]]:
        for weights, parameters in zip(self._weights, self._parameters, strict=True):
            yield from zip(weights, parameters, strict=True)

    def slots(self, groups: Sequence[Mapping[str, Any]]) -> Iterator[Slot]:
        for number, group in enumerate(groups):
            settings, factors = settings_of(group), dict(group["scale_factors"] or ())
            for planned, p in zip(self._weights[number], self._parameters[number], strict=True):
                scale = group.get("scale", planned.scale) * factors.get(planned.key, 1)
                weight = replace(planned, scale=scale)
                rules = rules_for(weight, settings, self._rules)
                yield Slot(weight, p, self._binding.layout(weight.key, p), number, rules)

    def follow(self, groups: Sequence[Mapping[str, Any]], state: State) -> None:
        """Sharding, `to_empty` and `load_state_dict(assign=True)` all replace parameters."""
        for number, (group, known) in enumerate(zip(groups, self._parameters, strict=True)):
            weights, parameters = self._weights[number], group["params"]
            if len(parameters) != len(known):
                raise ValueError(
                    f"parameter group {number} had {len(known)} parameters and now has "
                    f"{len(parameters)}; use `add_param_group`, or `requires_grad_(False)`"
                )
            if number < len(self._planned) and not self._binding.is_current(weights, parameters):
                found = {weight.key: p for p, weight in self._binding.plan().items()}
                parameters[:] = [found[weight.key] for weight in weights]
            for old, new in zip(known, parameters, strict=True):
                if old is not new and old in state:
                    state[new] = state.pop(old)
            known[:] = parameters

    def check_massless(self) -> None:
        added = self._weights[len(self._planned) :]
        self._binding.check_massless({weight.key for weights in added for weight in weights})

    def plan_from_weights(self, groups: Sequence[dict[str, Any]]) -> None:
        """Check the weights as they now are, and give scale factors to each group without any."""
        for parameter, weight in self._binding.plan().items():
            if not parameter.requires_grad:
                weight.check_bound(parameter)
        self._binding.warn_of_others({parameter for _, parameter in self.members()})
        factors = scale_factors(self._binding.model, self._binding.weights)
        for group, weights in zip(groups, self._weights, strict=True):
            if group["scale_factors"] is None:
                own = {weight.key for weight in weights}
                keys = [key for key in factors if key in own or key in self._binding.frozen]
                group["scale_factors"] = tuple((key, factors[key]) for key in keys)


def _split_by_label(
    plan: Mapping[Tensor, Weight], by_label: Mapping[str, Mapping[str, Any]]
) -> list[dict[str, Any]]:
    """A group for the weights that no label picks, then one for each label. The last label wins."""
    groups: dict[str | None, dict[str, Any]] = {None: {"params": []}}
    for label, settings in by_label.items():
        if unknown := settings.keys() - set(Settings._fields):
            raise ValueError(f"`{min(unknown)}`, given for `{label}`, is not a setting")
        groups[label] = {"params": [], "label": label, **settings}
    for parameter, weight in plan.items():
        if weight.scale:
            picked = (label for label in reversed(list(by_label)) if _has_label(weight, label))
            groups[next(picked, None)]["params"].append(parameter)
    for label in by_label:
        if not groups[label]["params"]:
            learning = [weight.key for weight in plan.values() if weight.scale]
            raise ValueError(
                f"the label `{label}` picks no weight that learns, or only ones that a later label "
                f"takes; the keys are like `{learning[len(learning) // 2]}`"
            )
    return [group for group in groups.values() if group["params"]]


def _has_label(weight: Weight, label: str) -> bool:
    return fnmatch.fnmatchcase(f".{weight.key}.", f"*.{label}.*")


def _added_weights(group: Mapping[str, Any], number: int, binding: Binding) -> list[Weight]:
    """Plan a group of weights that have no scale from the spec."""
    scale = group["scale"]
    if not 0 < scale < math.inf:
        raise ValueError(f"scale must be above 0; got {scale}")
    plan, modules = binding.plan(), binding.wrapped.modules()
    tables = {m.weight for m in modules if isinstance(m, nn.Embedding | nn.EmbeddingBag)}
    weights = []
    for index, parameter in enumerate(group["params"]):
        key, shape = f"param_groups[{number}][{index}]", tuple(parameter.shape)
        if not parameter.is_floating_point() or not parameter.numel():
            found = f"{parameter.dtype} of shape {list(shape)}"
            raise ValueError(f"`{key}` must hold some real floating-point numbers; got {found}")
        own = Weight(key, shape, _norm_for(shape, is_table=parameter in tables), scale)
        weights.append(replace(plan.get(parameter, own), scale=scale))
    return weights


def _norm_for(shape: Sequence[int], *, is_table: bool) -> Norm:
    if not shape:
        return MaxAbs()
    return RowRMS() if is_table or len(shape) == 1 else Spectral()
