"""What the rest of torch expects of an optimizer."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

from support import MIXED, ROOT, assert_identical, net, set_gradients, snapshot, step_taken


def train(model, optimizer, steps):
    for step in steps:
        set_gradients(model, seed=step)
        optimizer.step()


def saved_and_loaded(value):
    torch.save(value, buffer := io.BytesIO())
    buffer.seek(0)
    return torch.load(buffer, weights_only=True)


@pytest.mark.parametrize("base", ["momentum", "adam"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_three_steps_a_checkpoint_and_three_more_equal_six(dtype, base, mixed):
    model = mixed.Net().to(dtype)
    optimizer = mixed.NetOptimizer(model, 0.3, 0.7, False, 0.1, base=base)
    train(model, optimizer, range(3))
    weights, state = saved_and_loaded((model.state_dict(), optimizer.state_dict()))
    train(model, optimizer, range(3, 6))

    resumed = mixed.Net().to(dtype)
    resumed_optimizer = mixed.NetOptimizer(resumed, base=base)
    resumed.load_state_dict(weights)
    resumed_optimizer.load_state_dict(state)
    train(resumed, resumed_optimizer, range(3, 6))
    assert_identical(snapshot(resumed), snapshot(model))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (("width = 12", "width = 6"), r"`embed.weight` is \[7, 6\] there and \[7, 12\] here"),
        (("head:", "top:"), "`head.weight` is absent there"),
    ],
)
def test_another_models_checkpoint_is_refused(change, message, mixed, load):
    other = load(MIXED.replace(*change))
    with pytest.raises(ValueError, match=message):
        mixed.NetOptimizer(mixed.Net()).load_state_dict(
            other.NetOptimizer(other.Net()).state_dict()
        )


def test_foreign_and_newer_checkpoints_are_refused(mixed):
    model = mixed.Net()
    optimizer = mixed.NetOptimizer(model)
    with pytest.raises(ValueError, match="not the `state_dict` of a modspec optimizer"):
        optimizer.load_state_dict(torch.optim.SGD(model.parameters()).state_dict())
    with pytest.raises(ValueError, match="base='adam'"):
        optimizer.load_state_dict(mixed.NetOptimizer(model, base="adam").state_dict())
    newer = optimizer.state_dict()
    newer["param_groups"][0]["format_version"] += 1
    with pytest.raises(ValueError, match="newer modspec"):
        optimizer.load_state_dict(newer)


@pytest.mark.parametrize("through_dcp", [False, True])
def test_state_is_matched_by_name_not_by_position(through_dcp, load):
    sums = ["(a: Linear(8)) + (b: Linear(8))", "(b: Linear(8)) + (a: Linear(8))"]
    packages = [load(net(each)) for each in sums]
    old, new = (nn.Sequential(package.Net()) for package in packages)
    source, target = packages[0].NetOptimizer(old), packages[1].NetOptimizer(new)
    train(old, source, range(1))
    if through_dcp:
        set_optimizer_state_dict(new, target, get_optimizer_state_dict(old, source))
    else:
        target.load_state_dict(source.state_dict())
    assert_identical(target.state[new[0].a.weight], source.state[old[0].a.weight])


def test_distributed_checkpoints_load_with_a_weight_frozen_by_hand(mixed):
    model = mixed.Net()
    source, target = mixed.NetOptimizer(model), mixed.NetOptimizer(model)
    model.embed.requires_grad_(False)
    train(model, source, range(1))
    set_optimizer_state_dict(model, target, get_optimizer_state_dict(model, source))
    assert_identical(target.state_dict()["state"], source.state_dict()["state"])


def test_a_capture_that_would_replay_wrongly_is_refused(mixed, monkeypatch):
    model = mixed.Net()
    fresh, warm = mixed.NetOptimizer(model), mixed.NetOptimizer(model)
    train(model, warm, range(1))
    monkeypatch.setattr(mixed._runtime.optim.optimizer, "capturing", lambda _: True)
    train(model, warm, range(1))
    with pytest.raises(RuntimeError, match="take one ordinary step"):
        fresh.step()
    warm.param_groups[0]["lr"] = torch.tensor(0.1, device="meta")
    with pytest.raises(RuntimeError, match="only if it is on the same device"):
        warm.step()


def test_a_stored_checkpoint_of_format_1_still_loads(load):
    """It was saved after one step on these gradients, with momentum 1/2 and beta2 3/4."""
    gradients = [torch.arange(6.0).view(2, 3), torch.tensor([-2.0, 4])]
    package = load(net("only: Linear(2, bias = true)", "float[3]"))
    model = package.Net()
    optimizer = package.NetOptimizer(model, base="adam")
    stored = torch.load(ROOT / "tests" / "optimizer_format_1.pt", weights_only=True)
    optimizer.load_state_dict(stored)
    expected = [{"momentum_buffer": g / 2, "gradient_rms": g.abs() / 2} for g in gradients]
    assert_identical(list(optimizer.state.values()), expected)
    assert [optimizer.param_groups[0][key] for key in ("lr", "weight_decay")] == [0.25, 0.125]
    train(model, optimizer, range(1))


def test_old_scales_never_override_the_specs(mixed, load):
    heavier = load(MIXED.replace("bias = true", "bias = true, mass = 20"))
    model = heavier.Net()
    optimizer = heavier.NetOptimizer(model)
    optimizer.load_state_dict(mixed.NetOptimizer(mixed.Net(), 1, weight_decay=0).state_dict())
    set_gradients(model)
    bias_step = step_taken(model, optimizer)["head.bias"]
    assert bias_step.square().mean().sqrt().item() == pytest.approx(10 / 23)


def test_schedulers_set_the_rate_and_the_momentum(mixed):
    model = mixed.Net()
    optimizer = mixed.NetOptimizer(model, weight_decay=0)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=2, total_steps=10)
    group, average = optimizer.param_groups[0], 0
    for step in range(6):
        set_gradients(model, step)
        average = group["momentum"] * average + (1 - group["momentum"]) * model.head.bias.grad
        norm = model.modular_norm(step_taken(model, optimizer))
        assert norm.item() == pytest.approx(group["lr"], rel=1e-3)
        schedule.step()
    torch.testing.assert_close(optimizer.state[model.head.bias]["momentum_buffer"], average)


def test_a_tensor_rate_stays_the_same_tensor(mixed):
    model, lr = mixed.Net(), torch.tensor(0.5)
    optimizer = mixed.NetOptimizer(model, lr, weight_decay=0)
    optimizer.load_state_dict(mixed.NetOptimizer(model, 0.25, weight_decay=0).state_dict())
    set_gradients(model)
    assert model.modular_norm(step_taken(model, optimizer)).item() == pytest.approx(0.25, rel=1e-3)
    assert optimizer.param_groups[0]["lr"] is lr


def test_closures_and_grad_scaler(mixed):
    model = mixed.Net()
    other, tokens = copy.deepcopy(model), torch.randint(7, (4, 6))

    def closure():
        (loss := model(tokens).square().mean()).backward()
        return loss

    loss = other(tokens).square().mean()
    assert mixed.NetOptimizer(model).step(closure=closure) == loss
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(loss).backward()
    scaler.step(mixed.NetOptimizer(other))
    assert_identical(snapshot(other), snapshot(model))


def test_an_overflow_under_grad_scaler_lowers_the_scale_and_moves_nothing(mixed):
    model, scaler = mixed.Net(), torch.amp.GradScaler("cpu", init_scale=8)
    optimizer, before = mixed.NetOptimizer(model), snapshot(model)
    scaler.scale(model(torch.randint(7, (4, 6))).sum() * torch.inf).backward()
    scaler.step(optimizer)
    scaler.update()
    assert_identical(snapshot(model), before)
    assert scaler.get_scale() == 4


def test_state_is_ready_at_once_and_a_step_at_rate_0_moves_nothing(either_tuning):
    model = either_tuning.Net()
    optimizer = either_tuning.NetOptimizer(model, lr=0, weight_decay=0.1)
    assert set(optimizer.state) == {p for p in model.parameters() if p.requires_grad}
    assert optimizer.state_dict().keys() == {"state", "param_groups"}
    before = snapshot(model)
    train(model, optimizer, range(2))
    assert_identical(snapshot(model), before)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda both: pickle.loads(pickle.dumps(both))])
def test_a_copy_trains_as_the_original_does(clone, mixed):
    model = mixed.Net()
    optimizer = mixed.NetOptimizer(model, 0.2)
    train(model, optimizer, range(2))
    twin, twin_optimizer = clone((model, optimizer))
    train(model, optimizer, range(2, 4))
    train(twin, twin_optimizer, range(2, 4))
    assert_identical(snapshot(twin), snapshot(model))
    assert not any(vars(parameter) for parameter in model.parameters())


def checkpointed(model):
    model.blocks[0] = checkpoint_wrapper(model.blocks[0])
    return checkpoint_wrapper(model)


@pytest.mark.parametrize(
    "wrap", [checkpointed, lambda m: torch.compile(m, backend="eager"), lambda m: nn.Sequential(m)]
)
def test_wrapped_models(wrap, mixed):
    model = mixed.Net()
    plain, tokens = copy.deepcopy(model), torch.randint(7, (4, 6))
    for each in (wrap(model), plain):
        each(tokens).square().mean().backward()
        mixed.NetOptimizer(each).step()
    assert_identical(list(model.parameters()), list(plain.parameters()))


def test_the_rest_of_a_larger_model_is_not_silently_left_out(mixed):
    with pytest.warns(UserWarning, match="such as `1.weight`"):
        mixed.NetOptimizer(nn.Sequential(mixed.Net(), nn.Linear(5, 2)))


def test_replaced_parameters_are_noticed(mixed):
    model = mixed.Net()
    optimizer = mixed.NetOptimizer(model)
    model.load_state_dict(snapshot(model), assign=True)
    set_gradients(model)
    with pytest.raises(RuntimeError, match="replaced after the optimizer was built"):
        optimizer.step()


def test_an_optimizer_built_before_to_empty_says_so(mixed):
    with torch.device("meta"):
        model = mixed.Net()
    optimizer = mixed.NetOptimizer(model)
    set_gradients(model.to_empty(device="cpu"))
    with pytest.raises(RuntimeError, match="after `fully_shard`, `to_empty`"):
        optimizer.step()


def test_state_follows_a_model_that_is_converted_later(mixed):
    model = mixed.Net()
    optimizer = mixed.NetOptimizer(model)
    train(model, optimizer, range(1))
    train(model.double(), optimizer, range(1))
    assert {state["momentum_buffer"].dtype for state in optimizer.state.values()} == {torch.float64}


def test_a_compiled_step_recompiles_nothing_when_the_rate_changes(mixed):
    model, graphs = mixed.Net(), []
    optimizer = mixed.NetOptimizer(model, weight_decay=0)
    step = torch.compile(lambda: optimizer.step(), backend=lambda g, _: graphs.append(g) or g)
    for lr in (0.1, 0.2, 0.3):
        optimizer.param_groups[0]["lr"] = lr
        set_gradients(model)
        before = snapshot(model)
        step()
        moved = {key: value - before[key] for key, value in snapshot(model).items()}
        assert model.modular_norm(moved).item() == pytest.approx(lr, rel=1e-3)
    assert len(graphs) <= 1


@pytest.mark.parametrize(
    "options", [{"lr": -1}, {"lr": torch.nan}, {"momentum": 1}, {"base": "sgd"}, {"update": ""}]
)
def test_wrong_settings_are_named(options, mixed):
    with pytest.raises(ValueError, match=f"^{next(iter(options))} must be"):
        mixed.NetOptimizer(mixed.Net(), **options)


def test_wrong_models_are_named(mixed):
    model = mixed.Net()
    with pytest.raises(TypeError, match="not its parameters"):
        mixed.NetOptimizer(model.parameters())
    with pytest.raises(TypeError, match="neither is nor holds a Net"):
        mixed.NetOptimizer(nn.Linear(2, 2))
    model.blocks[1].up.weight = model.blocks[0].up.weight
    with pytest.raises(ValueError, match="is tied to"):
        mixed.NetOptimizer(model)
