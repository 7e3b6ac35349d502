"""Writes the straight-line body of one `forward` method."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from modspec import ir
from modspec.analysis.decoding import Stream
from modspec.codegen.expressions import Binding, Code, batched, plus, times
from modspec.codegen.holders import holder_in
from modspec.codegen.precision import Widened
from modspec.primitives.base import Atom, Bond
from modspec.python_names import snake_case, unused
from modspec.shapes import Shape

_LONGEST_OPERAND = 44
_LONGEST_SUM = 64
_LONGEST_LINE = 92

Values = tuple[Code, ...]


@dataclass
class Variable:
    """Where a series may keep its current value. Branches get their own, so none is clobbered."""

    stem: str
    name: str | None = None


class Holder(NamedTuple):
    """A node that is a Python object, and the expression for that object."""

    node: ir.Node
    code: str


class ForwardWriter:
    """Values stay as expressions until they are needed twice or have grown too long."""

    def __init__(self, stream: Stream | None) -> None:
        """With a `stream`, the method keeps a past."""
        self.lines: list[str] = []
        self.values: dict[str, Values] = {}
        """The code for each input, `let` value and shared part that is in reach."""
        self._stream = stream
        self._names: set[str] = set()
        self._indent = ""
        self._sites: set[str] = set()
        self._loop_indices: list[str] = []

    @cached_property
    def past(self) -> str:
        """The name of the method's `CacheScope`."""
        return self.fresh("past")

    def write(
        self, body: ir.Node, inputs: Values, *, may_overwrite: bool, commits: bool = False
    ) -> None:
        keep = Variable("x", "x" if may_overwrite and inputs == (Code("x"),) else None)
        values = self._write(body, inputs, keep, None)
        if commits:
            values = self._named(values, keep, body.output)
            self._line(f"{self.past}.commit()")
        computed = any(not value.text.isidentifier() for value in values)
        self._line(f"return {', '.join(v.text for v in values)}", body.output if computed else ())

    def _write(self, node: ir.Node, x: Values, keep: Variable, holder: Holder | None) -> Values:
        if holder and node is holder.node and not isinstance(node, ir.Repeat):
            return self._call_object(node, x, keep, holder.code)
        match node:
            case ir.Apply(primitive=Bond() as bond):
                return (self._bond(node, bond, self._short(x, keep, node.input)),)
            case ir.Read():
                return self.values[node.name]
            case ir.Let(parts=(value, body)):
                x = self._named(x, keep, node.input)
                own = Variable(ir.written_name(node.name))
                computed = zip(self._write(value, x, own, holder), value.output, strict=True)
                self.values[node.name] = tuple(
                    self._assign(code, own if len(value.output) == 1 else Variable(own.stem), (t,))
                    for code, t in computed
                )
                return self._write(body, x, keep, holder)
            case ir.Shared():
                for name, mask in node.masks:
                    self.values[name] = self.values[mask.name] if mask else (Code("None"),)
                code = self.values[node.name][0].text
                passed = _element(node.body, code) if code.isidentifier() else None
                return self._write(node.body, x, keep, passed or Holder(holder_in(node.body), code))
            case ir.Series():
                for stage in node.parts:
                    x = self._write(stage, x, keep, holder)
                return x
            case ir.Parallel():
                x = self._named(x, keep, node.input)
                return tuple(out for part in node.parts for out in self._branch(part, x, holder))
            case ir.Sum():
                return self._sum(node, self._named(x, keep, node.input), holder)
            case ir.Scaled():
                x = self._short(self._write(node.body, x, keep, holder), keep, node.output)
                return tuple(times(node.factor, value) for value in x)
            case Widened():
                x = self._short(self._write(node.body, x, keep, holder), keep, node.output)
                return tuple(
                    Code(f"full_precision({v.text})", uses_weights=v.uses_weights) for v in x
                )
            case ir.Repeat():
                for indices, body in node.runs():
                    owner = holder.code if holder and node.weight_count else None
                    x = self._run(body, indices, x, keep, owner, whole=len(node.parts) == 1)
                return x
            case ir.Labelled() if node.weight_count:
                attribute = Holder(holder_in(node.body), f"self.{node.label}")
                return self._write(node.body, x, keep, attribute)
            case ir.Wrapper():
                return self._write(node.body, x, keep, holder)
        raise AssertionError(node)

    def _bond(self, node: ir.Apply, bond: Bond, x: Values) -> Code:
        arguments = [value.at_least(Binding.CALL) if bond.is_product else value.text for value in x]
        if bond.mixes_channels:
            pairs = zip(arguments, node.input, strict=True)
            arguments = [
                f"all_channels({code}, {t.channels})"
                if t.kind == "float" and not t.has_heads
                else code
                for code, t in pairs
            ]
        call = bond.emit(node.input, [*arguments, *self._keywords(node, bond.name.lower())])
        binding = Binding.PRODUCT if bond.is_product else Binding.CALL
        return Code(call, binding, any(value.uses_weights for value in x))

    def _keywords(self, node: ir.Apply, site: str) -> list[str]:
        keywords = [f"mask={self.values[node.mask.name][0].text}"] if node.mask else []
        is_cached = self._stream and self._stream.is_cached(node)
        return keywords + ([f"cache={self._scope(site)}"] if is_cached else [])

    def _scope(self, site: str) -> str:
        """Each place in the method has its own entry, for each turn of the loops around it."""
        self._sites.add(key := unused(site, self._sites, reserved=()))
        steps = ", ".join([f'"{key}"', *self._loop_indices])
        return f"{self.past}[{steps}]"

    def _call_object(self, node: ir.Node, x: Values, keep: Variable, callee: str) -> Values:
        if any(value.uses_weights for value in x):
            x = self._named(x, keep, node.input)
        arguments = [value.text for value in self._short(x, keep, node.input)]
        site = re.findall(r"[A-Za-z]\w*", callee)[-1]
        if self._stream and not self._stream.runs_through(node) and _is_plain_call(node):
            callee = f"{self._scope(site)}.once({callee})"
        if isinstance(node, ir.Apply) and isinstance(node.primitive, Atom):
            arguments += self._keywords(node, site)
            call = node.primitive.emit_call(node.input[0], callee, arguments)
        else:
            arguments += [value.text for need in node.needs for value in self.values[need.name]]
            if self._stream and self._stream.needs_cache(node):
                arguments.append(self._scope(site))
            call = f"{callee}({', '.join(arguments)})"
        if len(node.output) == 1:
            return (Code(call, uses_weights=True),)
        names = [self.fresh("y") for _ in node.output]
        self._line(f"{', '.join(names)} = {call}", node.output)
        return tuple(map(Code, names))

    def _branch(self, branch: ir.Node, x: Values, holder: Holder | None) -> Values:
        keep = Variable(_stem(branch))
        return self._named(self._write(branch, x, keep, holder), keep, branch.output)

    def _sum(self, node: ir.Sum, x: Values, holder: Holder | None) -> Values:
        total: Values = ()
        running = Variable("total")
        for term in node.parts:
            sign, keep = "+", Variable(_stem(term))
            if total and isinstance(term, ir.Scaled) and term.factor < 0:
                sign, term = "-", term.with_parts(term.parts, factor=-term.factor)
            values = self._write(term, x, keep, holder)
            if total and total[0].width + values[0].width > _LONGEST_SUM:
                total = self._named(total, running, node.output)
                values = self._short(values, keep, node.output)
            pairs = zip(total, values, strict=False)
            total = tuple(plus(left, sign, right) for left, right in pairs) or values
        return total

    def _run(
        self,
        body: ir.Node,
        indices: range,
        x: Values,
        keep: Variable,
        owner: str | None,
        *,
        whole: bool,
    ) -> Values:
        """Copies of a repeat's body, which the `ModuleList` called `owner` holds if it has any."""
        if body.input != body.output:
            return self._write(body, x, keep, _element(body, f"{owner}[{indices.start}]"))

        if len(x) == 1:
            carried: Values = (self._assign(x[0], keep, body.input),)
        else:
            carried, keep = tuple(Code(self.fresh("y")) for _ in x), Variable("y")
            self._assign_all(carried, x, body.input)
        element = self.fresh(_singular(owner)) if owner else "_"
        items = (
            f"{owner}{'' if whole else f'[{indices.start}:]'}"
            if owner
            else f"range({len(indices)})"
        )
        stream = self._stream
        is_counted = stream and (stream.needs_cache(body) or not stream.runs_through(body))
        outer_indices = self._loop_indices
        if is_counted:
            self._loop_indices = [*outer_indices, index := self.fresh("index")]
            self._line(
                f"for {index}, {element} in enumerate({items}):"
                if owner
                else f"for {index} in {items}:"
            )
        else:
            self._line(f"for {element} in {items}:")
        header, outer = len(self.lines), self._indent
        self._indent += "    "
        results = self._write(body, carried, keep, _element(body, element))
        self._loop_indices = outer_indices
        self._assign_all(carried, results, body.output)
        self._indent = outer
        if len(self.lines) == header:
            self.lines.pop()
        return carried

    def _short(self, x: Values, keep: Variable, shape: Shape) -> Values:
        too_long = sum(value.width for value in x) > _LONGEST_OPERAND
        return self._named(x, keep, shape) if too_long else x

    def _named(self, x: Values, keep: Variable, shape: Shape) -> Values:
        return tuple(
            value
            if value.text.isidentifier()
            else self._assign(value, keep if len(x) == 1 else Variable(keep.stem), (tensor,))
            for value, tensor in zip(x, shape, strict=True)
        )

    def _assign(self, value: Code, variable: Variable, shape: Shape) -> Code:
        variable.name = variable.name or self.fresh(variable.stem)
        if value.text != variable.name:
            self._line(f"{variable.name} = {value.text}", shape)
        return Code(variable.name)

    def _assign_all(self, targets: Values, values: Values, shape: Shape) -> None:
        left, right = (", ".join(code.text for code in side) for side in (targets, values))
        if left != right:
            self._line(f"{left} = {right}", shape)

    def fresh(self, stem: str) -> str:
        self._names.add(name := unused(stem, self._names))
        return name

    def _line(self, text: str, shape: Shape = ()) -> None:
        line = self._indent + text
        commented = f"{line}  # {batched(shape)}"
        self.lines.append(commented if shape and len(commented) <= _LONGEST_LINE else line)


def _is_plain_call(node: ir.Node) -> bool:
    """A tied head reads its table's weight, and does not call it."""
    return not (isinstance(node, ir.Apply) and node.primitive.name == "Unembed")


def _element(body: ir.Node, code: str) -> Holder | None:
    if not body.weight_count:
        return None
    node = holder_in(body)
    return Holder(node, f"cast(nn.ModuleList, {code})" if isinstance(node, ir.Repeat) else code)


def _singular(owner: str) -> str:
    label = owner.removeprefix("self.")
    return label[:-1] if label.isidentifier() and len(label) > 2 and label[-1] == "s" else "layer"


def _stem(branch: ir.Node) -> str:
    """A name for a branch's value: its first label, if it has one."""
    if isinstance(branch, ir.Labelled):
        return branch.label
    if isinstance(branch, ir.Call) and not branch.is_argument:
        return snake_case(branch.name)
    return next((stem for part in branch.parts if (stem := _stem(part)) != "y"), "y")
