"""What the rest of torch expects of an optimizer."""

import copy
import pickle
from collections import defaultdict

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils._python_dispatch import TorchDispatchMode

from support import (
    assert_identical,
    set_gradients,
    snapshot,
    step_taken,
    train,
)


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


@pytest.mark.parametrize(
    "reset", [lambda o: o.state.clear(), lambda o: setattr(o, "state", defaultdict(dict))]
)
def test_cleared_state_starts_again(reset, mixed):
    model = mixed.Net()
    optimizer = mixed.NetOptimizer(model)
    train(model, optimizer, range(3))
    reset(optimizer)
    twin = copy.deepcopy(model)
    train(model, optimizer, range(3, 5))
    train(twin, mixed.NetOptimizer(twin), range(3, 5))
    assert_identical(snapshot(model), snapshot(twin))


def test_a_sparse_gradient_is_its_dense_one(mixed):
    model, tokens = mixed.Net(), torch.randint(4, (4, 6))
    sparse = copy.deepcopy(model)
    sparse.embed.sparse = True
    for each in (model, sparse):
        each(tokens).square().mean().backward()
        mixed.NetOptimizer(each).step()
    assert sparse.embed.weight.grad.is_sparse
    torch.testing.assert_close(snapshot(sparse), snapshot(model))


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
    model = nn.Sequential(mixed.Net(), nn.Linear(5, 2))
    with pytest.warns(UserWarning, match=r"such as `1.weight`"):
        train(model, mixed.NetOptimizer(model), range(1))


def test_replaced_parameters_are_followed_with_their_state(mixed):
    model = mixed.Net()
    twin = copy.deepcopy(model)
    optimizer = mixed.NetOptimizer(model)
    train(model, optimizer, range(2))
    model.load_state_dict(snapshot(model), assign=True)
    train(model, optimizer, range(2, 4))
    train(twin, mixed.NetOptimizer(twin), range(4))
    assert_identical(snapshot(model), snapshot(twin))
    assert set(optimizer.state) == set(optimizer.param_groups[0]["params"]) < {*model.parameters()}


@pytest.mark.parametrize("head", [nn.Linear(12, 3), nn.Identity(), None])
def test_a_head_of_another_shape_is_named(head, mixed):
    model = mixed.Net()
    optimizer = mixed.NetOptimizer(model)
    model.head = head
    for use in (optimizer.step, lambda: mixed.NetOptimizer(model)):
        with pytest.raises(ValueError, match=r"`head.weight` is no longer a parameter of shape"):
            use()


def test_an_optimizer_may_be_built_before_to_empty(mixed):
    with torch.device("meta"):
        model = mixed.Net()
    optimizer = mixed.NetOptimizer(model)
    model.to_empty(device="cpu").reset_parameters()
    twin = copy.deepcopy(model)
    train(model, optimizer, range(2))
    train(twin, mixed.NetOptimizer(twin), range(2))
    assert_identical(snapshot(model), snapshot(twin))


def test_a_tensor_rate_serves_a_model_on_two_devices(mixed, monkeypatch):
    """`meta` stands in for the second: it too refuses tensors from another device."""
    model = mixed.Net()
    twin = copy.deepcopy(model)
    model.head.to("meta")
    devices = mixed._runtime.devices
    monkeypatch.setitem(devices.TUNINGS, "meta", devices.TUNINGS["cpu"])
    for each in (model, twin):
        with MetaReadsAsOnes():
            train(each, mixed.NetOptimizer(each, torch.tensor([0.1])), range(2))
    assert_identical(snapshot(model.blocks), snapshot(twin.blocks))


class MetaReadsAsOnes(TorchDispatchMode):
    def __torch_dispatch__(self, function, _, args=(), kwargs=None):
        if function is torch.ops.aten.copy_.default and args[1].is_meta:
            return args[0].fill_(1)
        if function is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            return 1.0
        return function(*args, **(kwargs or {}))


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
