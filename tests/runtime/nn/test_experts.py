"""Mixtures of experts, against one MLP for each expert in plain torch."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from support import assert_identical, check, errors, net, snapshot


def mixture(count=4, active=2, options=""):
    expert = "up: Linear(12, bias = true) >> GELU >> down: Linear(8)"
    return net(f"Experts({count}, {active}, {expert}{options})", "float[?time, 8]")


def by_hand(model, x, active, *, normalize):
    up, down, tokens = model.experts.up, model.experts.down, x.flatten(0, 1)
    gates, chosen = model.router(tokens).softmax(-1).topk(active)
    gates = gates / gates.sum(-1, keepdim=True) if normalize else gates
    total = torch.zeros_like(tokens)
    for expert in range(len(up.weight)):
        rows, slots = (chosen == expert).nonzero(as_tuple=True)
        hidden = F.gelu(F.linear(tokens[rows], up.weight[expert], up.bias[expert]))
        total = total.index_add(
            0, rows, gates[rows, slots, None] * F.linear(hidden, down.weight[expert])
        )
    return total.view_as(x)


def gradients(model, x, run):
    return torch.autograd.grad(run(x).sin().sum(), [x, *model.parameters()])


@pytest.mark.parametrize(
    ("count", "active", "options", "normalize"),
    [(4, 2, "", True), (4, 1, "", False), (32, 3, ", normalize = false", False), (3, 3, "", True)],
)
def test_outputs_and_gradients(count, active, options, normalize, load):
    model = load(mixture(count, active, options)).Net().double().eval()
    torch.nn.init.normal_(model.experts.up.bias)
    x = torch.randn(2, 5, 8, dtype=torch.float64, requires_grad=True)

    def plain(x):
        return by_hand(model, x, active, normalize=normalize)

    torch.testing.assert_close(model(x), plain(x))
    torch.testing.assert_close(gradients(model, x, model), gradients(model, x, plain))
    assert torch.autograd.gradgradcheck(model, x[:1, :2])


def test_an_expert_runs_only_on_its_own_tokens(load):
    package, x = load(mixture(32)), torch.randn(4, 50, 8)
    experts = package._runtime.nn.experts
    model, chosen = package.Net(), torch.randint(32, (4, 50, 2))
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        rows = experts.dispatch(x, chosen).flatten(0, -2)
        experts._products._init_fn(rows, model.experts.up.weight.mT, chosen)
    assert counter.get_total_flops() == 2 * (4 * 50 * 2) * 8 * 12


def test_each_expert_is_dualized_by_itself_and_an_idle_one_stays_put(load):
    package = load(mixture(4, 1))
    model = package.Net()
    optimizer = package.NetOptimizer(model, lr=1)
    plan = next(weight for weight in model.weight_plan if weight.key == "experts.up.weight")

    def step(x):
        before = snapshot(model)
        model.zero_grad()
        model(x).square().sum().backward()
        optimizer.step()
        return {key: before[key] - value for key, value in snapshot(model).items()}

    moved = step(torch.randn(4, 50, 8))["experts.up.weight"]
    norms = torch.linalg.matrix_norm(moved, 2) / plan.radius
    assert norms.tolist() == pytest.approx([plan.scale] * 4, rel=1e-3)

    token = torch.randn(1, 1, 8)
    is_busy = F.one_hot(model.router(token).argmax(), 4).bool()
    for key, change in step(token).items():
        if key.startswith("experts"):
            assert_identical(change.flatten(1).any(1), is_busy)


def test_balancing_adds_the_gradient_of_the_usual_loss(load):
    model, x = (
        load(mixture(options=", balance = 0.5")).Net().double(),
        torch.randn(3, 9, 8).double(),
    )
    found = {}
    model.router.register_forward_hook(lambda _, __, logits: found.update(logits=logits))
    plain, balanced = (
        torch.autograd.grad(model.train(mode)(x).sin().sum(), found["logits"])[0]
        for mode in (False, True)
    )
    logits = found["logits"].detach().requires_grad_()
    loads = F.one_hot(logits.topk(2).indices, 4).double().mean((0, 1, 2))
    (usual,) = torch.autograd.grad(4**2 * (logits.softmax(-1) * loads).sum(), logits)
    torch.testing.assert_close(balanced - plain, 0.5 * plain.square().mean().sqrt() * usual)


@pytest.mark.parametrize(
    ("balance", "is_even"), [(", balance = 1", True), (", balance = 0", False)]
)
def test_balancing_keeps_every_expert_at_work(balance, is_even, load):
    package = load(mixture(8, 2, balance))
    model = package.Net()
    optimizer = package.NetOptimizer(model, lr=0.1)
    for _ in range(150):
        x = 0.9 + 0.4 * torch.randn(4, 64, 8)
        model.zero_grad()
        F.mse_loss(model(x), x.sin()).backward()
        optimizer.step()
    loads = model.router(x).topk(2).indices.flatten().bincount(minlength=8)
    assert bool(loads.min() > loads.sum() / 8 / 4) == is_even


def test_checkpointing_compiling_and_exporting_change_nothing(load):
    model, x = load(mixture()).Net(), torch.randn(2, 5, 8, requires_grad=True)
    expected = gradients(model, x, model)
    for run in (
        lambda x: checkpoint(model, x, use_reentrant=False),
        torch.compile(model, fullgraph=True, backend="aot_eager"),
    ):
        torch.testing.assert_close(gradients(model, x, run), expected)
    exported, other = torch.export.export(copy.deepcopy(model).eval(), (x,)), torch.randn_like(x)
    torch.testing.assert_close(exported.module()(other), model(other))


def test_the_verdict_says_what_routing_assumes():
    [assumed] = [each for each in check(mixture()).assumptions if each.underlies_bounds]
    assert "another expert" in assumed.text


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("Experts(4, 5, Linear(8))", "from 1 to 4"),
        ("Experts(4, 2, Gain)", "`Gain` cannot be in an expert"),
        ("Experts(4, 2, Linear(8) >> Rope)", "`Rope` cannot be in an expert"),
        ("Experts(4, 2, Linear(8) >> Heads(2))", "`Heads` cannot be in an expert"),
        ("Experts(4, 2, Experts(2, 1, Linear(8)))", "`Experts` cannot be in an expert"),
        ("Experts(4, 2, Linear(8), router = Linear(3))", "a logit for each of 4"),
        ("Experts(4, 2, Linear(8), router = Mean >> Linear(4))", "a choice for each token"),
        ("Experts(4, 2, x >> Linear(8))", "an output of the tokens"),
        ("Experts(4, 2, Linear(8) + x)", "cannot add"),
        ("Experts(4, 2, Linear(8), balance = -1)", "0 or more"),
    ],
)
def test_what_cannot_be_routed_is_named(body, cause):
    assert cause in errors(net(body, "float[?time, 8]"))[0].message
