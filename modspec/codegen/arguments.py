"""Makes one class of all the instances of a module, with arguments for what differs among them.

A number keeps its formula if all instances have the same one, and the names in that become
arguments. Any other number, and any layer that is built in different ways, is an argument itself.
"""

import copy
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from modspec import ir
from modspec.codegen.notation import Written, written
from modspec.codegen.placeholders import Instance, Text, instances_in
from modspec.formulas import Formula
from modspec.python_names import ATTRIBUTES, GLOBALS, camel_case, unused

_LONGEST_COMMENT = 90
_LOCALS = frozenset({"_", "round", "int", "float"})


@dataclass(eq=False)
class ModuleClass:
    name: str
    instances: list[Instance]
    arguments: dict[str, list[Text]] = field(default_factory=dict)
    """What each instance is given. The model's own are constants of its file."""
    kept: list[str] = field(default_factory=list)
    """The arguments that `forward` reads."""
    attributes: dict[str, str] = field(default_factory=dict)
    forward: str = ""
    shapes: str = ""

    def annotation(self, argument: str) -> str:
        given = [text[1] for text in self.arguments[argument] if _is_number(text)]
        if not given:
            is_list = str(self.arguments[argument][0][0]).startswith("nn.ModuleList")
            return "nn.ModuleList" if is_list else "nn.Module"
        return "int" if all(type(getattr(f, "value", None)) is int for f in given) else "float"


def classes_of(model: Instance) -> tuple[list[ModuleClass], dict[str, str]]:
    """Each class after those that it builds, so the model's is last; and the constants."""
    arranger = _Arranger(model)
    arranger.resolve(arranger.class_of[model])
    return arranger.finished, arranger.constants


class _Arranger:
    def __init__(self, model: Instance) -> None:
        alike = defaultdict[Hashable, list[Instance]](list)
        for each in instances_in((model,)):
            outline = each.name, each.signature, _outline(each.forward), tuple(each.attributes)
            alike[each is model, outline].append(each)
        classes = [ModuleClass(each[0].name, each) for each in alike.values()]
        _tell_apart(classes)
        self.class_of = {instance: each for each in classes for instance in each.instances}
        self.finished: list[ModuleClass] = []
        self.constants: dict[str, str] = {}
        self._model, self._open = model, list[ModuleClass]()
        self._class_names = {each.name for each in classes}

    def resolve(self, module: ModuleClass) -> None:
        if module in self.finished:
            return
        self._open.append(module)
        first, reserved = module.instances[0], GLOBALS | ATTRIBUTES | _LOCALS | self._class_names
        if first is self._model:  # A variable of its `forward` would hide a constant.
            code = (*first.signature[0], *(each for each in first.forward if isinstance(each, str)))
            reserved |= set(re.findall(r"\w+", " ".join(code)))
        scope = _Scope(module, reserved, self.constants if first is self._model else None)
        for label in first.attributes:
            texts = [instance.attributes[label] for instance in module.instances]
            if not self._is_circular(texts) and _are_alike(
                expanded := list(map(self._expanded, texts))
            ):
                module.attributes[label] = scope.code(expanded, prefix="")
            else:
                module.attributes[label] = scope.layer(label, texts)
        module.forward = scope.code([each.forward for each in module.instances], prefix="self.")
        module.shapes = scope.comment([each.shapes for each in module.instances])
        self.finished.append(self._open.pop())

    def _is_circular(self, texts: Iterable[Text]) -> bool:
        """A recursion's level is handed the next one, since its class cannot build itself."""
        inside = (each for text in texts for each in instances_in(text))
        return any(self.class_of[each] in self._open for each in inside)

    def _expanded(self, text: Text) -> Text:
        """With a call of its class in place of each instance."""
        pieces: list[str | Formula | Instance] = []
        for piece in text:
            if not isinstance(piece, Instance):
                pieces.append(piece)
                continue
            self.resolve(module := self.class_of[piece])
            pieces.append(f"{module.name}(")
            for position, (name, given) in enumerate(module.arguments.items()):
                pieces.append(f"{', ' * bool(position)}{name}=")
                pieces += self._expanded(given[module.instances.index(piece)])
            pieces.append(")")
        return _joined(pieces)


