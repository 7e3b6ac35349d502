"""What the compiler worked out about each weight."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter

from torch import Tensor, nn

from .distributed.layout import whole
from .norms import Norm

_HALF_PRECISION = 1.01  # Rounding to bfloat16 can raise a norm by nearly this factor.


@dataclass(frozen=True)
class Weight:
    key: str
    """Its name in the model's `state_dict`."""
    shape: tuple[int, ...]
    norm: Norm
    scale: float
    """How far it moves, in its own norm, in a step of modular norm 1. Zero if it is frozen."""
    bound: float | None = None
    """The norm that the optimizer keeps it within."""
    start: float = 1.0
    """What its first value is multiplied by: the norm that it starts at, unless it is a bias."""
    planned: float | None = None
    """The norm that the scales are planned for, if that is not `start`."""
    shares: tuple[float, ...] = ()
    """For fused weights, such as q, k and v: what each equal run of outputs has of `scale`."""

    @property
    def radius(self) -> float:
        return self.norm.radius(self.shape)

    @property
    def is_bias(self) -> bool:
        return self.key.rpartition(".")[2].startswith("bias")

    def find(self, model: nn.Module) -> Tensor | None:
        """What the model now has under this key."""
        try:
            found = attrgetter(self.key)(model)
        except AttributeError:
            return None
        return found if isinstance(found, Tensor) else None

    def check_bound(self, frozen: Tensor) -> None:
        """No step brings a frozen weight back within its bound, so it must start there."""
        if self.bound is None or frozen.is_meta or frozen.shape != self.shape:
            return
        norm = float(self.norm.measure(whole(frozen.detach()))) / self.radius
        if not norm <= self.bound * _HALF_PRECISION:
            raise ValueError(
                f"`{self.key}` is frozen at norm {norm:.3g}, above its `bound` of {self.bound:g}, "
                "on which the verdict rests; rescale it, or change the bound in the spec"
            )


def repeated(
    pattern: str,
    indices: Sequence[range],
    shape: tuple[int, ...],
    norm: Norm,
    scale: float | Sequence[float],
    bound: float | None = None,
    start: float | Sequence[float] = 1.0,
    planned: float | Sequence[float] | None = None,
) -> list[Weight]:
    """The copies of a weight inside repeats, with one value for all or one for each."""
    keys = [pattern.format(*index) for index in itertools.product(*indices)]
    columns = (x if isinstance(x, Sequence) else [x] * len(keys) for x in (scale, start, planned))
    return [
        Weight(key, shape, norm, own_scale, bound, own_start, own_plan)
        for key, own_scale, own_start, own_plan in zip(keys, *columns, strict=True)
    ]


@dataclass(frozen=True)
class Parallelism:
    """How the model splits over ranks. In a layer's key, `*` stands for any index."""

    roles: Mapping[str, str]
    """A matrix that torch splits by "column" or by "row", or a layer that sees some "heads". Under
    sequence parallelism, also one that sees each "position" alone, or the whole "sequence"."""
    divisor: int
    """The number of ranks must divide this. It is 0 if no matrix is split."""
    entries: Sequence[str] = ()
    """Under sequence parallelism, the layers whose input has not been split yet."""
    sequence_obstacle: str = ""
    """Why the sequence cannot be split, if it cannot."""
