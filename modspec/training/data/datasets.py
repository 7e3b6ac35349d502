"""Examples from a torch `Dataset` or `DataLoader`, in an order that a resumed run can repeat."""

import itertools
import random
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    default_collate,
)

from modspec.diagnostics import UsageError
from modspec.training.data.batches import (
    HELD_OUT_SEED,
    Batch,
    Data,
    Order,
    Request,
    fingerprint,
    split,
    step_seed,
)
from modspec.training.data.tensors import Batcher, check_alike

_AT_ONCE = 64
_Task = tuple[int, list[int]]
"""A seed, and the rows of one batch."""


def from_dataset(training: Any, held_out: Any, request: Request, origin: str) -> Data:
    """Without `held_out`, a fixed random tenth of the examples is held out."""
    batcher, most = Batcher(request.model(), origin), request.most_held_out
    loader = _as_loader(training)
    if isinstance(loader.sampler, DistributedSampler):
        raise UsageError(f"{origin} needs no DistributedSampler: each batch is split among ranks")
    if held_out is not None:
        kept, excluded = _first(_epoch(_as_loader(held_out), HELD_OUT_SEED), batcher, most), []
    elif _has_rows(loader):
        excluded = split(len(loader.dataset), origin)[1].tolist()
        tasks = (
            (HELD_OUT_SEED, rows) for rows in _grouped(excluded, loader.batch_size or _AT_ONCE)
        )
        kept = _first(_fetched(loader, tasks), batcher, most)
    else:
        raise UsageError(f"{origin} has no rows to hold out a tenth of; give held-out data too")

    def batches(order: Order) -> Iterator[Batch]:
        if not _has_rows(loader):
            whole = (batcher(each) for each in _replayed(loader, order, loader is training))
            return (batch.select(order.own) for batch in whole)
        rows = _sampled(loader, set(excluded), order, loader is training)
        seeds = (step_seed(order.seed, step) for step in itertools.count(order.first))
        tasks = ((seed + order.rank, each) for seed, each in zip(seeds, rows, strict=False))
        return map(batcher, _fetched(loader, tasks))

    if not kept:
        raise UsageError(f"{origin} has no held-out examples")
    sample = next(batches(Order(loader.batch_size or _AT_ONCE)))
    check_alike(sample, kept[0], origin)
    length = str(len(loader.dataset)) if _has_rows(loader) else ""
    return Data(
        batches=batches,
        held_out=kept,
        fingerprint=fingerprint([length, *(x for batch in (sample, *kept) for x in batch.tensors)]),
        batch_size=loader.batch_size or sample.size if loader is training else None,
    )


def _as_loader(given: Any) -> Any:
    if isinstance(given, DataLoader):
        return given
    if not isinstance(given, IterableDataset) and not hasattr(given, "__len__"):
        raise UsageError(f"a {type(given).__name__} has no length, and is no IterableDataset")
    return DataLoader(given, _AT_ONCE, collate_fn=_collated)


def _collated(examples: Sequence[Any]) -> Any:
    """torch would turn an example's list of numbers into a list of batches."""
    if isinstance(examples[0], dict):
        examples = [
            {k: torch.tensor(v) if isinstance(v, list) else v for k, v in each.items()}
            for each in examples
        ]
    try:
        return default_collate(list(examples))
    except (RuntimeError, TypeError) as failure:
        fix = "give a DataLoader whose collate_fn makes one"
        raise UsageError(f"the examples do not make a batch: {failure}; {fix}") from None


def _has_rows(loader: Any) -> bool:
    return not isinstance(loader.dataset, IterableDataset) and loader.batch_sampler is not None


def _seed_everything(seed: int, loader: Any = None) -> None:
    """Samplers and augmentations draw from any of these."""
    seed %= 2**32
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    for owner in (loader, getattr(loader, "sampler", None)):
        if generator := getattr(owner, "generator", None):
            generator.manual_seed(seed)


class _SeededBatches(Dataset[Any]):
    """A batch is the same whichever worker makes it."""

    def __init__(self, loader: Any) -> None:
        self._dataset, self._collate = loader.dataset, loader.collate_fn

    def __getitem__(self, task: _Task) -> Any:
        seed, rows = task
        _seed_everything(seed)
        return self._collate([self._dataset[row] for row in rows])


def _fetched(loader: Any, tasks: Iterable[_Task]) -> Iterator[Any]:
    source = _SeededBatches(loader)
    if not loader.num_workers:
        return map(source.__getitem__, tasks)
    names = "num_workers", "worker_init_fn", "prefetch_factor", "multiprocessing_context"
    workers = {name: getattr(loader, name) for name in names}
    return iter(DataLoader(source, None, sampler=tasks, generator=torch.Generator(), **workers))


def _sampled(loader: Any, excluded: set[int], order: Order, is_users: bool) -> Iterator[list[int]]:
    """This rank's rows at each step. The user's own sampler chooses them, if there is one."""
    if not is_users:
        allowed = torch.tensor([row for row in range(len(loader.dataset)) if row not in excluded])
        return (rows.tolist() for rows in order.among(allowed))

    def one_pass(epoch: int) -> list[list[int]]:
        _seed_everything(step_seed(order.seed, epoch), loader)
        if loader.batch_size is None:
            groups = [[row for row in rows if row not in excluded] for rows in loader.batch_sampler]
        else:
            groups = _grouped([row for row in loader.sampler if row not in excluded], order.size)
        fewest = order.size if loader.drop_last else order.ranks
        if not (groups := [rows[order.own] for rows in groups if len(rows) >= fewest]):
            raise UsageError("the DataLoader gives no whole batch")
        return groups

    passes = itertools.chain.from_iterable(map(one_pass, itertools.count()))
    return itertools.islice(passes, order.first, None)


def _grouped(rows: list[int], size: int) -> list[list[int]]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def _epoch(loader: Any, seed: int) -> Iterator[Any]:
    """Reseeded before each batch, so that what runs between two makes no difference."""
    _seed_everything(seed, loader)
    batches = iter(loader)
    for number in itertools.count(1):
        _seed_everything(step_seed(seed, number))
        if (batch := next(batches, None)) is None:
            return
        yield batch


def _replayed(loader: Any, order: Order, is_users: bool) -> Iterator[Any]:
    """A stream has no rows to go back to, so a resumed run reads it again up to its step."""
    if not is_users:
        loader = DataLoader(loader.dataset, order.size, collate_fn=_collated)

    def passes() -> Iterator[Any]:
        for epoch in itertools.count():
            batches = _epoch(loader, step_seed(order.seed, epoch))
            if (first := next(batches, None)) is None:
                raise UsageError("the data gave no examples when it was read from its start")
            yield from itertools.chain([first], batches)

    return itertools.islice(passes(), order.first, None)


def _first(batches: Iterable[Any], batcher: Batcher, most: int) -> list[Batch]:
    kept = []
    for batch in map(batcher, batches):
        kept.append(batch.select(slice(most)))
        if (most := most - batch.size) <= 0:
            break
    return kept
