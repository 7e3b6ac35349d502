"""Gives a layer's weights their planned first values."""

import functools
import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from ..devices import stated_precision, working_dtype
from ..distributed.layout import assign_whole_, is_source_of
from ..linalg.orthogonal import haar, is_large, mixed_identity
from ..linalg.scaling import unit_rows_
from ..norms import RowRMS, Spectral
from ..plan import Weight


class Restart:
    """Takes the place of a layer's `reset_parameters`, so that the layer can be one of torch's own.

    It holds the layer weakly, so that deleting a model frees its memory at once.
    """

    def __init__(self, layer: nn.Module, weights: Sequence[Weight]) -> None:
        self._layer, self._weights = weakref.ref(layer), weights

    def __getstate__(self) -> tuple[nn.Module | None, Sequence[Weight]]:
        return self._layer(), self._weights

    def __setstate__(self, state: tuple[nn.Module, Sequence[Weight]]) -> None:
        self._layer, self._weights = weakref.ref(state[0]), state[1]

    @torch.no_grad()
    def __call__(self) -> None:
        for weight in self._weights:
            parameter = getattr(self._layer(), weight.key.rpartition(".")[2])
            if parameter.is_meta:
                continue
            if weight.is_bias or not isinstance(weight.norm, Spectral | RowRMS):
                parameter.fill_(0 if weight.is_bias else weight.start)
            else:
                unit = _unit(parameter, weight.norm)
                if (padding := getattr(self._layer(), "padding_idx", None)) is not None:
                    unit[padding] = 0
                assign_whole_(parameter, unit.mul_(weight.start * weight.radius))


def random_rewinder() -> Callable[[], None]:
    """A function that puts the default device's generator back as it is now."""
    device = torch.get_default_device()
    if device.type in ("cpu", "meta"):
        return functools.partial(torch.set_rng_state, torch.get_rng_state())
    backend = torch.get_device_module(device)
    return functools.partial(backend.set_rng_state, backend.get_rng_state(device), device)


def _unit(like: Tensor, norm: Spectral | RowRMS) -> Tensor:
    """A random weight whose rows, or singular values, all have plain norm 1."""
    if isinstance(norm, RowRMS):
        return unit_rows_(_gaussian(like))
    _, count, rows, columns = norm.matrices(torch.empty(1, *like.shape, device="meta")).shape
    if is_large(rows, columns):
        basis = _mixed(like, count, rows, columns)[None]
    else:
        basis = haar(norm.matrices(_gaussian(like)[None]))
    return norm.from_matrices(basis, (1, *like.shape))[0]


def _gaussian(like: Tensor) -> Tensor:
    return torch.randn(like.shape, dtype=working_dtype(like), device=like.device)


def _mixed(like: Tensor, count: int, rows: int, columns: int) -> Tensor:
    # Every rank draws the seed, which keeps their generators in step, but only one does the work.
    random = torch.Generator().manual_seed(int(torch.randint(2**62, (), device="cpu")))
    dtype, device = working_dtype(like), like.device
    if not is_source_of(like):
        return torch.empty(count, rows, columns, dtype=dtype, device=device)
    with stated_precision(device):
        drawn = [mixed_identity(rows, columns, dtype, device, random) for _ in range(count)]
    return (torch.stack(drawn) if count > 1 else drawn[0][None]).to(dtype)
