"""What each form of the language means."""

from fractions import Fraction

import pytest
import torch

from modspec import UsageError
from modspec.syntax.parser import parser
from support import check, net, scales


def test_the_grammar_has_no_conflicts():
    assert parser(strict=True).options.strict


@pytest.mark.parametrize(
    "expression",
    ["2 + 3 * 4", "-2 ** 2", "2 ** -1", "2 ** 3 ** 2", "7 // 2 * 2", "-7 % 3", "1 - 2 - 3",
     "8 / 4 / 2", "(1 + 2) * -3", "1e-3 + .5 + 1.", "50_257", "16 ** 0.5", "7.5 // 2", "--1"],
)  # fmt: skip
def test_arithmetic_is_pythons(expression):
    ((_, value),) = check(net("Linear(1)", before=f"param n = {expression}")).model.params
    assert float(value) == pytest.approx(eval(expression))


def test_arithmetic_is_exact():
    (weight,) = check(net("Linear(0.1 * 30 + 49 * (1 / 49))")).weights
    assert weight.weight.shape == (4, 8)


def test_overrides_reach_later_params():
    source = net("Linear(b, bias = flag)", before="param a = 2 param b = 3 * a param flag = false")
    report = check(source, a="4/3", flag="true")
    assert dict(report.model.params) == {"a": Fraction(4, 3), "b": 4, "flag": True}
    assert [w.weight.shape for w in report.weights] == [(4, 8), (4,)]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"widht": 1}, "did you mean `width`"),
        ({"width": "true"}, "must be a number"),
        ({"width": "wide"}, "must be a number"),
        ({"width": "1 +"}, "must be a number"),
        ({"width": "1e999999999"}, "out of range"),
        ({"flag": 1}, "must be `true` or `false`"),
    ],
)
def test_wrong_overrides(overrides, message):
    with pytest.raises(UsageError, match=message):
        check(net("Linear(width)", before="param width = 2 param flag = true"), **overrides)


def test_load_takes_python_values(load):
    source = net("Linear(n, bias = b) * c", before="param n = 1 param b = false param c = 1")
    model = load(source, n=3, b=True, c=1e-5).Net()
    x = torch.randn(2, 8)
    torch.testing.assert_close(model(x) * 1e5, model.linear(x))
    assert model.linear.bias.shape == (3,)


MLP = "module Mlp = up: Linear(8) >> down: Linear(8)\n"


@pytest.mark.parametrize(
    ("before", "body", "keys"),
    [
        ("", "Linear(2)", "linear"),
        ("", "Linear(2) >> Linear(2)", "linear1 linear2"),
        ("", "linear1: Linear(2) >> Linear(2) >> Linear(2)", "linear1 linear2 linear3"),
        ("", "a: -3 * Linear(2)", "a"),
        ("", "a: b: Linear(2)", "a.b"),
        ("", "a: (Linear(2) >> b: Linear(2))", "a.linear a.b"),
        ("", "a: ReLU >> a: ReLU >> a: Linear(2)", "a"),
        ("", "a: Repeat(2, Linear(3) >> ReLU)", "a.0 a.1"),
        ("", "Repeat(2, a: Linear(3))", "layers.0.a layers.1.a"),
        ("", "a: Repeat(2, Repeat(2, Linear(3)))", "a.0.0 a.0.1 a.1.0 a.1.1"),
        ("", "Repeat(0, Linear(3)) >> a: Linear(3)", "a"),
        ("", "input: Linear(2) >> model: Linear(2) >> torch: Linear(2)", "input model torch"),
        ("", "models: Linear(2) >> trueish: Linear(2)", "models trueish"),
        (MLP, "Mlp", "up down"),
        (MLP, "a: Residual(1/2, Mlp)", "a.up a.down"),
        (MLP, "Mlp >> Mlp", "mlp1.up mlp1.down mlp2.up mlp2.down"),
        (MLP, "up: Linear(8) >> Mlp", "up mlp.up mlp.down"),
        ("module Dense = Linear(8) >> ReLU", "a: Dense >> Dense", "a linear"),
        ("module Twice(f) = f >> f", "Twice(a: Linear(8))", "f1.a f2.a"),
    ],
)
def test_state_dict_keys(before, body, keys, load):
    expected = [f"{key}.weight" for key in keys.split()]
    assert list(scales(net(body, before=before))) == expected
    model = load(net(body, before=before)).Net()
    assert list(model.state_dict()) == expected
    model(torch.randn(2, 8)).sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_arguments_defaults_and_modules_as_arguments():
    before = "module Stack(Layer, a, b = 2 * a) = first: Layer(a) >> second: Layer(b, mass = 3)"
    report = check(net("Stack(Linear, a = 3)", before=before))
    assert [(w.weight.shape, w.share) for w in report.weights] == [((3, 8), 0.25), ((6, 3), 0.75)]


