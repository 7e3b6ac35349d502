"""Evaluates expressions to numbers, booleans and parts, expanding each module call."""

import functools
from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

from modspec import ir
from modspec.diagnostics import Note, Span, SpecError, each_of, error
from modspec.elaboration import arithmetic, parts
from modspec.elaboration.budget import Budget
from modspec.elaboration.builtins import with_modifier
from modspec.elaboration.parts import Builder, Part
from modspec.elaboration.values import (
    MODIFIERS,
    Definition,
    Given,
    Mention,
    Value,
    as_part,
    wrong_value,
)
from modspec.formulas import Number
from modspec.primitives.elementwise import Offset
from modspec.primitives.joining import Multiply
from modspec.shapes import Shape
from modspec.syntax import tree

_NEEDS_MODULE = "to multiply by a number, write `2 * Identity`"
_MOST_CALL_NOTES = 4


@dataclass(frozen=True)
class Scope:
    """The names in force. Each is known to exist: `names.check_names` has run."""

    names: MutableMapping[str, Value | Mention]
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
            case tree.Text(text=text):
                return text
            case tree.Boolean(value=flag):
                return flag
            case tree.Reference(name=name):
                value = self.names[name]
                if isinstance(value, Mention):
                    return value.at(span)
                if isinstance(value, Part) and not self.site:
                    return parts.wrapped(ir.Call, value, span, name=name, is_argument=True)
                return value
            case tree.Call():
                return self._call(expression, span)
            case tree.Series(operands=stages):
                return parts.series(each_of(stages, lambda each: self.part(each, "a stage")), span)
            case tree.Parallel(operands=branches):
                return _bracketed(each_of(branches, self.evaluate), span)
            case tree.Conditional(operands=(condition, then, otherwise)):
                return self.evaluate(then if self._truth(condition) else otherwise).value
            case tree.Not(operands=(operand,)):
                return not self._truth(operand)
            case tree.Binding():
                return self._let(expression, span)
            case tree.Labelled(label=label, operands=(body,)):
                part = self.part(body, "what a label names")
                return parts.wrapped(ir.Labelled, part, span, label=label.text)
            case tree.Negation(operands=(operand,)):
                return _negated(self.evaluate(operand), span)
            case tree.Arithmetic():
                return self._arithmetic(expression, span)
        raise AssertionError(expression)

    def _truth(self, condition: tree.Expression) -> bool:
        given = self.evaluate(condition)
        if not isinstance(given.value, bool):
            raise wrong_value(
                "a condition", "`true` or `false`", given, "compare it, as in `n > 0`"
            )
        return given.value

    def _let(self, binding: tree.Binding, span: Span) -> Value:
        given, (name, _) = self.evaluate(binding.operands[0]), binding.name

        def inside(value: Value | Mention) -> Scope:
            return replace(self, names=ChainMap({name: value}, self.names))

        if not isinstance(given.value, Part | Definition):
            return inside(given.value).evaluate(binding.operands[1]).value
        unique = f"{name}#{self.budget.steps}"
        scope = inside(Mention(functools.partial(parts.read, unique)))
        body = scope.part(binding.operands[1], "what follows `in`")
        return parts.let(unique, as_part(given, "", ""), body, span)

    def _call(self, call: tree.Call, span: Span) -> Part:
        callee = self.evaluate(call.callee)
        arguments: list[tuple[tree.Word | None, Given]] = []
        modifiers: dict[str, Given] = {}
        values = each_of(call.arguments, lambda argument: self.evaluate(argument.value))
        for (keyword, _), given in zip(call.arguments, values, strict=True):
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
                raise error(
                    "arguments", message, span, "pass only `mass`, `sensitivity` or `bound`"
                )
        for name in filter(modifiers.__contains__, MODIFIERS):
            part = with_modifier(name, modifiers[name], part, span)
        return part

    def _arithmetic(self, chain: tree.Arithmetic, span: Span) -> Value:
        signs = [operator.text for operator in chain.operators]
        if signs[0] in ("and", "or"):
            return (all if signs[0] == "and" else any)(map(self._truth, chain.operands))
        first, *others = operands = each_of(chain.operands, self.evaluate)
        if signs[0] in "+-" and any(isinstance(each.value, Part | Definition) for each in operands):
            return _sum(["+", *signs], operands, span)
        for sign, right in zip(signs, others, strict=True):
            first = Given(_combined(sign, first, right, span), span)
        return first.value


