"""Atoms and bonds. Every concrete, public class in this package is a name of the language."""

import importlib
import inspect
import pkgutil

from modspec.primitives.base import Atom, Bond, Primitive

PRIMITIVES: dict[str, type[Primitive]] = {
    name: member
    for module in pkgutil.iter_modules(__path__, f"{__name__}.")
    for name, member in vars(importlib.import_module(module.name)).items()
    if inspect.isclass(member)
    and issubclass(member, Atom | Bond)
    and not inspect.isabstract(member)
    and not name.startswith("_")
    and member.is_public
}
