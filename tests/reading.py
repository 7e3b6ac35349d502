"""Runs a spec from its text, by the manual alone: with no parser, IR or rule of the compiler's."""

import operator
import re
from fractions import Fraction
from types import SimpleNamespace
from typing import NamedTuple

import torch

from oracles import primitive
from support import ROOT

TOKEN = re.compile(r'"[^"]*"|[\w.]+(?:(?<=\de)-\d+)?|>>|\*\*|//|[=!<>]=|\S')
DECLARATIONS = ("param", "input", "shared", "module", "model")
BINARY = {
    "or": (3, operator.or_), "and": (4, operator.and_),
    "==": (5, operator.eq), "!=": (5, operator.ne), "<": (5, operator.lt), ">": (5, operator.gt),
    "<=": (5, operator.le), ">=": (5, operator.ge), "+": (6, operator.add), "-": (6, operator.sub),
    "*": (7, operator.mul), "/": (7, operator.truediv), "//": (7, operator.floordiv),
    "%": (7, operator.mod), "**": (9, operator.pow), ">>": (1, None),
}  # fmt: skip
SIGNATURES = {
    name: [each.partition(" = ")[::2] for each in arguments.split(", ") if each]
    for name, arguments in re.findall(
        r"(?m)^\| `(\w+)\(?([^`)]*)", (ROOT / "docs" / "primitives.md").read_text("utf-8")
    )
}
MAKES = dict.fromkeys(("Embed", "Positions", "Parameter", "Patches", "Flatten", "Mean"), "float")
MAKES |= dict.fromkeys(("Unflatten", "Unpatches"), "image")
LAYERS = ("Linear", "Conv", "Embed", "Positions", "Parameter", "Gain", "Bias", "GRU", "BatchNorm")


class Parser:
    """Gives nested tuples, each led by what it is."""

    def __init__(self, text):
        self.tokens = [*TOKEN.findall(re.sub(r"#.*", "", text)), "", ""][::-1]

    def take(self, expected=None):
        assert expected in (None, self.tokens[-1]), (expected, self.tokens[-1])
        return self.tokens.pop()

    def accept(self, token):
        return self.tokens[-1] == token and bool(self.take())

    def declarations(self):
        while kind := self.take():
            assert kind in DECLARATIONS
            name = self.take()
            if kind == "input":
                self.take(":")
                yield kind, name, self.take(), None
                while self.take() != "]":
                    pass
            else:
                parameters = self.arguments() if self.accept("(") else []
                self.take("=")
                yield kind, name, parameters, self.expression()

    def arguments(self):
        found = []
        while not self.accept(")"):
            name = self.take() if self.tokens[-2] == "=" else None
            self.accept("=")
            found.append((name, self.expression()))
            self.accept(",")
        return found

    def expression(self, least=0):
        left = self.operand()
        while (sign := self.tokens[-1]) in BINARY and BINARY[sign][0] >= least:
            left = self.take(), left, self.expression(BINARY[sign][0] + (sign != "**"))
        return left

    def operand(self):
        token = self.take()
        if self.accept(":"):
            return "label", token, self.expression(2)
        if token == "if":
            condition, _, chosen = self.expression(), self.take("then"), self.expression()
            self.take("else")
            return "if", condition, chosen, self.expression()
        if token == "let":
            name, _, value, _ = self.take(), self.take("="), self.expression(), self.take("in")
            return "let", name, value, self.expression()
        if token == "-":
            return "*", ("value", Fraction(-1)), self.expression(8)
        if token == "(":
            parts = [part for _, part in self.arguments()]
            return ("tuple", *parts) if parts[1:] else parts[0]
        if token[0].isalpha() and token not in ("true", "false"):
            return "call", token, self.arguments() if self.accept("(") else []
        return "value", literal(token)


def literal(token):
    known = {"true": True, "false": False, "…": None}
    return known[token] if token in known else token[1:-1] if token[0] == '"' else Fraction(token)


class Flow(NamedTuple):
    tensor: torch.Tensor
    kind: str

    def like(self, tensor):
        return Flow(tensor, self.kind)


