"""The rules that turn a gradient into an update of norm 1."""

from collections.abc import Sequence

from ...plan import Weight
from ..settings import Settings
from .adam import Adam
from .balance import BalancedDualize
from .base import Buffer, Rule
from .duality import Dualize, Normalize
from .momentum import Momentum
from .slow_momentum import SlowMomentum

__all__ = ["Buffer", "Dualize", "Rule", "rules_for"]

_FIRST = (Momentum(), SlowMomentum(), Adam())
_LAST = (BalancedDualize(), Dualize(), Normalize())


def rules_for(weight: Weight, settings: Settings, extra: Sequence[Rule]) -> tuple[Rule, ...]:
    """All the first and extra rules that suit a weight, and then one that brings it to norm 1."""
    last = next(rule for rule in _LAST if rule.suits(weight, settings))
    return (*(rule for rule in (*_FIRST, *extra) if rule.suits(weight, settings)), last)
