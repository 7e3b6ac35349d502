"""The few lines that `adopt` prints."""

from collections import Counter

from torch import nn

from modspec.interop.adoption.planning import Plan

_MOST_NAMES = 3


def summary(module: nn.Module, plan: Plan) -> str:
    learning = {key for key, p in module.named_parameters() if p.requires_grad}
    roles = Counter(w.role for w in plan.weights if w.key in learning - set(plan.unreached))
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
    plural = (
        noun.replace("matrix", "matrices")
        if "matrix" in noun
        else noun + "es"
        if noun[-1] == "s"
        else noun + "s"
    )
    return f"{count} {noun if count == 1 else plural}"
