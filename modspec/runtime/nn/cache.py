"""What a causal model remembers between the calls that make up one sequence."""

from collections.abc import Callable
from typing import Any

from torch import Tensor


class Cache:
    """A model asks for its entries in the same order at every call, so they need no names."""

    def __init__(self) -> None:
        self.start = 0
        """How many positions came before this call's."""
        self.length = 0
        """How many positions the model has been given so far."""
        self._entries: dict[int, Any] = {}
        self._asked = 0

    def advance(self, positions: int) -> None:
        self.start, self.length, self._asked = self.length, self.length + positions, 0

    def extended(self, new: Tensor, axis: int) -> Tensor:
        """All the positions so far of a tensor, given this call's."""
        number = self._next_entry()
        if not self.start:
            self._entries[number] = new.clone()
            return new
        stored: Tensor = self._entries[number]
        if stored.shape[:axis] != new.shape[:axis]:
            raise ValueError("the cache was filled with another batch size; start a new one")
        if stored.shape[axis] < self.length:
            # Doubling keeps the copying linear in the length.
            shape = list(new.shape)
            shape[axis] = 2 * self.length
            past, stored = stored.narrow(axis, 0, self.start), new.new_empty(shape)
            stored.narrow(axis, 0, self.start).copy_(past)
            self._entries[number] = stored
        stored.narrow(axis, self.start, new.shape[axis]).copy_(new)
        return stored.narrow(axis, 0, self.length)

    def remembered(self, compute: Callable[[], Any]) -> Any:
        number = self._next_entry()
        if number not in self._entries:
            self._entries[number] = compute()
        return self._entries[number]

    def _next_entry(self) -> int:
        self._asked += 1
        return self._asked


def once(layer: Callable[..., Any], cache: Cache | None) -> Callable[..., Any]:
    """For a layer, such as an encoder's, whose inputs stay the same while a sequence grows."""
    if cache is None:
        return layer
    return lambda *inputs: cache.remembered(lambda: layer(*inputs))
