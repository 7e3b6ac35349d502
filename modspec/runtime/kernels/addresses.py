"""Tells a kernel where its tensors are, without making the host wait."""

import torch
from torch import Tensor

from ..devices import capturing, upload


class AddressTable:
    """A fixed number of addresses, sent to the device again whenever they change."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._latest: tuple[list[int], Tensor] | None = None
        self._spare: Tensor | None = None
        self._captured: list[Tensor] = []

    def holding(self, addresses: list[int]) -> Tensor | None:
        """The table; or None, in a capture that has had no ordinary step since the last one."""
        if capturing(self._device):
            # Each replay repeats the copy, so its source is kept and never written again. It was
            # set aside earlier, because allocating pinned memory may break a capture.
            source, self._spare = self._spare, None
            if source is None:
                return None
            self._captured.append(source.copy_(torch.tensor(addresses, device="cpu")))
            return source.to(self._device, non_blocking=True, copy=True)

        if self._spare is None:
            pinned = self._device.type == "cuda"
            size = len(addresses)
            self._spare = torch.empty(size, dtype=torch.int64, device="cpu", pin_memory=pinned)
        if self._latest is None or self._latest[0] != addresses:
            self._latest = addresses, upload(addresses, torch.int64, self._device)
        return self._latest[1]
