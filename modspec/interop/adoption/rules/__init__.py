"""What each of torch's operations does to what is known of its tensors."""

import torch

from modspec.interop.adoption.operations import RULES, Operation, Rule, unknown
from modspec.interop.adoption.rules import recurrence  # noqa: F401  It registers its rules.
from modspec.interop.adoption.rules.arithmetic import elementwise
from modspec.interop.adoption.rules.layers import attention, normalization
from modspec.interop.adoption.rules.movement import RESHAPES, view

# Others are known by torch's tag.
_ELEMENTWISE = frozenset({"hardswish", "log_sigmoid_forward", "rsub"})


def rule_for(op: Operation) -> Rule:
    if op.name in RULES:
        return RULES[op.name]
    if getattr(op.function, "is_view", False) or op.name in RESHAPES or "unsafe_split" in op.name:
        return view
    if "scaled_dot_product" in op.name:
        return attention
    if "batch_norm" in op.name:
        return normalization
    if op.name in _ELEMENTWISE or torch.Tag.pointwise in getattr(op.function, "tags", ()):
        return elementwise
    return unknown
