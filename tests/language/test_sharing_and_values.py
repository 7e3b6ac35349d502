"""Several inputs, `let`, `shared`, `use`, conditionals and bonds of the user's own."""

import pytest
import torch

import modspec
from modspec.commands.cli import main
from modspec.files import SpecFile
from support import assert_identical, check, errors, net, scales, set_gradients, step_taken


def test_inputs_are_arguments_and_can_be_named_anywhere(load):
    source = """
        input x: float[4]
        input y: float[2]
        module Mix = a: Linear(4) >> b: Linear(4) / 2 + x / 2
        model Net = (Tanh >> mix: Mix, y >> c: Linear(3))
    """.replace("b: Linear(4) / 2", "(b: Linear(4)) / 2")
    model, x, y = load(source).Net(), torch.randn(5, 4), torch.randn(5, 2)
    expected = (model.mix.b(model.mix.a(x.tanh())) + x) / 2, model.c(y)
    torch.testing.assert_close(model(x, y=y), expected)


def test_a_value_is_computed_once_and_its_paths_add_up(load):
    source = net("Repeat(3, (Linear(8) + memory) / 2)", before="let memory = a: Linear(8)")
    assert scales(source)["a.weight"] == pytest.approx(1 / 2 / (1 / 2 + 1 / 4 + 1 / 8))
    model, calls = load(source).Net(), []
    model.a.register_forward_hook(lambda *_: calls.append(1))
    model(torch.randn(2, 8))
    assert calls == [1]


def test_a_local_value_is_a_skip_and_is_scoped_by_the_text(load):
    before = "module Around(f) = let skip = Abs in f >> Identity - skip"
    model = load(net("Bias >> let skip = Identity in Around(Tanh >> Around(skip))", before=before))
    x = torch.randn(2, 8)
    torch.testing.assert_close(model.Net()(x), x - x.tanh().abs() - x.abs())


def test_let_names_numbers_too():
    assert check(net("let n = 2 + 1 in Linear(n * n)")).weights[0].weight.shape == (9, 8)


def test_a_shared_weight_has_the_sum_of_shares_over_the_sum_of_paths():
    source = net("s(mass = 3) >> (a: Linear(8)) / 4 >> s", before="shared s = Linear(8)")
    assert scales(source) == pytest.approx({"s.weight": (4 / 5) / (1 / 4 + 1), "a.weight": 4 / 5})


TIED = net("table >> a: Linear(8) >> Unembed(table)", "index[?t]", "shared table = Embed(5, 8)")


def test_a_tied_head_is_one_weight_dualized_once(load):
    package = load(TIED)
    model, tokens = package.Net(), torch.randint(5, (2, 3))
    table = model.table.weight
    torch.testing.assert_close(model(tokens), model.a(table[tokens]) @ table.T / 8)
    set_gradients(model)
    step = step_taken(model, package.NetOptimizer(model, lr=1, weight_decay=0))["table.weight"]
    expected = table.grad / table.grad.square().mean(1, keepdim=True).sqrt() / 3
    torch.testing.assert_close(step.float(), expected)


def test_tied_weights_stay_tied_after_to_empty(load):
    package = load(TIED)
    with torch.device("meta"):
        model = package.Net()
    original, tokens = package.Net(), torch.randint(5, (2, 3))
    model.to_empty(device="cpu").load_state_dict(original.state_dict())
    assert list(model.state_dict()) == ["table.weight", "a.weight"]
    assert_identical(model(tokens), original(tokens))


@pytest.mark.parametrize(
    ("condition", "holds"),
    [("1 < 2", True), ("2 <= 1", False), ("1 / 3 == 2 / 6", True), ("1 != 1", False),
     ("2 > 1 and 1 >= 2", False), ("not 1 > 2 or 1 / 0 > 1", True), ("true == (1 < 2)", True)],
)  # fmt: skip
def test_conditions(condition, holds):
    (weight,) = check(net(f"if {condition} then Linear(1) else Linear(2)")).weights
    assert weight.weight.shape[0] == (1 if holds else 2)


def test_recursion_ends_with_an_if():
    before = "module Down(n) = if n == 1 then Linear(1) else Linear(n) >> Down(n // 2)"
    assert [w.weight.shape[0] for w in check(net("Down(8)", before=before)).weights] == [8, 4, 2, 1]
    endless = "module Up(n) = if n > 0 then Up(n + 1) >> Up(n + 1) else Linear(1)"
    assert [error.code for error in errors(net("Up(1)", before=endless))] == ["too-large"]


@pytest.fixture
def library(tmp_path, spec_file):
    (tmp_path / "lib").mkdir()
    spec_file("param width = 4 param hidden = 2 * width", "lib/sizes.mod")
    blocks = 'use "sizes.mod"\nmodule Layer(n) = Linear(n)\nmodule Mlp = a: Layer(hidden)\n'
    spec_file(blocks + net("Mlp"), "lib/blocks.mod")
    return lambda source, **params: SpecFile(spec_file(source)).check(params)


def test_a_used_file_brings_all_but_its_model(library):
    source = 'use "lib/blocks.mod" use "lib/sizes.mod" model Other = Mlp'
    assert library(source, width="3").weights[0].weight.shape == (6, 8)


def test_a_spec_replaces_what_it_declares_again(library):
    source = """
        use "lib/blocks.mod"
        param factor = 5
        param width = factor
        module Layer(n) = Linear(n, bias = true)
        model Other = Mlp
    """
    assert [w.weight.shape for w in library(source).weights] == [(10, 8), (10,)]


def test_an_error_in_a_used_file_is_shown_there(library):
    with pytest.raises(modspec.SpecError) as raised:
        library('use "lib/blocks.mod"\nmodel Other = Layer(0)')
    assert "--> lib/blocks.mod:2:26\n  |\n2 | module Layer(n) = Linear(n)" in str(raised.value)
    assert "2 | model Other = Layer(0)" in str(raised.value)


def test_files_that_use_each_other_are_refused(spec_file):
    spec_file('use "b.mod"', "a.mod")
    with pytest.raises(modspec.SpecError, match="ends up using itself"):
        modspec.load(spec_file('use "a.mod"', "b.mod"))


def test_compiling_never_runs_a_custom_bond(tmp_path, spec_file, monkeypatch, capsys):
    marker = tmp_path / "ran"
    code = f"open({str(marker)!r}, 'w').close()\ndef halve(x):\n    return x[..., ::2]\n"
    (tmp_path / "my_bonds.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    spec = spec_file(net('Linear(8) >> Custom("my_bonds.halve", 2, channels = 4) >> Bias'))
    assert main(["compile", str(spec)]) == 0
    assert "the constants declared for `my_bonds.halve` are right" in capsys.readouterr().out
    assert not marker.exists()
    assert modspec.load(spec).Net()(torch.randn(3, 8)).shape == (3, 4)
    assert scales(spec.read_text())["linear.weight"] == 1 / 4
