"""Chooses where to run."""

import torch

from modspec.diagnostics import UsageError


def choose_device(name: str | None) -> torch.device:
    """The named device, or else a GPU if there is one."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name is None:
        return accelerator or torch.device("cpu")
    available = ["cpu"]
    if accelerator:
        numbered = (f"{accelerator.type}:{n}" for n in range(torch.accelerator.device_count()))
        available += [accelerator.type, *numbered]
    if name not in available:
        raise UsageError(f"there is no device {name!r} here; use {' or '.join(available)}")
    return torch.device(name)
