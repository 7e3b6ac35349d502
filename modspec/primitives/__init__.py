"""Atoms and bonds. Every concrete class in this package is a name of the language."""

import importlib
import inspect
import pkgutil

from modspec.primitives.base import Primitive

PRIMITIVES: dict[str, type[Primitive]] = {
    name: member
    for module in pkgutil.iter_modules(__path__, f"{__name__}.")
    for name, member in vars(importlib.import_module(module.name)).items()
    if inspect.isclass(member) and issubclass(member, Primitive) and not inspect.isabstract(member)
}
