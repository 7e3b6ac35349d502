"""Starts and scales follow sizes, so that ordinary architectures need no hints."""

import math

import pytest
import torch
import torch.nn.functional as F

import modspec
from modspec.analysis.bounds.certificate import certify
from oracles import own_norm
from support import EXAMPLES, SPECS, check, net, scales

PARTS = """
param depth = 4
module Mlp = up: Linear(16) >> ReLU >> down: Linear(8)
module Block = Identity + (RMSNorm >> Mlp)
module Layer = Linear(8) >> 2 ** 0.5 * ReLU
"""


def stack(body, before=""):
    return net(f"first: Linear(8) >> {body} >> RMSNorm >> last: Linear(2)", before=PARTS + before)


def plan(source, **overrides):
    """Each weight's start and scale, in the order in which they act."""
    return [x for w in check(source, **overrides).weights for x in (w.start, w.scale)]


def rms(x):
    return x.square().mean().sqrt().item()


@pytest.mark.parametrize("factor", [1 / 8, 8])
def test_a_factor_before_a_normalisation_changes_no_step(factor):
    def source(factor):
        return net(f"a: Linear(8) >> {factor} * Identity >> RMSNorm >> b: Linear(2)")

    assert scales(source(factor)) == pytest.approx(scales(source(1)))


def test_a_small_input_is_made_up_for_only_if_a_normalisation_follows():
    assert scales(net("Identity / 8 >> a: Linear(8)")) == {"a.weight": 1}
    assert scales(net("Identity / 8 >> a: Linear(8) >> RMSNorm")) == {"a.weight": 1}


def test_a_weight_that_is_fed_a_large_input_starts_and_steps_smaller(load):
    source = net("a: Linear(8) >> 10 * Identity >> b: Linear(8)")
    assert plan(source) == pytest.approx([1, 1 / 2, 1 / 10, 1 / 20])
    x = torch.randn(50, 8)
    assert rms(load(source).Net()(x)) == pytest.approx(rms(x))


@pytest.mark.parametrize("kept", ["init = 1", "bound = 1", "mass = 0"])
def test_a_start_that_the_spec_settles_is_kept(kept):
    assert plan(net(f"a: Linear(8) >> 10 * Identity >> b: Linear(8, {kept})"))[2] == 1


@pytest.mark.parametrize("depth", [1, 4, 32])
def test_plain_residual_blocks_by_hand(depth):
    # The stream ends at size 2, and each of the four written weights has a quarter of the mass.
    block = [1, 1 / 2, 1 / depth, 1 / 2 / depth]
    expected = [1, 1 / 2, *block * depth, 1, 1 / 4]
    assert plan(stack("Repeat(depth, Block)"), depth=depth) == pytest.approx(expected)


@pytest.mark.parametrize(
    "block",
    [
        "Identity + (RMSNorm >> Mlp) / depth ** 0.5",
        "let skip = Identity in RMSNorm >> Mlp >> Identity + skip",
        "(RMSNorm >> Mlp >> Dropout(0)) + Identity",
    ],
)
def test_other_ways_to_write_a_block_train_alike(block, load):
    def trained(body):
        package, _ = load(stack(f"Repeat(depth, {body})"), depth=9), torch.manual_seed(0)
        model, x = package.Net().double(), torch.randn(5, 8).double()
        optimizer = package.NetOptimizer(model)
        for _ in range(3):
            optimizer.zero_grad()
            (model(x) - x[:, :2]).square().sum().backward()
            optimizer.step()
        return model(x)

    torch.testing.assert_close(trained(block), trained("Block"), atol=1e-4, rtol=0)


def test_a_branch_that_starts_at_zero_has_the_same_steps():
    zeroed = stack("Repeat(depth, Block)").replace("down: Linear(8", "down: Linear(8, init = 0")
    assert scales(zeroed) == pytest.approx(scales(stack("Repeat(depth, Block)")))


@pytest.mark.parametrize("depth", [2, 50])
def test_hes_factor_is_not_taken_for_growth(depth):
    source = net("first: Linear(8) >> Repeat(depth, Layer) >> last: Linear(2)", before=PARTS)
    expected = [1, 1 / 3, *[1, 1 / 3 / depth] * depth, 1, 1 / 3]
    assert plan(source, depth=depth) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("body", ["Block", "Layer", "Residual(1 / depth, Mlp)", "Block >> RMSNorm"])