def _sum(signs: Sequence[str], operands: Sequence[Given], span: Span) -> Part:
    """Of modules, and of any numbers among them."""
    terms, constant = [], Fraction(0)
    for sign, given in zip(signs, operands, strict=True):
        if isinstance(given.value, Fraction):
            constant = arithmetic.calculate(sign, constant, given.value, span)
        else:
            term = as_part(given, "what is added to a module", "add a number or another module")
            terms.append(term if sign == "+" else parts.scaled(Fraction(-1), term, term.span))
    total = parts.total(terms, span) if len(terms) > 1 else terms[0]
    if len(terms) == len(operands):
        return total
    offset = parts.primitive(Offset(value=float(constant)), span, reals=(("value", constant),))
    return parts.series([total, offset], span)


def _bracketed(items: Sequence[Given], span: Span) -> Value:
    numbers = tuple(each.value for each in items if isinstance(each.value, Fraction))
    if len(numbers) == len(items):
        return numbers
    return parts.parallel([as_part(each, "a branch", _NEEDS_MODULE) for each in items], span)


def _negated(operand: Given, span: Span) -> Value:
    return _combined("*", Given(Fraction(-1), span), operand, span)


def _combined(sign: str, left: Given, right: Given, span: Span) -> Value:
    match left.value, sign, right.value:
        case Fraction() as a, _, Fraction() as b if sign in arithmetic.COMPARISONS:
            return bool(arithmetic.COMPARISONS[sign](a, b))
        case bool(p), "==" | "!=", bool(q):
            return (p == q) == (sign == "==")
        case Part() | Definition(), "*", Part() | Definition():
            pair = parts.parallel([as_part(left, "", ""), as_part(right, "", "")], span)
            return parts.series([pair, parts.primitive(Multiply(), span)], span)
        case Fraction() as a, _, Fraction() as b:
            return arithmetic.calculate(sign, a, b, span)
        case Fraction() as factor, "*", Part() | Definition():
            return parts.scaled(factor, as_part(right, "", ""), span)
        case Part() | Definition(), "*" | "/", Fraction() as number:
            factor = arithmetic.calculate(sign, Fraction(1), number, span)
            return parts.scaled(factor, as_part(left, "", ""), span)
    scalable = sign in ("*", "/") and isinstance(left.value, Part | Definition)
    culprit = right if scalable or isinstance(left.value, Fraction) else left
    fix = (
        "a module can be scaled, added to or multiplied by another, chained with `>>`, or repeated"
    )
    raise wrong_value(f"this operand of `{sign}`", "a number", culprit, fix)


def define(
    module: tree.Module, home: Scope, recursion: str | None = None, *, in_prelude: bool = False
) -> Definition:
    """Make a module callable. Its body sees the names of `home`, and its own arguments."""
    name = module.name.text
    names = tuple(parameter.name.text for parameter in module.parameters)
    required = tuple(each.name.text for each in module.parameters if each.default is None)
    usage = f"it is called as `{name}({', '.join(names)})`"

    def instantiate(arguments: Mapping[str, Given], span: Span) -> Part:
        local: dict[str, Value | Mention] = {}
        scope = Scope(ChainMap(local, home.names), home.budget, span if in_prelude else None)
        try:
            for parameter, default in module.parameters:
                if parameter.text in arguments:
                    local[parameter.text] = arguments[parameter.text].value
                elif default:
                    local[parameter.text] = scope.evaluate(default).value
                if isinstance(number := local[parameter.text], Fraction):
                    local[parameter.text] = arithmetic.named(parameter.text, number)
            body = scope.part(module.body, f"the body of `{name}`")
        except SpecError as failure:
            if in_prelude and failure.diagnostics[0].code != "too-large":
                raise SpecError([replace(d, help=usage) for d in failure.diagnostics]) from None
            raise _inside_call(failure, name, span) from None
        return body if in_prelude else _mention(name, body, span, recursion, local)

    return Definition(name, names, required, usage, instantiate)


def _mention(
    name: str, body: Part, span: Span, recursion: str | None, given: Mapping[str, Value | Mention]
) -> Part:
    numbers = tuple(each.formula for each in given.values() if isinstance(each, Number))
    words = [each.name for each in given.values() if isinstance(each, Definition)]
    words = [w for w in words if w != "Identity"] + [n for n, each in given.items() if each is True]
    call = parts.wrapped(
        ir.Call, body, span, name=name, recursion=recursion, numbers=numbers, words=tuple(words)
    )

    def make(input: Shape, feed: Builder) -> ir.Node:
        try:
            return call.make(input, feed)
        except SpecError as failure:
            raise _inside_call(failure, name, span) from None

    return Part(span, make)


def _inside_call(failure: SpecError, name: str, span: Span) -> SpecError:
    call = Note(span, f"inside this call of `{name}`")
    return SpecError(
        [
            replace(each, notes=tuple(dict.fromkeys([*each.notes, call]))[:_MOST_CALL_NOTES])
            for each in failure.diagnostics
        ]
    )
