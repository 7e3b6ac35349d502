"""One layer's past positions, in a cache."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .padding import lined_up, real_last


class History(NamedTuple):
    """It never changes: a longer one writes only past its end, so a failed call harms nothing."""

    buffers: tuple[Tensor, ...]
    """Time is axis -2. If it is masked, the last is the mask."""
    length: int
    intact: int
    """How many of the last positions stand as they were given."""
    reach: int | None
    is_masked: bool
    is_small: bool
    is_writable: bool
    """False if autograd may have saved the buffers."""

    @staticmethod
    def of(
        given: Sequence[Tensor], reach: int | None, *, is_masked: bool, is_small: bool
    ) -> "History":
        length, buffers = given[0].shape[-2], tuple(map(torch.clone, given))
        return History(buffers, length, length, reach, is_masked, is_small, is_writable=False)

    @property
    def tensors(self) -> list[Tensor]:
        return [buffer.narrow(-2, 0, self.length) for buffer in self.buffers]

    def extended(self, given: Sequence[Tensor]) -> "History":
        added = given[0].shape[-2]
        longer = self._replace(length=self.length + added, intact=self.intact + added)
        # Neither autograd nor a compiled graph can follow a buffer that is written in place.
        if torch.is_grad_enabled() or torch.compiler.is_compiling():
            pairs = zip(self.tensors, given, strict=True)
            buffers = tuple(torch.cat([past.to(new), new], -2) for past, new in pairs)
            return longer._replace(buffers=buffers, is_writable=False)
        buffers = tuple(map(self._with_room, self.buffers, given))
        for buffer, new in zip(buffers, given, strict=True):
            buffer.narrow(-2, self.length, added).copy_(new)
        return longer._replace(buffers=buffers, is_writable=True)

    def cropped(self, dropped: int) -> "History":
        return self._replace(length=self.length - dropped, intact=self.intact - dropped)

    def cloned(self) -> "History":
        return self._replace(buffers=tuple(map(torch.clone, self.tensors)))

    def trimmed(self, rewind: int) -> "History":
        """If twice as long as it need be, only `reach` real positions, then the last `rewind`."""
        if self.reach is None or self.length <= 2 * (self.reach + rewind):
            return self
        tensors, cut = self.tensors, self.length - rewind
        older = [tensor[..., cut - self.reach : cut, :] for tensor in tensors]
        if self.is_masked:
            order = real_last(tensors[-1][..., :cut, 0])[..., cut - self.reach :]
            older = [tensor.take_along_dim(lined_up(order, tensor), -2) for tensor in tensors]
        pairs = zip(older, tensors, strict=True)
        buffers = tuple(torch.cat([old, tensor[..., cut:, :]], -2) for old, tensor in pairs)
        return self._replace(
            buffers=buffers, length=self.reach + rewind, intact=min(rewind, self.intact)
        )

    def _with_room(self, buffer: Tensor, new: Tensor) -> Tensor:
        needed = self.length + new.shape[-2]
        is_locked = buffer.is_inference() and not torch.is_inference_mode_enabled()
        is_alike = (buffer.dtype, buffer.device) == (new.dtype, new.device)
        if self.is_writable and is_alike and not is_locked and buffer.shape[-2] >= needed:
            return buffer
        # Doubling keeps the copying linear in the length.
        larger = new.new_zeros(*new.shape[:-2], 2 * needed, new.shape[-1])
        larger.narrow(-2, 0, self.length).copy_(buffer.narrow(-2, 0, self.length))
        return larger