def test_a_spec_may_reuse_a_built_in_name():
    source = net("Residual(1/2, ReLU)", before="module ReLU = a: Linear(8) param Identity = 3")
    assert scales(source) == {"a.weight": 2}


def test_masses_are_immutable_and_nest():
    source = net("a: Mlp(mass = 6) >> b: Mlp >> c: Repeat(2, Mlp(mass = 9), mass = 2)", before=MLP)
    assert list(scales(source).values()) == pytest.approx([0.3] * 2 + [0.1] * 2 + [0.05] * 4)


def test_a_declared_sensitivity_replaces_the_paths_through_a_part_only():
    before = "module Loud = inner: Linear(8) >> 4 * Identity"
    source = net("first: Linear(8) >> Loud(sensitivity = 2)", before=before)
    assert scales(source) == {"first.weight": 1 / 4, "inner.weight": 1 / 8}
    assert "the declared `sensitivity = 2` is right (line 3)" in map(str, check(source).assumptions)


def test_a_declared_sensitivity_settles_a_repeat():
    assert (
        check(net("Linear(8) >> Repeat(40, Gain >> GELU, mass = 2, sensitivity = 1)")).sensitivity
        == 1
    )


def test_attention_weighs_each_input_by_the_others_sizes():
    qkv = "(2 * (q: Linear(8)), (k: Linear(8)) / 2, 3 * (v: Linear(8)))"
    found = scales(net(f"{qkv} >> Attend(scale = 5)", "float[?time, 8]"))
    reach = {"q": 2 * 5 * 3 * 1, "k": 5 * 3 * 2 / 2, "v": 3}  # k's size of 1/2 counts as 1.
    assert found == pytest.approx({f"{name}.weight": 1 / 3 / s for name, s in reach.items()})


def test_biases_and_frozen_weights_may_be_fed_any_size():
    report = check(net("3 * Identity >> Bias >> Linear(2, mass = 0)"))
    assert any("biases" in assumption.text for assumption in report.assumptions)
    assert [w.scale for w in report.weights] == [1, 0]


def test_tuples_are_flat_and_can_be_scaled_added_and_repeated(load):
    three = "((a: Linear(8), Tanh), Identity)"
    body = f"{three} >> Repeat(2, (Attend >> (Identity, Abs, -Identity)) / 2 + Identity / 2)"
    model, x = load(net(body, "float[3, 8]")).Net(), torch.randn(2, 3, 8)
    values = [model.a(x), x.tanh(), x]
    for _ in range(2):
        y = (values[0] @ values[1].mT / 8).softmax(-1) @ values[2]
        values = [(new + old) / 2 for new, old in zip([y, y.abs(), -y], values, strict=True)]
    torch.testing.assert_close(list(model(x)), values)


def test_an_unused_input_is_a_warning(load):
    with pytest.warns(UserWarning, match="`y` is never used"):
        load("input x: float[8] input y: float[2] model Net = Linear(2)")