@pytest.mark.parametrize(
    "recursion",
    [
        "if n == 0 then Identity else Body >> Stack(n - 1)",
        "if n == 0 then Identity else Stack(n - 1) >> Body",
        "if n == 1 then Body else Body >> Stack(n - 1)",
        "if n == 1 then Body else Stack(n // 2) >> Stack(n - n // 2)",
        "if n == 0 then Identity else Other(n)\nmodule Other(n) = Body >> Stack(n - 1)",
    ],
)
def test_a_stack_means_the_same_by_recursion(body, recursion):
    before = f"module Body = {body}\nmodule Stack(n) = {recursion}"
    repeated, recurring = (stack(each, before) for each in ("Repeat(depth, Body)", "Stack(depth)"))
    assert plan(recurring, depth=5) == pytest.approx(plan(repeated, depth=5))
    assert check(recurring).transfers == check(repeated).transfers == {"depth": True}


def test_what_ends_a_recursion_keeps_its_own_mass():
    before = "module Stack(n) = if n == 0 then Linear(2) else Block >> Stack(n - 1)"
    assert check(net("Stack(9)", before=PARTS + before)).weights[-1].share == pytest.approx(1 / 3)


def test_a_module_inside_its_own_argument_is_no_recursion():
    before = "module Wrap(f) = Linear(8) >> f\nmodule Inner = Wrap(ReLU)"
    assert list(scales(net("Wrap(Inner) >> Linear(2)", before=before)).values()) == [1 / 3] * 3


def test_a_stack_inside_a_branch_has_a_stream_of_its_own():
    source = stack("Repeat(depth, Identity + (RMSNorm >> Repeat(3, Block) >> Linear(8)))")
    assert {w.start for w in check(source).weights if "down" in w.key} == {1 / 3}


@pytest.mark.parametrize("width", [32, 512])
@pytest.mark.parametrize(
    "spec", [SPECS / "ordinary/tied.mod", EXAMPLES / "gpt2.mod", EXAMPLES / "llama.mod"]
)
def test_a_tied_model_starts_near_a_uniform_guess(spec, width):
    extra = {"kv_heads": 1, "hidden": 16} if spec.stem == "llama" else {}
    package = modspec.load(spec, vocab=65, width=width, depth=1, heads=2, **extra)
    model, tokens = getattr(package, package.__all__[0])(), torch.randint(65, (2, 4, 16))
    loss = F.cross_entropy(model(tokens[0]).flatten(0, 1), tokens[1].flatten())
    assert loss.item() < math.log(65) + 1


def test_without_a_gain_the_tied_table_starts_small_and_its_positions_with_it():
    body = "table + (rows: Positions(8, 64)) >> RMSNorm >> 64 * Unembed(table)"
    source = net(body, "index[8]", "shared table = Embed(9, 64)")
    assert plan(source)[::2] == pytest.approx([4 / 64] * 2)


def test_factors_on_both_uses_of_a_table_are_each_offset_once():
    body = "8 * table >> RMSNorm >> Gain >> 64 * Unembed(table)"
    source = net(body, "index[8]", "shared table = Embed(9, 64)")
    assert plan(source)[::2] == pytest.approx([1 / 8, 1 / 2])


def test_a_stream_is_lifted_clear_of_a_normalisations_eps(load):
    source = net(
        "Linear(8) / 1e4 >> Repeat(4, Block)", before=PARTS.replace("RMSNorm", "LayerNorm")
    )
    model = load(source.rstrip() + " >> LayerNorm").Net()
    assert rms(model(torch.randn(50, 8))) > 0.05


def test_weights_start_as_planned_however_they_are_reset(load):
    source = stack("Repeat(depth, Block) >> 3 * Identity >> Gain >> Linear(8, init = 0.25)")
    with torch.device("meta"):
        empty = load(source).Net()
    empty.to_empty(device="cpu").reset_parameters()
    fresh, piecemeal = load(source).Net(), load(source).Net()
    for module in piecemeal.modules():
        getattr(module, "reset_parameters", list)()
    weights = check(source).weights
    assert len({w.start for w in weights}) > 2
    for model in (fresh, empty, piecemeal):
        found = [own_norm(w, model.state_dict()[w.key]) for w in weights]
        assert found == pytest.approx([w.start for w in weights], rel=1e-5)


@pytest.mark.parametrize(
    "body",
    [
        "Repeat(8, Linear(8) >> GELU)",
        "Linear(8) / 4 >> Repeat(8, Identity + Linear(8) / 40)",
        "Repeat(8, Residual(1 / 8, Linear(8) >> GELU >> RMSNorm(eps = 1)))",
    ],
)
def test_a_confined_model_is_planned_for_its_worst_case(body):
    report = check(net("Body(bound = 1)", before=f"module Body = {body}"))
    assert report.verdict == "certified"
    assert certify(report).bounds.weights <= 1 + 1e-9
