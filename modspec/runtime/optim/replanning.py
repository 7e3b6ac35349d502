"""Plans the steps of pretrained weights from the norms that they have.

The spec's scales move each weight by some share of its planned norm. Pretrained weights may be a
hundred times larger than planned, or smaller, so each gets the same share of its own norm instead.
All steps are then shortened, to refine what has been learnt and not replace it. No scale grows.
"""

import math
import statistics
from collections.abc import Sequence

from torch import Tensor, linalg, nn

from ..devices import working_dtype
from ..distributed.layout import whole
from ..norms import RowRMS, Spectral
from ..plan import Weight

# The largest singular value over their RMS. It is 1 for an orthogonal start, and at most about 2
# for independent random entries of any size.
_TRAINED_SPREAD = 2.5
_SAMPLED_MATRICES = 9
_UNTOUCHED = 0.02
_FAR = 2.0
# These were tuned on GPT-2 and SmolLM2, as they learnt a dictionary. An adapter's factor that
# starts at zero reads a random projection until the other has turned, so the other moves faster.
_MOST_SHORTENING = 16.0
_NEW, _NEW_AT_ZERO = 5 / 3, 1 / 3


def scale_factors(model: nn.Module, plan: Sequence[Weight]) -> dict[str, float]:
    """By key. It is empty unless the weights have been trained, and some are far from the plan."""
    parameters = {w: model.get_parameter(w.key) for w in plan if not w.is_bias}
    sizes = {weight: _typical_norm(weight, p) for weight, p in parameters.items()}
    ratios = {
        weight: size / (weight.planned or weight.start)
        for weight, size in sizes.items()
        if 0 < size < math.inf and not math.isclose(size, weight.start, rel_tol=_UNTOUCHED)
    }
    distance = max((max(ratio, 1 / ratio) for ratio in ratios.values()), default=1.0)
    matrices = [weight for weight in ratios if isinstance(weight.norm, Spectral)]
    if distance < _FAR or not matrices:
        return {}
    sample = matrices[:: math.ceil(len(matrices) / _SAMPLED_MATRICES)]
    spreads = [float(w.norm.estimate(whole(parameters[w]))) / w.radius / sizes[w] for w in sample]
    if statistics.median(spreads) < _TRAINED_SPREAD:
        return {}

    shortening = min(distance, _MOST_SHORTENING)
    # A new weight, such as an adapter, works beside the usual loaded one. A bias may be added to
    # the smallest.
    usual, least = statistics.median(ratios.values()), min(ratios.values())
    factors = {}
    for weight in plan:
        new = usual * (_NEW if weight.start else _NEW_AT_ZERO)
        ratio = least if weight.is_bias else ratios.get(weight, new)
        if weight in ratios and isinstance(weight.norm, RowRMS):
            # Every row of a table takes a full step, however little a batch says about it.
            ratio /= shortening
        factors[weight.key] = min(1.0, ratio / shortening)
    return factors


def _typical_norm(weight: Weight, parameter: Tensor) -> float:
    """Its norm if all its rows, or singular values, were equal, as they are at the start."""
    length = whole(linalg.vector_norm(parameter, dtype=working_dtype(parameter)))
    return float(length) / (weight.radius * math.sqrt(weight.norm.rank(weight.shape)))