class _Scope:
    """The arguments of one class, as they are found."""

    def __init__(
        self, module: ModuleClass, reserved: frozenset[str], constants: dict[str, str] | None
    ) -> None:
        self._module, self._reserved, self._constants = module, reserved, constants
        self._inlined = [_inlined_names(each.node) for each in module.instances]
        self._names: dict[Hashable, str] = {}

    def code(self, texts: Sequence[Text], prefix: str) -> str:
        """For texts that differ only in their numbers."""
        first, pieces = texts[0], []
        for position, column in enumerate(zip(*texts, strict=True)):
            formulas = [each for each in column if isinstance(each, Formula)]
            if not formulas:
                pieces.append(str(column[0]))
            else:
                around = str(first[position - 1]), str(first[position + 1])
                pieces.append(self._number(formulas, prefix).between(*around))
        return "".join(pieces)

    def layer(self, label: str, texts: list[Text]) -> str:
        others = self._module.instances[0].attributes.keys() - {label}
        name = unused(label, self._module.arguments.keys() | others, self._reserved)
        self._module.arguments[name] = texts
        return name

    def comment(self, texts: Sequence[Text]) -> str:
        """As `code`, but it adds no arguments, and leaves out what would need one."""
        module = replace(self._module, arguments=dict(self._module.arguments))
        trial = _Scope(module, self._reserved, copy.copy(self._constants))
        trial._names = dict(self._names)
        code = trial.code(texts, prefix="") if _are_alike(texts) else ""
        return code if trial._names == self._names and len(code) <= _LONGEST_COMMENT else ""

    def _number(self, formulas: Sequence[Formula], prefix: str) -> Written:
        outlines, names = zip(*map(_with_names_out, formulas, self._inlined), strict=True)
        if len(set(outlines)) > 1:
            stem = formulas[0].name or ("channels" if type(formulas[0].value) is int else "factor")
            return Written(self._argument(stem, formulas, prefix))
        columns = iter(zip(*names, strict=True))

        def name_of(formula: Formula) -> str | None:
            is_inlined = formula in self._inlined[0]
            return None if is_inlined else self._argument(formula.name, next(columns), prefix)

        return written(formulas[0], name_of)

    def _argument(self, stem: str, given: Sequence[Formula], prefix: str) -> str:
        module, key = self._module, (stem, *(written(each, lambda _: None).text for each in given))
        if self._constants is not None:
            if key not in self._names:
                value = self._number(given[0].operands, "").text
                self._names[key] = unused(stem.upper(), self._constants, self._reserved)
                self._constants[self._names[key]] = value
            return self._names[key]
        if key not in self._names:
            taken = module.arguments.keys() | module.instances[0].attributes.keys()
            other = f"num_{stem}" if type(given[0].value) is int else f"{stem}_value"
            is_free = stem not in taken and stem not in self._reserved
            self._names[key] = unused(stem if is_free else other, taken, self._reserved)
            module.arguments[self._names[key]] = [("", each, "") for each in given]
        if prefix and self._names[key] not in module.kept:
            module.kept.append(self._names[key])
        return prefix + self._names[key]


def _inlined_names(node: ir.Node) -> set[Formula]:
    """The arguments of the modules called inside a class, which mean nothing to its caller."""
    calls = (each for each in node.walk() if isinstance(each, ir.Call) and each is not node)
    return {formula for call in calls for formula in call.numbers}


def _with_names_out(formula: Formula, inlined: set[Formula]) -> tuple[str, list[Formula]]:
    """Its text, and the named formulas in that."""
    names = []

    def name_of(each: Formula) -> str | None:
        if each in inlined:
            return None
        names.append(each)
        return each.name

    return written(formula, name_of).text, names


def _outline(text: Text) -> Hashable:
    return tuple(piece if isinstance(piece, str) else None for piece in text)


def _are_alike(texts: Iterable[Text]) -> bool:
    return len(set(map(_outline, texts))) == 1


def _is_number(text: Text) -> bool:
    return len(text) == 3 and not text[0] and isinstance(text[1], Formula)


def _joined(pieces: Iterable[str | Formula | Instance]) -> Text:
    joined: list[str | Formula | Instance] = []
    for piece in pieces:
        if joined and isinstance(piece, str) and isinstance(joined[-1], str):
            joined[-1] += piece
        else:
            joined.append(piece)
    return tuple(joined)


def _tell_apart(classes: Sequence[ModuleClass]) -> None:
    """Where one module computes different things, name each for its arguments or its place."""
    by_name = defaultdict[str, list[ModuleClass]](list)
    for each in classes:
        by_name[each.name].append(each)
    taken = {classes[0].name}
    hints: list[Callable[[Instance], str]] = [lambda x: camel_case(x.label), lambda x: x.owner]
    for name, namesakes in by_name.items():
        words = [getattr(each.instances[0].node, "words", ()) for each in namesakes]
        for module, own in zip(namesakes, words, strict=True):
            if module is classes[0]:
                continue
            first = module.instances[0]
            prefix = "".join(camel_case(w) for w in own if not all(w in other for other in words))
            prefixes = [prefix, *(hint(first) for hint in hints if hint(first) != name)]
            free = (p + name for p in prefixes if p + name not in taken | GLOBALS)
            module.name = next(free, None) or unused(name, taken)
            taken.add(module.name)
