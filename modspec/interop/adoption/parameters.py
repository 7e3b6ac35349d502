"""Gives each of a module's parameters one norm and one scale, from the weights that it holds."""

import math
import statistics
from collections import defaultdict
from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor, nn

from modspec.analysis.circuit import PlannedWeight
from modspec.analysis.roles import Role
from modspec.interop.adoption.graph import Use
from modspec.interop.adoption.uses import is_vector, matrix_use, rms, vector_use
from modspec.interop.adoption.values import Piece
from modspec.runtime.norms import Norm, SlicedRMS, Spectral
from modspec.runtime.optim.groups import ADDED_SCALE
from modspec.runtime.plan import Weight

# About a transformer's total. Past it, as in a U-Net, worst cases compound over many unlike layers
# and the plan says less and less. So each scale may move towards the usual one by that excess.
_TRUSTED_MASS = 24
_VECTOR_SHARE = 1 / 4  # Of a matrix's usual scale, for a gain or a bias.
# Cut any finer, a fused matrix would lose what orthogonalising gains.
_MOST_SLICES_IN_A_PART = 4


@dataclass(frozen=True)
class ModuleWeight(Weight):
    """Its `scale` is for a total mass of 1. `scaled` divides by the mass of all that learn."""

    mass: float = 0.0
    role: str = ""

    @property
    def is_bias(self) -> bool:
        return self.role == Role.BIAS


def scaled(weights: Collection[ModuleWeight], frozen: Container[str]) -> list[ModuleWeight]:
    """With their final scales: the weights that learn share the whole mass, as in a spec."""
    total = sum(w.mass for w in weights if w.key not in frozen) or len(weights)
    doubt = max(total / _TRUSTED_MASS, 1.0)

    def scale(weight: ModuleWeight) -> float:
        norm = weight.planned or 1.0
        # With an unknown operation on its path, a weight's effect may be far underestimated.
        planned = min(weight.scale / total, max(norm, 1.0))
        usual = ADDED_SCALE * norm * (_VECTOR_SHARE if weight.role in (Role.GAIN, Role.BIAS) else 1)
        return min(max(usual, planned / doubt), planned * doubt)

    return [replace(weight, scale=scale(weight)) for weight in weights]


class Part(NamedTuple):
    weight: PlannedWeight
    uses: Sequence[Use]
    mass: float


def laid_on(parameter: Tensor, parts: Sequence[Part], role: Role) -> ModuleWeight:
    """One weight whose step is no longer, in any of its parts, than that part's own."""
    shape, first = tuple(parameter.shape), parts[0]
    use = next((each for each in first.uses if each.kind == "lookup"), first.uses[0])
    spans = [part.uses[0].rows or range(use.fan_out) for part in parts]
    is_fused = len(parts) > 1 and _has_outputs_on_one_axis(use, shape)
    norm = _sliced(use, spans) if is_fused else use.norm
    slices = getattr(norm, "slices", 1) if is_fused else 1
    scales = []
    for part, rows in zip(parts, spans, strict=True):
        # A part may be several slices, or some of one. Either way its plain norm sets its effect.
        pieces = max(len(rows) * slices / use.fan_out, 1)
        radius = norm.radius(shape)
        if use.kind in ("matrix", "recurrent") or is_fused:
            radius = math.sqrt(len(rows) / use.fan_in / pieces)
        scales.append(part.weight.scale * radius / norm.radius(shape) / (use.factor or 1))

    shares: tuple[float, ...] = ()
    if is_fused and not math.isclose(min(scales), max(scales)):
        by_row = [max(scales)] * use.fan_out
        for scale, rows in zip(scales, spans, strict=True):
            for row in rows:
                by_row[row] = min(by_row[row], scale)
        shares = tuple(scale / max(scales) for scale in by_row[:: _run_length(use, spans)])
    start = first.weight.norm / (use.factor or 1)
    return ModuleWeight(
        first.weight.key,
        shape,
        norm,
        max(scales) if shares else min(scales),
        start=0.0 if role is Role.ADAPTER and not rms(parameter) else start,
        planned=start,
        shares=shares,
        mass=sum(part.mass for part in parts),
        role=role.value,
    )


def _has_outputs_on_one_axis(use: Use, shape: Sequence[int]) -> bool:
    if use.kind == "bias":
        return len(shape) == 1
    return (
        isinstance(use.norm, Spectral)
        and use.norm.sides(shape) == (use.fan_out, use.fan_in)
        and use.norm.slices == 1
    )


def _run_length(use: Use, spans: Sequence[Sequence[int]]) -> int:
    """The longest equal runs that the outputs can be cut into, with none in two parts."""
    edges = {edge for rows in spans for edge in set(rows) ^ {row + 1 for row in rows}}
    return math.gcd(use.fan_out, *edges)


def _sliced(use: Use, spans: Sequence[Sequence[int]]) -> Norm:
    slices = use.fan_out // _run_length(use, spans)
    is_interleaved = any(rows[-1] - rows[0] >= len(rows) for rows in spans)
    if is_interleaved or slices > _MOST_SLICES_IN_A_PART * len(spans):
        return use.norm
    return (
        replace(use.norm, slices=slices)
        if isinstance(use.norm, Spectral)
        else SlicedRMS(slices=slices)
    )


def by_likeness(
    module: nn.Module, keys: Sequence[str], planned: Mapping[str, ModuleWeight]
) -> dict[str, ModuleWeight]:
    """A parameter that the run missed, such as an idle expert's, steps as the most similar does."""

    def likenesses(key: str) -> list[object]:
        path, _, name = key.rpartition(".")
        layer, shape = module.get_submodule(path), module.get_parameter(key).shape
        return [(type(layer), name, shape), (type(layer), name), None]

    alike = defaultdict(list)
    for key, weight in planned.items() if keys else ():
        for likeness in likenesses(key):
            alike[likeness].append(weight)
    found = {}
    for key in keys:
        parameter, (twins, *others) = module.get_parameter(key), map(alike.get, likenesses(key))
        like = sorted(next(filter(None, (twins, *others)), []), key=lambda each: each.scale)
        if twins:
            found[key] = replace(like[(len(like) - 1) // 2], key=key, mass=0.0)
            continue
        piece, layer = Piece(key, parameter), module.get_submodule(key.rpartition(".")[0])
        is_rows = is_vector(parameter) or isinstance(layer, nn.Embedding | nn.EmbeddingBag)
        use = vector_use(piece, "vector") if is_rows else matrix_use(piece)
        scale = statistics.median_low([each.scale for each in like] or [1.0])
        found[key] = ModuleWeight(key, tuple(parameter.shape), use.norm, scale)
    return found
