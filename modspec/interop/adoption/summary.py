"""The few lines that `adopt` prints."""

from collections import Counter

from torch import nn

from modspec.interop.adoption.planning import Plan

_MOST_NAMES = 3


def summary(module: nn.Module, plan: Plan) -> str:
    learning = {key for key, p in module.named_parameters() if p.requires_grad}
    reached = learning.difference(plan.unreached)
    roles = Counter(weight.role for weight in plan.weights if weight.key in reached)
    kinds = ", ".join(_counted(count, role) for role, count in roles.most_common())
    lines = [f"modspec: adopted {type(module).__name__}, with {kinds or 'no known layers'}."]
    if plan.stacks:
        blocks = sum(length * count for length, count in plan.stacks.items())
        lengths = " or ".join(map(str, sorted(plan.stacks)))
        lines.append(f"Found {_counted(blocks, 'residual block')}, in stacks of {lengths}.")
    frozen = [w.key for w in plan.weights if w.key not in learning]
    for text, names in (
        ("Fused layers, whose parts take separate steps", learning.intersection(plan.fused)),
        ("Used both as an embedding and as an output layer", learning.intersection(plan.tied)),
        ("Frozen, and trained once you unfreeze them", frozen),
        (
            "Not reached by the example, so assumed to be like layers of their type and shape",
            learning.intersection(plan.unreached),
        ),
        ("Unknown operations, assumed to keep the size of their inputs", plan.unknown),
    ):
        if names:
            shown = ", ".join(f"`{name}`" for name in sorted(names)[:_MOST_NAMES])
            more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
            lines.append(f"{text}: {shown}{more}.")
    return "\n  ".join(lines)


def _counted(count: int, noun: str) -> str:
    plural = f"{noun}s".replace("matrixs", "matrices").replace("biass", "biases")
    return f"{count} {noun if count == 1 else plural}"
