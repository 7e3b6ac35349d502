"""The files that ship with modspec."""

from pathlib import Path

PACKAGE = Path(__file__).parent


def shipped_text(folder: str, name: str) -> str:
    """`grammar/` and `templates/` are inside an installed package, and beside it in a clone."""
    root = PACKAGE if (PACKAGE / folder).is_dir() else PACKAGE.parent
    return (root / folder / name).read_text(encoding="utf-8")
