"""Writes the straight-line body of one `forward` method."""

import re
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

from modspec import ir
from modspec.analysis.decoding import Stream
from modspec.codegen.expressions import Binding, Code, plus, times
from modspec.codegen.holders import holder_in, undivided_head
from modspec.codegen.placeholders import Placeholders
from modspec.codegen.precision import Widened
from modspec.formulas import formula_of
from modspec.primitives.atoms import TiedHead
from modspec.primitives.base import Bond
from modspec.python_names import snake_case, unused

_LONGEST_OPERAND = 44
_LONGEST_SUM = 84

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

    def __init__(self, stream: Stream | None, placeholders: Placeholders) -> None:
        """With a `stream`, the method keeps a past."""
        self.lines: list[str] = []
        self.values: dict[str, Values] = {}
        """The code for each input, `let` value and shared part that is in reach."""
        self._stream, self._marks = stream, placeholders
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
            values = self._named(values, keep)
            self._line(f"{self.past}.commit()")
        self._line(f"return {', '.join(value.text for value in values)}")

    def _write(self, node: ir.Node, x: Values, keep: Variable, holder: Holder | None) -> Values:
        if holder and node is holder.node and not isinstance(node, ir.Repeat):
            return self._call_object(node, x, keep, holder.code)
        match node:
            case ir.Apply(primitive=Bond() as bond):
                is_wordy = node.input[0].kind == "image" and bond.least_normalized
                x = self._named(x, keep) if is_wordy else self._short(x, keep)
                return (self._bond(node, bond, x),)
            case ir.Read():
                return self.values[node.name]
            case ir.Let(parts=(value, body)):
                x = self._named(x, keep)
                own = Variable(ir.written_name(node.name))
                self.values[node.name] = tuple(
                    self._assign(code, own if len(value.output) == 1 else Variable(own.stem))
                    for code in self._write(value, x, own, holder)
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
                x = self._named(x, keep)
                return tuple(out for part in node.parts for out in self._branch(part, x, holder))
            case ir.Sum():
                return self._sum(node, self._named(x, keep), holder)
            case ir.Scaled() if logits := undivided_head(node):
                return self._write(logits, x, keep, holder)
            case ir.Scaled():
                x = self._short(self._write(node.body, x, keep, holder), keep)
                return tuple(times(node.factor, value, self._marks.hold) for value in x)
            case Widened():
                x = self._short(self._write(node.body, x, keep, holder), keep)
                return tuple(
                    Code(f"full_precision({v.text})", uses_weights=v.uses_weights) for v in x
                )
            case ir.Repeat():
                for (indices, body), copies in zip(node.runs(), node.counts, strict=True):
                    owner = holder.code if holder and node.has_layers else None
                    x = self._run(
                        body, indices.start, copies, x, keep, owner, whole=len(node.parts) == 1
                    )
                return x
            case ir.Labelled() if node.has_layers:
                attribute = Holder(holder_in(node.body), f"self.{node.label}")
                return self._write(node.body, x, keep, attribute)
            case ir.Wrapper():
                return self._write(node.body, x, keep, holder)
        raise AssertionError(node)

    def _bond(self, node: ir.Apply, bond: Bond, x: Values) -> Code:
        binding = {"+": Binding.SUM, "*": Binding.PRODUCT, None: Binding.CALL}[bond.operator]
        operand = Binding.CALL if bond.operator == "*" else Binding.SUM
        arguments, inputs = [value.at_least(operand) for value in x], self._marks.shape(node.input)
        if bond.mixes_channels:
            arguments = [
                f"all_channels({code}, {t.channels})"
                if t.kind == "float" and not t.has_heads and t.channels > 1
                else code
                for code, t in zip(arguments, inputs, strict=True)
            ]
        arguments += self._keywords(node, bond.name.lower())
        call = self._marks.primitive(node, bond).emit(inputs, arguments)
        return Code(call, binding, any(value.uses_weights for value in x))

    def _keywords(self, node: ir.Apply, site: str) -> list[str]:
        keywords = (
            [f"{node.mask_keyword}={self.values[node.mask.name][0].text}"] if node.mask else []
        )
        is_cached = self._stream and self._stream.is_cached(node)
        return keywords + ([f"cache={self._scope(site)}"] if is_cached else [])

    def _scope(self, site: str) -> str:
        """Each place in the method has its own entry, for each turn of the loops around it."""
        self._sites.add(key := unused(site, self._sites, reserved=()))
        steps = ", ".join([f'"{key}"', *self._loop_indices])
        return f"{self.past}[{steps}]"

    def _call_object(self, node: ir.Node, x: Values, keep: Variable, callee: str) -> Values:
        if any(value.uses_weights for value in x):
            x = self._named(x, keep)
        arguments = [value.text for value in self._short(x, keep)]
        site = re.findall(r"[A-Za-z]\w*", callee)[-1]
        if self._stream and not self._stream.runs_through(node) and _is_plain_call(node):
            callee = f"{self._scope(site)}.once({callee})"
        binding = Binding.CALL
        if isinstance(node, ir.Apply):
            arguments += self._keywords(node, site)
            layer, fed = self._marks.primitive(node, node.layer), self._marks.shape(node.input)[0]
            call = layer.emit_call(fed, callee, arguments)
            binding = Binding.PRODUCT if isinstance(layer, TiedHead) and layer.divides else binding
        else:
            arguments += [value.text for need in node.needs for value in self.values[need.name]]
            if self._stream and self._stream.needs_cache(node):
                arguments.append(self._scope(site))
            call = f"{callee}({', '.join(arguments)})"
        if len(node.output) == 1:
            return (Code(call, binding, uses_weights=True),)
        names = [self.fresh("y") for _ in node.output]
        self._line(f"{', '.join(names)} = {call}")
        return tuple(map(Code, names))

    def _branch(self, branch: ir.Node, x: Values, holder: Holder | None) -> Values:
        keep = Variable(_stem(branch))
        return self._named(self._write(branch, x, keep, holder), keep)

    def _sum(self, node: ir.Sum, x: Values, holder: Holder | None) -> Values:
        total: Values = ()
        running = Variable("total")
        for term in node.parts:
            sign, keep = "+", Variable(_stem(term))
            if total and isinstance(term, ir.Scaled) and _is_negative_literal(term.factor):
                sign, term = "-", term.with_parts(term.parts, factor=-term.factor)
            values = self._write(term, x, keep, holder)
            if total and total[0].width + values[0].width > _LONGEST_SUM:
                total = self._named(total, running)
                values = self._short(values, keep)
            pairs = zip(total, values, strict=False)
            total = tuple(plus(left, sign, right) for left, right in pairs) or values
        return total

    def _run(
        self,
        body: ir.Node,
        first: int,
        copies: int,
        x: Values,
        keep: Variable,
        owner: str | None,
        *,
        whole: bool,
    ) -> Values:
        """Copies of a repeat's body, which the `ModuleList` called `owner` holds if it has any."""
        if body.input != body.output:
            return self._write(body, x, keep, _element(body, f"{owner}[{first}]"))

        if len(x) == 1:
            carried: Values = (self._assign(x[0], keep),)
        else:
            carried, keep = tuple(Code(self.fresh("y")) for _ in x), Variable("y")
            self._assign_all(carried, x)
        element = self.fresh(_singular(owner)) if owner else "_"
        items = (
            f"{owner}{'' if whole else f'[{first}:]'}"
            if owner
            else f"range({self._marks.hold(formula_of(copies))})"
        )
        stream = self._stream
        is_counted = stream and (stream.needs_cache(body) or not stream.runs_through(body))
        outer_indices = self._loop_indices
        if is_counted:
            self._loop_indices = [*outer_indices, index := self.fresh("index")]
            targets, items = (
                (f"{index}, {element}", f"enumerate({items})") if owner else (index, items)
            )
        self._line(f"for {targets if is_counted else element} in {items}:")
        header, outer = len(self.lines), self._indent
        self._indent += "    "
        results = self._write(body, carried, keep, _element(body, element))
        self._loop_indices = outer_indices
        self._assign_all(carried, results)
        self._indent = outer
        if len(self.lines) == header:
            self.lines.pop()
        return carried

    def _short(self, x: Values, keep: Variable) -> Values:
        too_long = sum(value.width for value in x) > _LONGEST_OPERAND
        return self._named(x, keep) if too_long else x

    def _named(self, x: Values, keep: Variable) -> Values:
        return tuple(
            value
            if value.text.isidentifier()
            else self._assign(value, keep if len(x) == 1 else Variable(keep.stem))
            for value in x
        )

    def _assign(self, value: Code, variable: Variable) -> Code:
        variable.name = variable.name or self.fresh(variable.stem)
        if value.text != variable.name:
            self._line(f"{variable.name} = {value.text}")
        return Code(variable.name)

    def _assign_all(self, targets: Values, values: Values) -> None:
        left, right = (", ".join(code.text for code in side) for side in (targets, values))
        if left != right:
            self._line(f"{left} = {right}")

    def fresh(self, stem: str) -> str:
        self._names.add(name := unused(stem, self._names))
        return name

    def _line(self, text: str) -> None:
        self.lines.append(self._indent + text)


def _is_negative_literal(factor: Fraction) -> bool:
    return factor < 0 and not formula_of(factor).operands


def _is_plain_call(node: ir.Node) -> bool:
    """A tied head reads its table's weight, and does not call it."""
    return not (isinstance(node, ir.Apply) and isinstance(node.primitive, TiedHead))


def _element(body: ir.Node, code: str) -> Holder | None:
    if not body.has_layers:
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
