"""Gives a mask to every primitive that mixes or counts the positions of the sequence it covers.

A mask covers the inputs whose positions reach a primitive that the spec passes it to. So a
source's mask never reaches a target of the same length.
"""

from collections import defaultdict
from collections.abc import Iterator

from modspec import ir
from modspec.diagnostics import Diagnostic, Span, error

Origins = tuple[frozenset[str], ...]
"""For each tensor, the inputs that have its positions."""


def with_masks(model: ir.Model) -> tuple[ir.Model, list[Diagnostic]]:
    masks = {
        name for name, tensor in model.inputs if tensor.kind == "mask" and len(tensor.axes) == 1
    }
    if not any(need.name in masks for need in model.body.needs):
        return model, []
    tracer, first = _Tracer(model, masks), (frozenset([model.inputs[0][0]]),)
    tracer.visit(model.body, first)  # This pass finds what each mask covers.
    tracer.warnings.clear()
    body = tracer.visit(model.body, first)[0]
    for use in sorted(model.shared, key=lambda use: -use.unrolled_parts):
        body = _with_mask_arguments(body, use.name)
    return model.model_copy(update={"body": body}), list(tracer.warnings.values())


class _Tracer:
    def __init__(self, model: ir.Model, masks: set[str]) -> None:
        self._types, self._masks = dict(model.inputs), masks
        self._values: dict[str, Origins] = {name: (frozenset([name]),) for name in self._types}
        self._covered = defaultdict[str, set[str]](set)
        self.warnings: dict[Span, Diagnostic] = {}

    def visit(self, node: ir.Node, x: Origins) -> tuple[ir.Node, Origins]:
        match node:
            case ir.Read():
                return node, self._values[node.name]
            case ir.Apply():
                return self._apply(node, x)
            case ir.Let(parts=(value, body)):
                value, self._values[node.name] = self.visit(value, x)
                body, x = self.visit(body, x)
                return node.with_parts([value, body]), x
            case ir.Parallel() | ir.Sum():
                parts, outputs = zip(*(self.visit(part, x) for part in node.parts), strict=True)
                joined = _union(*outputs) if isinstance(node, ir.Sum) else sum(outputs, ())
                return node.with_parts(parts), joined
        stages = []
        for copies, part in node.counted_parts():
            stage, output = self.visit(part, x)
            while copies > 1 and (wider := _union(x, output)) != x:
                stage, output = self.visit(part, x := wider)
            stages.append(stage)
            x = output
        return node.with_parts(stages), x

    def _apply(self, node: ir.Apply, x: Origins) -> tuple[ir.Node, Origins]:
        primitive, operand = node.primitive, node.primitive.masked_operand
        time, (output,) = node.input[operand].time, node.output
        sources = primitive.position_sources(node.input, output)
        origins = frozenset().union(*(x[index] for index in sources))
        given = [self._values[node.mask.name][0]] if node.mask else []
        given += [each for each, t in zip(x, node.input, strict=True) if t.kind == "mask"]
        if named := self._masks & frozenset().union(*given):
            for mask in sorted(named):
                self._covered[mask] |= x[operand] - self._masks
        elif primitive.positions != "alone":
            covering = [
                mask
                for mask, inputs in self._covered.items()
                if inputs & x[operand] and self._types[mask].axes == (time,)
            ]
            is_packed = any(self._types[mask].is_packed for mask in covering)
            if is_packed and not primitive.takes_documents(node.input):
                self._warn(
                    node, "mixes the documents of a sequence", "give it one document at a time"
                )
            elif covering and primitive.positions == "mixed":
                self._warn(
                    node,
                    "mixes padding in, and takes no mask",
                    "pad to one length outside the model, or leave it out",
                )
            elif len(covering) > 1:
                names = " and ".join(f"`{mask}`" for mask in covering)
                self._warn(node, f"could take {names}, so takes none", "give it `mask =`")
            elif covering:
                mask_type = (self._types[covering[0]],)
                read = ir.Read(span=node.span, input=node.input, output=mask_type, name=covering[0])
                node = node.with_parts((), mask=read)
        if node.mask and node.weights and output.time != time:
            self._warn(
                node,
                "changes the length, so the mask ends here",
                "give it a `padding` that keeps the length, and no `stride`",
            )
        return node, (origins - self._masks,)

    def _warn(self, node: ir.Apply, problem: str, fix: str) -> None:
        message = f"`{node.primitive.name}` {problem}"
        self.warnings[node.span] = Diagnostic("padding", message, node.span, fix, (), "warning")


def _union(*each: Origins) -> Origins:
    return tuple(frozenset().union(*alike) for alike in zip(*each, strict=True))


def _with_mask_arguments(body: ir.Node, name: str) -> ir.Node:
    """All uses of a shared part run one method, which takes any masks that differ as arguments."""
    uses = [node for node in body.walk() if isinstance(node, ir.Shared) and node.name == name]
    masks = [[node.mask for node in use.walk() if isinstance(node, ir.Apply)] for use in uses]
    names = [tuple(mask and mask.name for mask in column) for column in zip(*masks, strict=False)]
    if all(len(set(column)) == 1 for column in names):
        return body
    if len({mask.output[0].is_packed for own in masks for mask in own if mask}) > 1:
        message = f"`{name}` cannot take both padding and documents"
        raise error("sharing", message, uses[0].span, "give all its uses the same kind of mask")
    arguments = [
        next(filter(None, (own[number] for own in masks))).with_parts(
            (), name=f"keep#{name}{names.index(column)}", is_optional=True
        )
        if any(column)
        else None
        for number, column in enumerate(names)
    ]

    def renamed(node: ir.Node, remaining: Iterator[ir.Read | None]) -> ir.Node:
        if isinstance(node, ir.Apply):
            return node.with_parts((), mask=next(remaining))
        return node.with_parts([renamed(part, remaining) for part in node.parts])

    def rewritten(node: ir.Node) -> ir.Node:
        if not (isinstance(node, ir.Shared) and node.name == name):
            return node.with_parts(map(rewritten, node.parts))
        own = (each.mask for each in node.walk() if isinstance(each, ir.Apply))
        given = {a.name: mask for a, mask in zip(arguments, own, strict=True) if a}
        return node.with_parts([renamed(node.body, iter(arguments))], masks=tuple(given.items()))

    return rewritten(body)
