"""Arranges the model into Python classes: one for each distinct use of a module."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from modspec import ir
from modspec.codegen.expressions import batched
from modspec.codegen.forward import ForwardWriter
from modspec.codegen.holders import holder_in
from modspec.primitives.base import Atom
from modspec.python_names import camel_case, unused


@dataclass(frozen=True)
class ModuleClass:
    name: str
    shapes: str
    attributes: tuple[tuple[str, str], ...]
    """Each label, and the expression that builds it."""
    arguments: tuple[str, ...]
    returns: str
    forward: tuple[str, ...]


def module_classes(model: ir.Model) -> list[ModuleClass]:
    """Each class comes after those that it uses, so the model's own is last."""
    arranger = _Arranger(taken={model.name})
    top = arranger.describe(model.name, model.body, [model.input_name])
    return [*arranger.classes.values(), top]


class _Arranger:
    def __init__(self, taken: set[str]) -> None:
        self.classes: dict[ModuleClass, ModuleClass] = {}
        """From a class under the name that it asked for, to the same under the name it got."""
        self._taken = taken

    def describe(self, name: str, body: ir.Node, arguments: Sequence[str]) -> ModuleClass:
        forward = ForwardWriter(body, arguments)
        outputs = ", ".join(["Tensor"] * len(body.output))
        return ModuleClass(
            name=name,
            shapes=f"{batched(body.input)} -> {batched(body.output)}",
            attributes=tuple(self._attributes(body)),
            arguments=tuple(forward.arguments),
            returns=outputs if len(body.output) == 1 else f"tuple[{outputs}]",
            forward=tuple(forward.lines),
        )

    def _attributes(self, node: ir.Node, frozen: bool = False) -> Iterator[tuple[str, str]]:
        frozen = frozen or not node.mass
        if isinstance(node, ir.Labelled) and node.weight_count:
            built = self._construct(holder_in(node.body), camel_case(node.label))
            yield node.label, built + (".requires_grad_(False)" if frozen else "")
        elif node.weight_count:
            for part in node.parts:
                yield from self._attributes(part, frozen)

    def _construct(self, node: ir.Node, stem: str) -> str:
        if isinstance(node, ir.Apply):
            assert isinstance(node.primitive, Atom)
            return node.primitive.emit(node.input[0])
        if isinstance(node, ir.Repeat):
            return self._module_list(node, f"{stem}Layer")
        name = camel_case(node.name) if isinstance(node, ir.Call) and not node.is_argument else stem
        wanted = self.describe(name, node, ["x"] * len(node.input))
        if wanted not in self.classes:
            self.classes[wanted] = replace(wanted, name=unused(name, self._taken))
            self._taken.add(self.classes[wanted].name)
        return f"{self.classes[wanted].name}()"

    def _module_list(self, node: ir.Repeat, stem: str) -> str:
        runs = [
            (copies, self._construct(holder_in(body), stem))
            for copies, body in node.counted_parts()
        ]
        if len(runs) == 1:
            return f"nn.ModuleList({runs[0][1]} for _ in range({runs[0][0]}))"
        items = (each if n == 1 else f"*({each} for _ in range({n}))" for n, each in runs)
        return f"nn.ModuleList([{', '.join(items)}])"
