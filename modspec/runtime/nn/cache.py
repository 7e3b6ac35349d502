"""What a causal model remembers between the calls that make up one batch of sequences."""

import copy
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from .history import History

Value = TypeVar("Value")
Path = tuple[Hashable, ...]
"""The way from the model to one use of a layer."""


class Cache:
    """Each layer has its own entry. A call changes the cache only once it has succeeded."""

    def __init__(self, rewind: int) -> None:
        """`rewind` is how far `crop` can always go back, in layers that forget old positions."""
        if rewind < 0:
            raise ValueError(f"rewind must be 0 or more; got {rewind}")
        self.rewind = rewind
        self.length = 0
        """How many positions the model has been given so far, padding too."""
        self.batch_shape: tuple[int, ...] = ()
        self.histories: dict[Path, History] = {}
        self.constants: dict[Path, tuple[Tensor, ...]] = {}
        """The inputs that do not grow, such as an encoder's, and what is computed from them."""

    def reorder(self, indices: Tensor | Sequence[int]) -> None:
        """Keep these sequences of the batch, in this order, as for beam search. They may repeat."""
        rows = torch.as_tensor(indices)
        if rows.dim() != 1 or rows.dtype not in (torch.int64, torch.int32):
            raise ValueError(f"expected a list of indices; got {rows.dtype} {list(rows.shape)}")
        if not self.length:
            return
        if not (rows.min() >= 0 and rows.max() < self.batch_shape[0]):
            raise IndexError(f"the cache has {self.batch_shape[0]} sequences; got {rows.tolist()}")

        def chosen(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
            return tuple(x.index_select(0, rows.to(x.device)) for x in tensors)

        histories = {p: h._replace(buffers=chosen(h.buffers)) for p, h in self.histories.items()}
        self.constants = {path: chosen(tensors) for path, tensors in self.constants.items()}
        self.histories, self.batch_shape = histories, (len(rows), *self.batch_shape[1:])

    def crop(self, length: int) -> None:
        """Keep only the first `length` positions, as for speculative decoding."""
        if not 0 <= length <= self.length:
            raise ValueError(f"the cache has {self.length} positions, so cannot keep {length}")
        dropped = self.length - length
        most = min((history.intact for history in self.histories.values()), default=dropped)
        if length and dropped > most:
            raise ValueError(
                f"the cache has forgotten what it needs to go back {dropped} positions, and can go "
                f"back {most}; start it with `new_cache(rewind={dropped})`"
            )
        self.histories = {p: h.cropped(dropped) for p, h in self.histories.items() if length}
        self.constants, self.length = self.constants if length else {}, length

    def __deepcopy__(self, _: object) -> "Cache":
        """A fork. Only one of the two may go on writing in the buffers that they share."""
        fork = type(self)(self.rewind)
        vars(fork).update(vars(self))
        fork.histories = {path: history.cloned() for path, history in self.histories.items()}
        return fork

    def __copy__(self) -> "Cache":
        return copy.deepcopy(self)


class CacheScope:
    """One layer's place in one call. Without a cache, it keeps nothing."""

    def __init__(
        self,
        old: Cache | None = None,
        new: Cache | None = None,
        path: Path = (),
        shared: dict[Hashable, Any] | None = None,
    ) -> None:
        self._old, self._new, self._path, self._shared = old, new, path, shared
        self.start = old.length if old else 0
        """How many positions came before this call's."""

    @staticmethod
    def begin(cache: Cache | None, growing: Tensor, axis: int, *fixed: Tensor) -> "CacheScope":
        """`growing` has the batch's axes, and then the new positions along `axis`."""
        if cache is None:
            return NO_CACHE
        if not isinstance(cache, Cache):
            raise TypeError(f"`cache` must come from this model's `new_cache()`; got {type(cache)}")
        new = Cache(cache.rewind)
        new.length, new.batch_shape = cache.length + growing.shape[axis], growing.shape[:axis]
        new.constants[()] = cache.constants[()] if cache.length else tuple(map(torch.clone, fixed))
        if cache.length and new.batch_shape != cache.batch_shape:
            sizes = f"{list(cache.batch_shape)}, not {list(new.batch_shape)}"
            raise ValueError(f"the cache was filled with another batch size: {sizes}")
        if cache.length and not all(map(torch.equal, fixed, new.constants[()])):
            raise ValueError(
                "an input that the cache took to be fixed has changed; start a new one"
            )
        return CacheScope(cache, new, (), {})

    def __getitem__(self, step: Hashable) -> "CacheScope":
        return (
            CacheScope(self._old, self._new, (*self._path, step), self._shared)
            if self._old
            else self
        )

    def extended(
        self, tensors: Sequence[Tensor], mask: Tensor | None, reach: int | None, *, is_small: bool
    ) -> tuple[Sequence[Tensor], Tensor | None]:
        """The tensors and the mask, with the past before them. Time is the tensors' axis -2.

        `reach` is how many real positions back a later call may look, or None for all.
        """
        if self._old is None or self._new is None:
            return tensors, mask
        given = (*tensors, *([] if mask is None else [mask.bool()[..., None]]))
        if self.start:
            history = self._old.histories[self._path].extended(given)
        else:
            history = History.of(given, reach, is_masked=mask is not None, is_small=is_small)
        self._new.histories[self._path] = history
        whole = history.tensors
        return (whole, None) if mask is None else (whole[:-1], whole[-1][..., 0])

    def latest(self) -> Tensor | None:
        """The last position of the first tensor that `extended` was given before this call."""
        return (
            self._old.histories[self._path].tensors[0][..., -1, :]
            if self._old and self.start
            else None
        )

    def shared(self, key: Hashable, compute: Callable[[], Value]) -> Value:
        """What several layers of one call would each compute alike."""
        if self._shared is None or torch.compiler.is_compiling():
            return compute()
        if key not in self._shared:
            self._shared[key] = compute()
        return cast(Value, self._shared[key])

    def once(self, layer: Callable[..., Any]) -> Callable[..., Any]:
        """For a layer, such as an encoder's, whose inputs stay the same while a sequence grows."""
        old, new = self._old, self._new
        if old is None or new is None:
            return layer

        def remembered(*inputs: Any) -> Any:
            found = old.constants[self._path] if self.start else layer(*inputs)
            tensors = found if isinstance(found, tuple) else (found,)
            if torch.is_grad_enabled():  # Autograd cannot save what inference mode has made.
                tensors = tuple(map(torch.clone, tensors))
            new.constants[self._path] = tensors
            return tensors if len(tensors) > 1 else tensors[0]

        return remembered

    def commit(self) -> None:
        """The call has succeeded."""
        old, new = self._old, self._new
        if old is None or new is None:
            return
        # Beside attention to every position, a small history costs little, and `crop` needs it.
        grows = any(history.reach is None for history in new.histories.values())
        new.histories = {
            path: history if grows and history.is_small else history.trimmed(old.rewind)
            for path, history in new.histories.items()
        }
        vars(old).update(vars(new))


NO_CACHE = CacheScope()
