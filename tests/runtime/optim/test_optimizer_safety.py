"""Runs that a full-length step on every gradient would ruin, with the default settings."""

import copy

import pytest
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits

from support import assert_identical, net, set_gradients, snapshot, step_taken, train


def test_a_head_whose_loss_is_masked_coasts_and_stops(load):
    package = load(net("Linear(32) >> ReLU >> (kept: Linear(4), masked: Linear(4))"))
    model, targets = package.Net(), torch.randn(2, 8, 4) / 8**0.5
    optimizer = package.NetOptimizer(model)
    moves = []
    for step in range(400):
        x = torch.randn(32, 8)
        losses = [F.mse_loss(y, x @ t) for y, t in zip(model(x), targets, strict=True)]
        (losses[0] + (step < 300) * losses[1]).backward()
        moves.append(step_taken(model, optimizer)["masked.weight"].norm())
        optimizer.zero_grad()
    # In steps of its usual length, AdamW's momentum carries it about 10 further.
    assert sum(moves[300:]) < 10 * max(moves[:300])
    assert sum(moves[340:]) < 1e-5 * max(moves[:300])


def test_a_token_seen_once_coasts_and_stops(load):
    package = load(net("embed: Embed(9, 16) >> Linear(16) >> ReLU >> Linear(9)", "index[?time]"))
    model = package.Net()
    optimizer, rows = package.NetOptimizer(model), []
    for step in range(300):
        tokens = torch.randint(8, (8, 4))
        tokens[0, 0] = 8 if step == 100 else 0
        F.cross_entropy(model(tokens).flatten(0, 1), torch.randint(9, (32,))).backward()
        optimizer.step()
        optimizer.zero_grad()
        rows.append(model.embed.weight[8].detach().clone())
    assert 0 < (rows[-1] - rows[0]).square().mean().sqrt() < 1.5
    assert_identical(rows[-1], rows[160])


def test_a_long_run_on_digits_stops_once_it_has_learnt_them(load):
    """At a constant rate. benchmarks/long_run.py takes it to 20,000 steps, beside AdamW."""
    pixels, classes = map(torch.tensor, load_digits(return_X_y=True))
    order = torch.randperm(len(classes))
    pixels, classes = pixels[order].float() / 16, classes[order]
    branch = "RMSNorm >> Linear(128) >> ReLU >> Linear(64)"
    package = load(
        net(f"Linear(64) >> Identity + ({branch}) >> RMSNorm >> Linear(10)", "float[64]")
    )
    model = package.Net()
    optimizer = package.NetOptimizer(model)
    for _ in range(3000):
        rows = torch.randint(1400, (64,))
        F.cross_entropy(model(pixels[rows]), classes[rows]).backward()
        optimizer.step()
        optimizer.zero_grad()
    logits = model(pixels[1400:])
    assert F.cross_entropy(logits, classes[1400:]) < 0.3
    assert logits.abs().max() < 100


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_weights_follow_float32(dtype, load):
    package = load(net("Linear(16) >> Gain >> Linear(4, bias = true)"))
    model = package.Net().to(dtype)
    wide, start = copy.deepcopy(model).float(), snapshot(model)
    optimizers = [package.NetOptimizer(each, 1e-3, weight_decay=0.5) for each in (model, wide)]
    set_gradients(model)
    for half, full in zip(model.parameters(), wide.parameters(), strict=True):
        full.grad = half.grad.float()
    for optimizer in optimizers * 200:
        optimizer.step()
    for key, weight in snapshot(model).items():
        exact = wide.state_dict()[key]
        torch.testing.assert_close(weight.float(), exact, atol=1e-4, rtol=torch.finfo(dtype).eps)
        assert (weight != start[key]).float().mean() > 0.9


@pytest.mark.parametrize("base", ["momentum", "adam"])
@pytest.mark.parametrize("update", ["dualize", "normalize"])
def test_flushed_subnormals_change_nothing(base, update, either_tuning):
    model, tokens = either_tuning.Net(), torch.randint(3, (4, 6))
    twin = copy.deepcopy(model)
    for each, flush in ((model, True), (twin, False)):
        optimizer = either_tuning.NetOptimizer(each, base=base, update=update)
        if not torch.set_flush_denormal(flush):
            pytest.skip("this processor cannot flush subnormals")
        try:
            for size in (0, 1, 1e-40, 1):
                (size * each(tokens).square().mean()).backward()
                optimizer.step()
                optimizer.zero_grad()
        finally:
            torch.set_flush_denormal(False)
    torch.testing.assert_close(snapshot(model), snapshot(twin))


def test_a_spike_is_soon_forgotten(mixed):
    model = mixed.Net()
    optimizer = mixed.NetOptimizer(model)
    train(model, optimizer, range(20))
    set_gradients(model, factor=1e12)
    optimizer.step()
    train(model, optimizer, range(20, 40))
    assert optimizer.state[model.head.weight]["slow_momentum_buffer"].abs().max() < 1
    assert model.modular_norm(step_taken(model, optimizer)).item() == pytest.approx(0.3, rel=1e-3)


def test_a_frozen_weight_outside_its_bound_is_refused(load):
    package = load(net("(base: Linear(8, mass = 0, bound = 1)) >> top: Linear(8, bound = 1)"))
    model = package.Net()
    weights = snapshot(model)
    with pytest.raises(ValueError, match=r"`base.weight` is frozen at norm 50, above its `bound`"):
        model.load_state_dict({key: 50 * weight for key, weight in weights.items()})
    assert_identical(snapshot(model), weights)
    model.load_state_dict({key: weight.bfloat16() for key, weight in weights.items()})

    model.base.weight.mul_(50)
    with pytest.raises(ValueError, match=r"`base.weight` is frozen at norm 50"):
        train(model, package.NetOptimizer(model), range(1))