class Reading:
    """A part is a function from a tuple of flows to another. Each use takes the next weights."""

    def __init__(self, text, state):
        self.declared = {name: (kind, *rest) for kind, name, *rest in Parser(text).declarations()}
        layers = {}
        for key, tensor in state.items():
            layer, _, name = key.rpartition(".")
            layers.setdefault(layer, {})[name] = tensor
        self.layers = list(layers.items())

    def __call__(self, *inputs):
        """No mask is given: pass each sequence without its padding."""
        kinds = {name: kind for name, (what, kind, _) in self.declared.items() if what == "input"}
        self.inputs = dict(zip(kinds, map(Flow, inputs, kinds.values()), strict=False))
        self.labels, self.expert = [], None
        shared = [name for name, (what, *_) in self.declared.items() if what == "shared"]
        self.waiting = [x for x in self.layers if x[0].split(".")[0] not in shared]
        (body,) = (body for what, _, body in self.declared.values() if what == "model")
        outputs = self.value(body, {})((next(iter(self.inputs.values())),))
        assert not self.waiting
        return [flow.tensor for flow in outputs]

    def value(self, tree, scope):
        form, *rest = tree
        if form == "value":
            return rest[0]
        if form == "if":
            return self.value(rest[1] if self.value(rest[0], scope) else rest[2], scope)
        if form == "call":
            return self.called(*rest, scope)
        if form == "label":
            return self.within(rest[0], self.value(rest[1], scope))
        if form == "let":
            name, bound = rest[0], self.value(rest[1], scope)
            if not callable(bound):
                return self.value(rest[2], scope | {name: bound})
            return lambda xs: self.value(rest[2], scope | {name: constant(bound(xs))})(xs)
        operands = [self.value(each, scope) for each in rest]
        if not any(map(callable, operands)):
            return tuple(operands) if form == "tuple" else Fraction(BINARY[form][1](*operands))
        if form == "tuple":
            return lambda xs: tuple(y for part in operands for y in part(xs))
        if form == ">>":
            return lambda xs: operands[1](operands[0](xs))
        return combined(BINARY[form][1], *operands)

    def within(self, label, part):
        def labelled(xs):
            self.labels.append(label)
            ys = part(xs)
            self.labels.pop()
            return ys

        return labelled

    def called(self, name, arguments, scope):
        if name in scope:
            return scope[name]
        what, parameters, body = self.declared.get(name, (None, None, None))
        if what == "param":
            return self.value(body, {})
        if what == "input":
            return lambda _: (self.inputs[name],)
        if what == "shared":
            return self.shared(name, self.value(body, {}))
        given = [(key, self.value(each, scope)) for key, each in arguments if key != "mask"]
        positional = [each for key, each in given if key is None]
        named = {key: x for key, x in given if key not in (None, "mass", "sensitivity", "bound")}
        if what == "module":
            inner = (
                dict(zip((key or tree[1] for key, tree in parameters), positional, strict=False))
                | named
            )
            for key, default in parameters:
                if key and key not in inner:
                    inner[key] = self.value(default, inner)
            return self.value(body, inner)
        if hasattr(self, name):
            return getattr(self, name)(*positional, **named)
        settings = {key: literal(default) for key, default in SIGNATURES[name] if default}
        settings |= (
            dict(zip((key for key, _ in SIGNATURES[name]), positional, strict=False)) | named
        )
        return self.primitive(name, {key: plain(each) for key, each in settings.items()})

    def shared(self, name, part):
        def use(xs):
            before = self.waiting, self.labels
            self.waiting, self.labels = [x for x in self.layers if x[0].split(".")[0] == name], []
            ys = part(xs)
            self.waiting, self.labels = before
            return ys

        use.table = name
        return use

    def weights(self):
        key, found = self.waiting.pop(0)
        steps = iter(key.split("."))
        assert all(str(label) in steps for label in self.labels), (key, self.labels)
        return found if self.expert is None else {name: x[self.expert] for name, x in found.items()}

    def primitive(self, name, settings):
        def apply(xs):
            own = self.weights() if name.startswith(LAYERS) else {}
            p, kind = SimpleNamespace(name=name, **settings), SimpleNamespace(kind=xs[0].kind)
            y = primitive(p, kind, *(x.tensor for x in xs), **own)
            return (Flow(y, MAKES.get(name, xs[0].kind)),)

        return apply

    def Identity(self):
        return lambda xs: xs

    def Repeat(self, n, body):
        def stack(xs):
            for index in range(int(n)):
                xs = self.within(index, body)(xs)
            return xs

        return stack

    def Residual(self, rate, branch):
        skip = combined(operator.mul, 1 - rate, self.Identity())
        return combined(operator.add, skip, combined(operator.mul, rate, branch))

    def Broadcast(self, part):
        return lambda xs: self.primitive("Expand", {})((*part(xs), *xs))

    def Split(self, count):
        return lambda xs: tuple(map(xs[0].like, xs[0].tensor.chunk(int(count), -1)))

    def Unembed(self, table):
        rows = dict(self.layers)[table.table]["weight"]
        return lambda xs: (xs[0].like(xs[0].tensor @ rows.T / rows.shape[1]),)

    def Experts(self, count, active, expert):
        def mixture(xs):
            logits, outputs = xs[0].tensor @ self.weights()["weight"].T, []
            waiting = self.waiting
            for self.expert in range(int(count)):
                self.waiting = waiting.copy()
                outputs.append(expert(xs)[0].tensor)
            self.expert = None
            chosen = torch.zeros_like(logits).scatter(-1, logits.topk(int(active)).indices, 1)
            gates = logits.softmax(-1) * chosen
            gates = gates / gates.sum(-1, keepdim=True) if active > 1 else gates
            return (xs[0].like((torch.stack(outputs, -1) * gates[..., None, :]).sum(-1)),)

        return mixture


def constant(flows):
    return lambda _: flows


def combined(function, *operands):
    def part(xs):
        found = [each(xs) if callable(each) else float(each) for each in operands]
        flows = next(each for each in found if isinstance(each, tuple))
        return tuple(
            flow.like(function(*(x[n].tensor if isinstance(x, tuple) else x for x in found)))
            for n, flow in enumerate(flows)
        )

    return part


def plain(value):
    if isinstance(value, tuple):
        return tuple(map(plain, value))
    if isinstance(value, Fraction):
        return int(value) if value.denominator == 1 else float(value)
    return value
