"""Chooses where to run."""

import os

import torch

from modspec.diagnostics import UsageError


def choose_device(name: str | torch.device | None) -> torch.device:
    """The named device, or else a GPU if there is one. Under torchrun, each rank has its own."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    available = ["cpu"]
    if accelerator:
        numbered = (f"{accelerator.type}:{n}" for n in range(torch.accelerator.device_count()))
        available += [accelerator.type, *numbered]
    name = str(name or (accelerator.type if accelerator else "cpu"))
    if name != "cpu" and ":" not in name and "LOCAL_RANK" in os.environ:
        name += f":{os.environ['LOCAL_RANK']}"
    if name not in available:
        raise UsageError(f"there is no device {name!r} here; use {' or '.join(available)}")
    return torch.device(name)
