"""Chooses a spec's params, and writes sizes in terms of them."""

from collections import Counter
from collections.abc import Sequence

from modspec.interop.torch_modules.expressions import Expression, Number, literal

_LEAST_WIDTH = 4
_MOST_MULTIPLE = 32


class Params:
    def __init__(self, body: Expression, shared: Sequence[Expression]) -> None:
        parts = [part for each in (body, *shared) for part in each.walk()]
        numbers = [number for part in parts for number in part.numbers]

        def commonest(role: str) -> list[int]:
            return [x for x, _ in Counter(n.value for n in numbers if n.role == role).most_common()]

        self._names: dict[tuple[str, int], str] = {}
        self._declared: dict[str, str] = {}
        self._used: set[str] = set()
        self._declare("vocab", max(commonest("vocab"), default=0))
        widths = Counter(number.value for number in numbers if number.role == "width")
        candidates = [width for width in widths if width >= _LEAST_WIDTH]

        def merit(width: int) -> tuple[int, int, int]:
            """How many sizes it can express, and then how usual and how small it is."""
            return sum(n for x, n in widths.items() if 4 * x % width == 0), widths[width], -width

        self._width = max(candidates, key=merit, default=0)
        self._declare("width", self._width)
        counts = [len(part.parts) for part in parts if part.form == "repeat"]
        for number, count in enumerate(dict.fromkeys(counts), 1):
            self._declare("depth", count, "depth" + str(number) * (number > 1))
        for name, heads in zip(
            ("heads", "kv_heads"), sorted(commonest("heads"))[::-1], strict=False
        ):
            self._declare("heads", heads, name)
            # Heads keep their size as the model widens.
            if self._width % heads == 0 and self._width:
                self._declared[name] = f"width // {self._width // heads}"

    def _declare(self, role: str, value: int, name: str = "") -> None:
        if value:
            self._names[role, value] = name or role
            self._declared[name or role] = str(value)

    @property
    def names(self) -> list[str]:
        return list(self._declared)

    def text(self, number: Number) -> str:
        value: int = number.value
        role = "vocab" if number.role == "outputs" else number.role
        if name := self._names.get((role, value)):
            self._used |= {name, *["width"] * ("width" in self._declared[name])}
            return name
        if role == "width" and self._width:
            for divisor in (1, 2, 4):
                multiple, rest = divmod(value * divisor, self._width)
                if not rest and multiple <= _MOST_MULTIPLE and self._width % divisor == 0:
                    self._used.add("width")
                    return (
                        f"{multiple} * " * (multiple > 1)
                        + "width"
                        + f" // {divisor}" * (divisor > 1)
                    )
        return literal(value)

    def declarations(self) -> list[str]:
        """Of those that `text` has used."""
        return [
            f"param {name} = {text}" for name, text in self._declared.items() if name in self._used
        ]
