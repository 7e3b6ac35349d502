"""The optimizer's checkpoint format, its migrations, and the checks that one fits the model.

What describes a checkpoint is kept in its parameter groups, the only place where
torch.distributed.checkpoint preserves extra keys. Scales are never saved: they are the spec's.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..plan import Weight

FORMAT_VERSION = 2

Entries = dict[str, Any]


class SavedGroup(NamedTuple):
    settings: dict[str, Any]
    state: dict[str, Entries]
    """By key. torch.distributed.checkpoint loads none for a frozen weight."""
    required: Sequence[str] | None = None
    """The only buffers that its format had, if it was migrated."""


def describe(weights: Sequence[Weight]) -> dict[str, Any]:
    """The keys that mark a parameter group as this model's. The first step sets the factors."""
    shapes = tuple((weight.key, weight.shape) for weight in weights)
    return {
        "format_version": FORMAT_VERSION,
        "weights": shapes,
        "scale_factors": None,
        "frozen": (),
    }


def read(checkpoint: Mapping[str, Any], current: Sequence[Mapping[str, Any]]) -> list[SavedGroup]:
    """Raises a `ValueError` that says why, if the checkpoint does not fit these groups."""
    groups = checkpoint.get("param_groups", ())
    if not groups or not all("format_version" in group for group in groups):
        raise ValueError("this is not the `state_dict` of a modspec optimizer")
    if (version := groups[0]["format_version"]) > FORMAT_VERSION:
        raise ValueError(
            f"the checkpoint has format {version}, and this package reads up "
            f"to {FORMAT_VERSION}; compile the spec again with a newer modspec"
        )
    if len(groups) != len(current):
        raise ValueError(
            f"the checkpoint has {len(groups)} parameter groups, and the optimizer {len(current)}; "
            "give it the same `by_label`, and make the same calls of `add_param_group`"
        )
    saved = [_group(*pair, checkpoint["state"]) for pair in zip(groups, current, strict=True)]
    return [_from_format_1(group) for group in saved] if version == 1 else saved


def check_state(group: SavedGroup, key: str, shapes: Mapping[str, tuple[int, ...]]) -> None:
    entries = group.state.get(key, {})
    for name in group.required or shapes:
        shape = tuple(entries[name].shape) if name in entries else None
        if shape != shapes[name]:
            found, expected = _shape(shape), _shape(shapes[name])
            raise ValueError(f"the checkpoint's `{name}` of `{key}` is {found}, not {expected}")


def _from_format_1(group: SavedGroup) -> SavedGroup:
    """It has only the momentum and Adam's RMS, and its run took the spec's scales as they are."""
    names = ["momentum_buffer"] + ["gradient_rms"] * (group.settings["base"] == "adam")
    settings = group.settings | {
        "format_version": FORMAT_VERSION,
        "scale_factors": (),
        "frozen": (),
    }
    return SavedGroup(settings, group.state, names)


def _group(
    group: Mapping[str, Any], current: Mapping[str, Any], state: Mapping[Any, Entries]
) -> SavedGroup:
    settings = dict(group)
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
    if "scale" not in current and all(isinstance(index, str) for index in indices):
        # torch.distributed.checkpoint gives names, with one prefix, in an order of its own.
        # An added group's keys are positions, which it keeps.
        keys, indices = sorted(keys), sorted(indices)
    pairs = zip(keys, indices, strict=True)
    return SavedGroup(settings, {key: state[index] for key, index in pairs if index in state})


def _shape(shape: Sequence[int] | None) -> str:
    return "absent" if shape is None else str(list(shape))
