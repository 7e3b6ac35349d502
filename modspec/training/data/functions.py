"""Examples that a function of the user's draws."""

from collections.abc import Callable, Iterator

import torch

from modspec.diagnostics import UsageError
from modspec.own_functions import takes
from modspec.training.data.batches import (
    HELD_OUT_SEED,
    Batch,
    Data,
    Order,
    Request,
    fingerprint,
    seeded,
)
from modspec.training.data.tensors import Batcher, check_alike

Draw = Callable[[int, torch.Generator, bool], object]


def from_function(function: Draw, request: Request, origin: str, code: str = "") -> Data:
    """`function(size, generator, held_out)` returns inputs and targets."""
    if not takes(function, 3):
        raise UsageError(f"{origin} must take (size, generator, held_out)")
    batcher, most = Batcher(request.model(), origin), request.most_held_out

    # No step has this seed, so even a function that ignores `held_out` gives new examples.
    held_out, again = (batcher(function(most, seeded(HELD_OUT_SEED), True)) for _ in range(2))
    if fingerprint(held_out.tensors) != fingerprint(again.tensors):
        raise UsageError(
            f"{origin} gave different examples for the same seed, so runs could not be compared "
            "or resumed; take all of its randomness from the generator that it is passed"
        )
    sample = batcher(function(most, seeded(0), False))
    check_alike(sample, held_out, origin)

    def batches(order: Order) -> Iterator[Batch]:
        for generator in order.generators():
            batch = batcher(function(order.size, generator, False))
            yield batch.select(order.own) if order.ranks > 1 else batch

    contents: list[str | torch.Tensor] = [code, *sample.tensors, *held_out.tensors]
    return Data(batches, [held_out.select(slice(most))], fingerprint(contents))
