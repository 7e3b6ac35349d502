"""Renders the templates, and adds the parts of the runtime that they use."""

import ast
import functools
import re
from collections.abc import Iterator
from fractions import Fraction

import jinja2

from modspec import ir
from modspec.analysis.families import families
from modspec.analysis.parallelism import parallelism_of
from modspec.analysis.report import Report
from modspec.codegen.arguments import classes_of
from modspec.codegen.classes import model_instance
from modspec.codegen.layout import laid_out
from modspec.codegen.notation import number
from modspec.codegen.shipping import runtime_files
from modspec.primitives.base import Bond
from modspec.python_names import IMPORTS
from modspec.resources import shipped_text


def generate(report: Report) -> dict[str, str]:
    """The text of each file, by its path in the package.

    Of the user's text only names, numbers and import paths get in: no comment and no file name.
    """
    model = report.model
    arranged, constants = classes_of(model_instance(report))
    classes = _template("classes.py").render(classes=arranged, constants=constants)
    classes = laid_out(classes, {each.name for each in arranged})
    # The model keeps its name, and a layer or function of the runtime that has it gives way.
    alias, homes = f"Runtime{model.name}", [m for m in IMPORTS if model.name in IMPORTS[m]]
    if homes:
        classes = re.sub(rf"(?<!class )(?<![\w.]){model.name}\(", f"{alias}(", classes)
    used = {node.id for node in ast.walk(ast.parse(classes)) if isinstance(node, ast.Name)}
    weights = families(report.weights)
    context = {
        "name": model.name,
        "params": [(name, _literal(value)) for name, value in model.params],
        "assumptions": [assumption.text for assumption in report.assumptions],
        "classes": classes,
        "used": used,
        "imports": {
            module: ", ".join(name for name in names if name in used)
            for module, names in IMPORTS.items()
        },
        "aliases": [f"{home} import {model.name} as {alias}" for home in homes if alias in used],
        "own_imports": sorted({line for bond in _bonds(model) for line in bond.imports()}),
        "families": weights,
        "parallelism": parallelism_of(report),
        "norms": sorted({each.members[0].weight.norm.kind for each in weights}),
    }
    names = ["__init__.py", "model.py", "optimizer.py", "plan.py"]
    names += ["by_copy.py"] * any(family.differing for family in weights)
    files = {name: _template(name).render(context) for name in names}
    return files | runtime_files(files)


def _bonds(model: ir.Model) -> Iterator[Bond]:
    for node in model.body.walk():
        if isinstance(node, ir.Apply) and isinstance(node.primitive, Bond):
            yield node.primitive


def _literal(value: bool | Fraction) -> str:
    return str(value).lower() if isinstance(value, bool) else number(value)


@functools.cache
def _template(name: str) -> jinja2.Template:
    source = shipped_text("templates", f"{name}.jinja")
    return jinja2.Environment(
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
    ).from_string(source)
