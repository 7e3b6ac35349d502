"""Compares a spec at two values of a param, and says how its steps drift, if they do."""

from collections.abc import Iterator
from typing import NamedTuple

from modspec.analysis.circuit import pattern
from modspec.analysis.growth.causes import causes
from modspec.analysis.growth.movement import MOST_EXPONENT, Site, roughly
from modspec.analysis.growth.variants import Comparison
from modspec.diagnostics import Diagnostic, Note
from modspec.elaboration.arithmetic import show

_POWERS = {-2: "1 / {}", -1: "1 / √{}", 1: "√{}", 2: "{}"}
"""By twice the exponent."""
_OUT_OF_RANGE = 1e30


class _Symptom(NamedTuple):
    text: str
    """With `{}` for the weight's name."""
    small: Site
    large: Site
    """The weight that shows it most, at each value."""


def drift(comparison: Comparison) -> Diagnostic | None:
    if not (symptom := next(_symptoms(comparison), None)):
        return None
    span, fix = next(causes(comparison, symptom.small, symptom.large))
    weight = symptom.small.weight
    name = f"`{pattern(weight.path[:-1], '*')}`"
    is_elsewhere = "{}" in symptom.text and weight.span != span
    return Diagnostic(
        "drift",
        f"the best rate is not expected to hold as `{comparison.param}` grows: "
        + symptom.text.format(name),
        span,
        fix,
        (Note(weight.span, f"this is {name}"),) * is_elsewhere,
        "warning",
    )


def _symptoms(comparison: Comparison) -> Iterator[_Symptom]:
    later = comparison.large.sites()
    pairs = [(site, later[key]) for key, site in comparison.small.sites().items() if key in later]
    if not pairs:
        return

    small, large = max(pairs, key=lambda pair: abs(comparison.exponent(*_movements(*pair))))
    outputs = comparison.small.output_size(), comparison.large.output_size()
    if outputs[1] > outputs[0] and comparison.drifts(*outputs):
        yield _Symptom(f"the untrained output grows {_how(comparison, *outputs)}", small, large)
    if comparison.drifts(*_movements(small, large)):
        how = _how(comparison, small.movement, large.movement)
        yield _Symptom(f"a step in {{}} moves the output {how}", small, large)

    small, large = max(pairs, key=lambda pair: pair[1].relative_step / pair[0].relative_step)
    steps = small.relative_step, large.relative_step
    if steps[1] > steps[0] and comparison.drifts(*steps):
        how = _how(comparison, *steps)
        yield _Symptom(f"a step changes {{}}, for its norm, {how}", small, large)

    # What has overflowed at both values no longer seems to change.
    small, large = max(pairs, key=lambda pair: pair[1].imbalance)
    if comparison.sets_count and large.imbalance > _OUT_OF_RANGE:
        yield _Symptom("what a step in {} does to the output leaves float32's range", small, large)


def _movements(small: Site, large: Site) -> tuple[float, float]:
    """A movement that rises, and yet stays within its share, is only catching up with the plan."""
    is_catching_up = small.movement < large.movement <= large.share
    return small.movement, small.movement if is_catching_up else large.movement


def _how(comparison: Comparison, first: float, second: float) -> str:
    power = comparison.exponent(first, second)
    if abs(2 * power - round(2 * power)) < MOST_EXPONENT and round(2 * power) in _POWERS:
        return f"in proportion to {_POWERS[round(2 * power)].format(comparison.param)}"
    low, high = map(show, comparison.values)
    factor = roughly(comparison.growth ** min(abs(power), 60), 2)
    return f"{factor} times {'more' if power > 0 else 'less'} at {high} than at {low}"
