"""Writes primitives.md from the primitives' own definitions: python docs/primitives.py"""

from pathlib import Path

from modspec.primitives import PRIMITIVES
from modspec.primitives.base import Atom, Bond

PAGE = """\
# Primitives

<!-- Written by docs/primitives.py. Change a primitive's docstring, and run that. -->

Their norms and constants are in [the mathematics](mathematics.md).

## Combinators

| Call | Meaning |
|---|---|
| `Broadcast(part, to = Identity)` | `part`, [repeated](language.md#conditioning) to `to`'s shape. |
| `Experts(count, active, expert, …)` | A [mixture of experts](language.md#experts). |
| `Identity` | Passes its input on. |
| `Repeat(n, body)` | `n` copies of `body` in series, with their own weights and one copy's mass. |
| `Residual(rate, branch)` | `(1 - rate) * Identity + rate * branch`. |
| `Split(count)` | A tuple of `count` equal runs of the channels. |
| `Unembed(table)` | The head tied to a `shared` `Embed` E: E·x / width. |

## Atoms

Weights have torch's layout and meaning. They start at norm `init` or, without it, where the
compiler [plans](mathematics.md#starts). Matrices start orthogonal, and biases at 0. A
matrix with `init = 0` is a LoRA's second factor.

{atoms}

## Bonds

{bonds}
"""


def table(family: type) -> str:
    kinds = (kind for _, kind in sorted(PRIMITIVES.items()) if issubclass(kind, family))
    rows = (f"| `{kind.signature()}` | {kind.summary()} |" for kind in kinds)
    return "\n".join(["| Call | Meaning |", "|---|---|", *rows])


def page() -> str:
    return PAGE.format(atoms=table(Atom), bonds=table(Bond))


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(page(), encoding="utf-8")
