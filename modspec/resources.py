"""The files that ship with modspec."""

import errno
from pathlib import Path

PACKAGE = Path(__file__).parent
SHIPPED = "modspec:"
"""Starts the name of a spec that ships with modspec."""


def shipped_text(folder: str, name: str) -> str:
    """`grammar/` and `templates/` are inside an installed package, and beside it in a clone."""
    root = PACKAGE if (PACKAGE / folder).is_dir() else PACKAGE.parent
    return (root / folder / name).read_text(encoding="utf-8")


def shipped_spec(name: str) -> str:
    """The text of a spec such as `modspec:llama.mod`."""
    specs = {SHIPPED + path.name: path for path in sorted((PACKAGE / "specs").glob("*.mod"))}
    if name not in specs:
        raise FileNotFoundError(errno.ENOENT, f"modspec ships only {', '.join(specs)}", name)
    return specs[name].read_text(encoding="utf-8")
