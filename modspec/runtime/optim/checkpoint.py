"""The optimizer's checkpoint format, and the checks that a checkpoint fits the model.

What describes a checkpoint is kept in its parameter group, the only place where
torch.distributed.checkpoint preserves extra keys. Scales are never saved: they are the spec's.
"""

from collections.abc import Container, Mapping, Sequence
from typing import Any

from torch import Tensor

from .batching import Slot

FORMAT_VERSION = 1


def describe(slots: Sequence[Slot]) -> dict[str, Any]:
    """The keys that mark a parameter group as this model's."""
    weights = tuple((slot.weight.key, slot.weight.shape) for slot in slots)
    return {"format_version": FORMAT_VERSION, "weights": weights}


def read(
    checkpoint: Mapping[str, Any],
    current: Mapping[str, Any],
    buffers: Sequence[str],
    frozen: Container[str],
) -> tuple[dict[str, Any], dict[str, Mapping[str, Tensor]]]:
    """Return the checkpoint's settings and each weight's state, or say why they do not fit.

    State may be absent for `frozen` weights: torch.distributed.checkpoint does not load theirs.
    """
    groups = checkpoint.get("param_groups", ())
    if len(groups) != 1 or "format_version" not in groups[0]:
        raise ValueError("this is not the `state_dict` of a modspec optimizer")
    settings = dict(groups[0])
    if settings["format_version"] > FORMAT_VERSION:
        raise ValueError(
            f"the checkpoint has format {settings['format_version']}, and this package reads up "
            f"to {FORMAT_VERSION}; compile the spec again with a newer modspec"
        )
    if settings["base"] != current["base"]:
        raise ValueError(
            f"the checkpoint has base={settings['base']!r}, and the optimizer {current['base']!r}"
        )

    saved = {key: tuple(shape) for key, shape in settings.pop("weights")}
    expected = dict(current["weights"])
    differences = [
        f"`{key}` is {_shape(saved.get(key))} there and {_shape(expected.get(key))} here"
        for key in expected | saved
        if saved.get(key) != expected.get(key)
    ]
    if differences:
        more = f"; and {len(differences) - 3} more" if len(differences) > 3 else ""
        raise ValueError(f"the checkpoint is of another model: {'; '.join(differences[:3])}{more}")

    indices = settings.pop("params")
    if len(indices) != len(saved):
        raise ValueError(f"the checkpoint has state for {len(indices)} of {len(saved)} weights")
    keys = list(saved)
    if all(isinstance(index, str) for index in indices):
        # torch.distributed.checkpoint gives names, with one prefix, in an order of its own.
        keys, indices = sorted(keys), sorted(indices)
    state = {
        key: checkpoint["state"].get(index, {})
        for key, index in zip(keys, indices, strict=True)
        if index in checkpoint["state"] or key not in frozen
    }
    for key, entry in state.items():
        for name in buffers:
            shape = tuple(entry[name].shape) if name in entry else None
            if shape != expected[key]:
                raise ValueError(
                    f"the checkpoint's `{name}` of `{key}` is {_shape(shape)}, "
                    f"not {_shape(expected[key])}"
                )
    return settings, state


def _shape(shape: Sequence[int] | None) -> str:
    return "absent" if shape is None else str(list(shape))
