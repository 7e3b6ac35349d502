"""`bound = b` holds after every step, by an SVD's measure."""

import copy

import pytest
import torch

from oracles import own_norm
from support import assert_identical, check, net, set_gradients, snapshot

EVERY_ATOM = """
param b = 1
input tokens: index[?time]
input picture: image[4, 3, 3]
module Body =
    ((Embed(7, 8) + Positions(4, 8)) / 2 >> Linear(40, bias = true) >> Gain >> Linear(40)
        >> Linear(12, heads = 3) >> Linear(140) >> Linear(150) >> Linear(1),
     picture >> Conv2d(6, 2, groups = 2) >> Conv2d(4, (1, 2), per_tap = true) >> Bias)
model Net = Body(bound = b)
"""


def norms(source, model, **params):
    weights = model.state_dict()
    return torch.tensor([own_norm(w, weights[w.key]) for w in check(source, **params).weights])


@pytest.mark.parametrize("constraint", ["ball", "manifold"])
@pytest.mark.parametrize("lr", [1e-4, 0.3, 3, 30, 1e4, 1e25])
@pytest.mark.parametrize("bound", [0.25, 1, 3])
def test_every_kind_of_atom_at_any_rate(bound, lr, constraint, load):
    package = load(EVERY_ATOM, b=bound)
    model = package.Net()
    optimizer = package.NetOptimizer(model, lr, constraint=constraint)
    for step in range(6):
        assert norms(EVERY_ATOM, model, b=bound).max() <= bound * (1 + 5e-6)
        set_gradients(model, seed=step // 4)  # A steady push, and then a turn.
        optimizer.step()
    assert bound * (0.99 if lr > 10 else 0.3) < norms(EVERY_ATOM, model, b=bound).max()


@pytest.mark.parametrize("constraint", ["ball", "manifold"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_weights_that_start_far_outside_with_cudas_algorithm(dtype, constraint, load, request):
    package = load(EVERY_ATOM)
    request.getfixturevalue("gpu_tuning")
    model = package.Net().to(dtype)
    optimizer = package.NetOptimizer(model, torch.tensor(0.1), constraint=constraint)
    for factor in (1.05, 2, 1000):
        model.load_state_dict({key: factor * value for key, value in model.state_dict().items()})
        set_gradients(model)
        optimizer.step()
        assert norms(EVERY_ATOM, model).max() <= 1 + 5e-6


def test_a_bound_that_is_not_reached_changes_nothing(load):
    free, bounded = load(EVERY_ATOM.replace("(bound = b)", "")), load(EVERY_ATOM, b=5)
    model, other = free.Net(), bounded.Net()
    other.load_state_dict(model.state_dict())
    for package, each in ((free, model), (bounded, other)):
        set_gradients(each)
        package.NetOptimizer(each).step()
    assert_identical(snapshot(other), snapshot(model))


def test_the_cap_spares_the_smaller_singular_values(load):
    package = load(net("Linear(40, bound = 1)", "float[40]"))
    model, values = package.Net(), torch.linspace(0.05, 1, 40)
    model.linear.weight.data, model.linear.weight.grad = values.diag(), -torch.eye(40)
    package.NetOptimizer(model, lr=0.02, weight_decay=0, accurate=True).step()
    found, exact = model.linear.weight.diagonal(), (values + 0.02).clamp(max=1)
    assert (found - exact).abs().max() < 0.02
    assert (found - exact)[values < 0.6].abs().max() < 5e-4


def test_the_manifold_keeps_matrices_orthogonal(load):
    package = load(net("Linear(48, bound = 2)", "float[12]"))
    model = package.Net()
    optimizer = package.NetOptimizer(model, 0.3, constraint="manifold")
    for step in range(10):
        set_gradients(model, step)
        optimizer.step()
    values = torch.linalg.svdvals(model.linear.weight.detach())
    torch.testing.assert_close(values, torch.full((12,), 2 * 2.0), rtol=2e-4, atol=0)


@pytest.mark.parametrize("tuning", ["cpu", "gpu"])
def test_frozen_weights_skipped_steps_and_rate_0_are_not_projected(tuning, load, request):
    package = load(net("Linear(8, bound = 1) >> Linear(8, mass = 0, bound = 1)"))
    if tuning == "gpu":
        request.getfixturevalue("gpu_tuning")
    model = package.Net()
    model.linear1.weight.data *= 3
    model.linear2.weight.data *= 1.005
    before = copy.deepcopy(snapshot(model))
    for lr in (0, torch.tensor(0.0)):
        set_gradients(model)
        package.NetOptimizer(model, lr).step()
    set_gradients(model, factor=torch.nan)
    with pytest.warns(RuntimeWarning):
        package.NetOptimizer(model).step()
    assert_identical(snapshot(model), before)
    set_gradients(model)
    package.NetOptimizer(model).step()
    assert_identical(model.linear2.weight, before["linear2.weight"])


def test_the_tightest_bound_of_any_use_counts():
    source = net(
        "s(bound = 2) >> Repeat(2, s(bound = 3), bound = 0.5)", before="shared s = Linear(8)"
    )
    assert [weight.bound for weight in check(source).weights] == [0.5]
