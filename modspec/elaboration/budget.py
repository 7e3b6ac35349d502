"""Stops elaboration before a spec's size or depth gets out of hand."""

import contextlib
from collections.abc import Iterator

from modspec import limits
from modspec.diagnostics import Span, error


class Budget:
    def __init__(self) -> None:
        self.steps = 0
        self._depth = 0

    @contextlib.contextmanager
    def step(self, span: Span) -> Iterator[None]:
        """Count one step, nested inside those that are under way."""
        self.steps += 1
        if self.steps > limits.ELABORATION_STEPS:
            raise error(
                "too-large",
                f"expanding the modules takes more than {limits.ELABORATION_STEPS:,} steps",
                span,
                "use `Repeat`, whose body is expanded only once",
            )
        if self._depth >= limits.NESTING:
            raise error(
                "too-large",
                f"parts are nested more than {limits.NESTING} deep",
                span,
                "write a flat series or a `Repeat`, and give any recursion an `if` that ends it",
            )
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
