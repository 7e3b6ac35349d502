"""Evaluates expressions to numbers, booleans and parts, expanding each module call."""

from collections import ChainMap
from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass, replace
from fractions import Fraction

from modspec import ir
from modspec.diagnostics import Note, Span, SpecError, error
from modspec.elaboration import arithmetic, parts
from modspec.elaboration.budget import Budget
from modspec.elaboration.builtins import with_modifier
from modspec.elaboration.parts import Feed, Part
from modspec.elaboration.values import MODIFIERS, Definition, Given, Value, as_part, wrong_value
from modspec.shapes import Shape
from modspec.syntax import tree

_NEEDS_MODULE = "to multiply by a number, write `2 * Identity`"
_MOST_CALL_NOTES = 4


@dataclass(frozen=True)
class Scope:
    """The names in force. Each is known to exist: `names.check_names` has run."""

    names: MutableMapping[str, Value]
    budget: Budget
    site: Span | None = None
    """Inside the prelude, the user's call, which takes the blame for everything."""

    def evaluate(self, expression: tree.Expression) -> Given:
        span = self.site or expression.span
        with self.budget.step(span):
            return Given(self._value(expression, span), span)

    def part(self, expression: tree.Expression, what: str) -> Part:
        return as_part(self.evaluate(expression), what, _NEEDS_MODULE)

    def _value(self, expression: tree.Expression, span: Span) -> Value:
        match expression:
            case tree.Number(text=text):
                return arithmetic.literal(text, span)
            case tree.Boolean(value=flag):
                return flag
            case tree.Reference(name=name):
                value = self.names[name]
                if isinstance(value, Part) and not self.site:
                    return parts.wrapped(ir.Call, value, span, name=name, is_argument=True)
                return value
            case tree.Call():
                return self._call(expression, span)
            case tree.Series(operands=stages):
                return parts.series([self.part(stage, "a stage") for stage in stages], span)
            case tree.Parallel(operands=branches):
                return parts.parallel([self.part(each, "a branch") for each in branches], span)
            case tree.Labelled(label=label, operands=(body,)):
                part = self.part(body, "what a label names")
                return parts.wrapped(ir.Labelled, part, span, label=label.text)
            case tree.Negation(operands=(operand,)):
                return _negated(self.evaluate(operand), span)
            case tree.Arithmetic():
                return self._arithmetic(expression, span)
        raise AssertionError(expression)

    def _call(self, call: tree.Call, span: Span) -> Part:
        callee = self.evaluate(call.callee)
        arguments: list[tuple[tree.Word | None, Given]] = []
        modifiers: dict[str, Given] = {}
        for keyword, expression in call.arguments:
            given = self.evaluate(expression)
            if keyword and keyword.text in MODIFIERS:
                modifiers[keyword.text] = given
            else:
                arguments.append((keyword, given))

        if isinstance(callee.value, Definition):
            part = callee.value.call(arguments, span)
        else:
            part = as_part(callee, f"`{call.callee.name}`, being called,", "to multiply, write `*`")
            if arguments:
                message = f"`{call.callee.name}` already has its arguments"
                raise error("arguments", message, span, "pass only `mass` or `sensitivity` here")
        for name, given in modifiers.items():
            part = with_modifier(name, given, part, span)
        return part

    def _arithmetic(self, chain: tree.Arithmetic, span: Span) -> Value:
        first, *others = operands = [self.evaluate(operand) for operand in chain.operands]
        signs = [operator.text for operator in chain.operators]
        if signs[0] in "+-" and any(isinstance(each.value, Part | Definition) for each in operands):
            fix = "to add a learned constant, use `Bias`"
            terms = [as_part(each, "what is added to a module", fix) for each in operands]
            for index, sign in enumerate(signs, start=1):
                if sign == "-":
                    terms[index] = parts.scaled(Fraction(-1), terms[index], terms[index].span)
            return parts.total(terms, span)
        for sign, right in zip(signs, others, strict=True):
            first = Given(_combined(sign, first, right, span), span)
        return first.value


def _negated(operand: Given, span: Span) -> Value:
    return _combined("*", Given(Fraction(-1), span), operand, span)


def _combined(sign: str, left: Given, right: Given, span: Span) -> Value:
    match left.value, sign, right.value:
        case Fraction() as a, _, Fraction() as b:
            return arithmetic.calculate(sign, a, b, span)
        case Fraction() as factor, "*", Part() | Definition():
            return parts.scaled(factor, as_part(right, "", ""), span)
        case Part() | Definition(), "*" | "/", Fraction() as number:
            factor = arithmetic.calculate(sign, Fraction(1), number, span)
            return parts.scaled(factor, as_part(left, "", ""), span)
    scalable = sign in ("*", "/") and not isinstance(left.value, bool)
    culprit = right if scalable or isinstance(left.value, Fraction) else left
    fix = "a module can be scaled by a number, added to a module, chained with `>>` or repeated"
    raise wrong_value(f"this operand of `{sign}`", "a number", culprit, fix)


def define(module: tree.Module, home: Scope, *, in_prelude: bool = False) -> Definition:
    """Make a module callable. Its body sees the names of `home`, and its own arguments."""
    name = module.name.text
    names = tuple(parameter.name.text for parameter in module.parameters)
    required = tuple(each.name.text for each in module.parameters if each.default is None)
    usage = f"it is called as `{name}({', '.join(names)})`"

    def instantiate(arguments: Mapping[str, Given], span: Span) -> Part:
        local: dict[str, Value] = {}
        scope = Scope(ChainMap(local, home.names), home.budget, span if in_prelude else None)
        try:
            for parameter, default in module.parameters:
                if parameter.text in arguments:
                    local[parameter.text] = arguments[parameter.text].value
                elif default:
                    local[parameter.text] = scope.evaluate(default).value
            body = scope.part(module.body, f"the body of `{name}`")
        except SpecError as failure:
            if in_prelude:
                raise SpecError([replace(d, help=usage) for d in failure.diagnostics]) from None
            raise _inside_call(failure, name, span) from None
        return body if in_prelude else _mention(name, body, span)

    return Definition(name, names, required, usage, instantiate)


def _mention(name: str, body: Part, span: Span) -> Part:
    call = parts.wrapped(ir.Call, body, span, name=name)

    def make(input: Shape, feed: Feed) -> ir.Node:
        try:
            return call.make(input, feed)
        except SpecError as failure:
            raise _inside_call(failure, name, span) from None

    return Part(span, make)


def _inside_call(failure: SpecError, name: str, span: Span) -> SpecError:
    (diagnostic,) = failure.diagnostics
    notes = (*diagnostic.notes, Note(span, f"inside this call of `{name}`"))
    return SpecError([replace(diagnostic, notes=notes[:_MOST_CALL_NOTES])])
