"""Batches of examples, and what every source of them offers."""

import hashlib
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from modspec import ir
from modspec.analysis.decoding import stream_of
from modspec.diagnostics import UsageError
from modspec.shapes import TensorType
from modspec.training.data.encodings import Encoding

IGNORED = -100
"""A label that the loss leaves out."""
HELD_OUT_SEED = 2**32 - 1
_HELD_OUT_SHARE = 10


class Batch(NamedTuple):
    """Examples along the first axis. Each tensor is float32 or int64."""

    inputs: tuple[Tensor, ...]
    targets: tuple[Tensor, ...]

    @property
    def size(self) -> int:
        return len(self.inputs[0])

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.inputs + self.targets

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        return Batch(tuple(map(change, self.inputs)), tuple(map(change, self.targets)))

    def select(self, rows: Tensor | slice) -> "Batch":
        return self.map(lambda tensor: tensor[rows])

    def pieces(self, most: int) -> list["Batch"]:
        if self.size <= most:
            return [self]
        return [self.select(slice(i, i + most)) for i in range(0, self.size, most)]

    def to(self, device: torch.device) -> "Batch":
        return self if device.type == "cpu" else self.map(lambda x: x.to(device, non_blocking=True))


def step_seed(seed: int, step: int) -> int:
    """Each step has a seed of its own, so that resuming needs no generator's state."""
    return (seed * 2654435761 + step) % HELD_OUT_SEED


def seeded(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)


class Order(NamedTuple):
    """Which examples a process trains on. A step's batch depends on the seed and the step alone."""

    size: int
    """Of a step's batch, over all ranks."""
    seed: int = 0
    first: int = 0
    """The step to start from."""
    rank: int = 0
    ranks: int = 1

    @property
    def own(self) -> slice:
        return slice(self.rank, None, self.ranks)

    def generators(self) -> Iterator[torch.Generator]:
        generator = torch.Generator()
        for step in itertools.count(self.first):
            yield generator.manual_seed(step_seed(self.seed, step))

    def among(self, allowed: Tensor) -> Iterator[Tensor]:
        """As `rows`, of only the rows that have these numbers."""
        return (allowed[rows] for rows in self.rows(len(allowed)))

    def rows(self, count: int) -> Iterator[Tensor]:
        """This rank's examples at each step, from one shuffled pass after another."""
        epoch, used = divmod(self.first * self.size, count)
        passes = (
            torch.randperm(count, generator=generator)
            for generator in self._replace(first=epoch).generators()
        )
        waiting = next(passes)[used:]
        while True:
            while len(waiting) < self.size:
                waiting = torch.cat([waiting, next(passes)])
            rows, waiting = waiting[self.rank : self.size : self.ranks], waiting[self.size :]
            yield rows


@dataclass(frozen=True)
class Data:
    batches: Callable[[Order], Iterator[Batch]]
    """Training batches without end, on the CPU."""
    held_out: Sequence[Batch]
    """A fixed sample that is never trained on."""
    fingerprint: str
    """Changes when the examples do."""
    extremes: Batch | None = None
    """The least and the greatest entry of each tensor, if all examples have been seen."""
    params: Mapping[str, int] = field(default_factory=dict)
    """Values for a spec that has params of these names."""
    encoding: Encoding | None = None
    """How things become tensors, if they are not tensors already."""
    notes: Sequence[str] = ()
    """What the user should know about how it was read."""
    batch_size: int | None = None
    """If the source has its own."""

    @property
    def held_out_count(self) -> int:
        return sum(batch.size for batch in self.held_out)


class Interface(NamedTuple):
    """What a model takes and gives. A module that has no spec may leave a type unknown, as None."""

    inputs: Mapping[str, TensorType | None]
    output: TensorType | None = None
    """The first."""
    is_causal: bool = True
    """Whether labels that repeat the tokens ask for the next token."""
    unfed: Collection[str] = ()
    """Further arguments of a module's `forward`, which it will not be given."""

    @classmethod
    def of(cls, model: ir.Model) -> "Interface":
        return cls(dict(model.inputs), model.body.output[0], stream_of(model) is not None)

    @property
    def input(self) -> TensorType | None:
        """The first."""
        return next(iter(self.inputs.values()))


@dataclass(frozen=True)
class Request:
    """What a source may need to know."""

    model: Callable[[], Interface]
    """As it is before the data has set any param."""
    most_held_out: int = 1024
    encoding: Encoding | None = None
    """That of the run that training starts from. The weights mean nothing with another."""


@runtime_checkable
class Source(Protocol):
    def read(self, request: Request) -> Data: ...


def split(count: int, origin: object) -> tuple[Tensor, Tensor]:
    """The rows to train on, and a fixed random tenth to hold out."""
    if count < _HELD_OUT_SHARE:
        raise UsageError(f"{origin} has {count} examples, and needs 10 or more to hold out a tenth")
    held_out, training = shuffled(count).tensor_split([count // _HELD_OUT_SHARE])
    return training, held_out


def shuffled(count: int) -> Tensor:
    return torch.randperm(count, generator=seeded(0))


def extremes(*batches: Batch) -> Batch:
    def of(tensors: tuple[Tensor, ...], is_target: bool) -> Tensor:
        if is_target and not tensors[0].is_floating_point():
            tensors = tuple(
                tensor.where(tensor != IGNORED, tensor.max().clamp(0)) for tensor in tensors
            )
        ends = torch.stack([end for tensor in tensors for end in tensor.aminmax()])
        return torch.stack(ends.aminmax())

    inputs, targets = (zip(*part, strict=True) for part in zip(*batches, strict=True))
    return Batch(tuple(of(x, False) for x in inputs), tuple(of(y, True) for y in targets))


def fingerprint(contents: Iterable[Tensor | str | bytes]) -> str:
    hashed = hashlib.sha256()
    for content in contents:
        if isinstance(content, Tensor):
            hashed.update(f"{content.dtype}{list(content.shape)}".encode())
            hashed.update(
                content.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data
            )
        else:
            hashed.update(content.encode() if isinstance(content, str) else content)
    return hashed.hexdigest()
