"""Saving, resuming and migrating the optimizer."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

from support import (
    MIXED,
    ROOT,
    assert_identical,
    net,
    saved_and_loaded,
    set_gradients,
    snapshot,
    step_taken,
    train,
)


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
    expected = {p: state for p, state in source.state.items() if p.requires_grad}
    assert_identical(dict(target.state), expected)


def test_only_a_weight_that_was_frozen_may_lack_its_state(mixed):
    frozen, free = mixed.Net(), mixed.Net()
    frozen.embed.requires_grad_(False)
    target = mixed.NetOptimizer(free)
    target.load_state_dict(saved_and_loaded(mixed.NetOptimizer(frozen).state_dict()))
    assert not target.state[free.embed.weight]["momentum_buffer"].any()

    damaged = saved_and_loaded(target.state_dict())
    del damaged["state"][0]
    with pytest.raises(ValueError, match=r"`momentum_buffer` of `embed\.weight` is absent"):
        target.load_state_dict(damaged)


def test_a_frozen_weight_keeps_its_state_through_a_checkpoint(mixed):
    model = mixed.Net()
    source, target = mixed.NetOptimizer(model), mixed.NetOptimizer(model)
    train(model, source, range(2))
    expected = copy.deepcopy(source.state[model.embed.weight])
    model.embed.requires_grad_(False)
    train(model, source, range(2, 4))
    target.load_state_dict(saved_and_loaded(source.state_dict()))
    model.embed.requires_grad_(True)
    assert_identical(target.state_dict()["state"][0], expected)


def from_a_folder(model, optimizer, stored, folder):
    names = dict(enumerate(dict(model.named_parameters())))
    group = stored["param_groups"][0] | {"params": list(names.values())}
    state = {names[index]: entries for index, entries in stored["state"].items()}
    dcp.save({"state": state, "param_groups": [group]}, checkpoint_id=folder)
    template = get_optimizer_state_dict(model, optimizer)
    planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
    dcp.load(template, checkpoint_id=folder, planner=planner)
    set_optimizer_state_dict(model, optimizer, template)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("through_dcp", [False, True])
def test_a_stored_checkpoint_of_format_1_loads_whole(through_dcp, load, tmp_path):
    """It was saved after one step on these gradients, with momentum 1/2 and beta2 3/4."""
    gradients = [torch.arange(6.0).view(2, 3), torch.tensor([-2.0, 4])]
    package = load(net("only: Linear(2, bias = true)", "float[3]"))
    model = package.Net()
    model.only.weight.data *= 10  # Its run took the spec's scales, and goes on with them.
    optimizer = package.NetOptimizer(model, base="adam")
    stored = torch.load(ROOT / "tests" / "optimizer_format_1.pt", weights_only=True)
    if through_dcp:
        from_a_folder(model, optimizer, stored, tmp_path / "saved")
    else:
        optimizer.load_state_dict(stored)
    for state, g in zip(optimizer.state.values(), gradients, strict=True):
        assert_identical([state["momentum_buffer"], state["gradient_rms"]], [g / 2, g.abs() / 2])
    [old], [new] = stored["param_groups"], optimizer.state_dict()["param_groups"]
    assert new == new | old | {"format_version": 2}
    new["weight_decay"] = optimizer.param_groups[0]["weight_decay"] = 0
    set_gradients(model)
    assert model.modular_norm(step_taken(model, optimizer)).item() == pytest.approx(0.25, rel=1e-3)


def test_format_1_with_plain_momentum_starts_the_newer_buffers_empty(load):
    package = load(net("only: Linear(2, bias = true)", "float[3]"))
    model = package.Net()
    optimizer = package.NetOptimizer(model)
    train(model, optimizer, range(2))
    stored = torch.load(ROOT / "tests" / "optimizer_format_1.pt", weights_only=True)
    stored["param_groups"][0]["base"] = "momentum"
    for entries in stored["state"].values():
        del entries["gradient_rms"]
    optimizer.load_state_dict(stored)
    state = optimizer.state[model.only.weight]
    assert_identical(state["momentum_buffer"], stored["state"][0]["momentum_buffer"])
    assert [name for name, buffer in state.items() if buffer.any()] == ["momentum_buffer"]


def test_a_checkpoint_that_lacks_a_buffer_is_refused_and_changes_nothing(mixed):
    model = mixed.Net()
    optimizer = mixed.NetOptimizer(model)
    train(model, optimizer, range(1))
    before = copy.deepcopy(optimizer.state_dict())
    damaged = mixed.NetOptimizer(model, lr=5).state_dict()
    del damaged["state"][2]["slow_momentum_buffer"]
    with pytest.raises(
        ValueError, match=r"`slow_momentum_buffer` of `blocks.0.down.weight` is absent"
    ):
        optimizer.load_state_dict(damaged)
    assert_identical(optimizer.state_dict()["state"], before["state"])
    assert optimizer.state_dict()["param_groups"] == before["param_groups"]


def test_loading_copies_and_keeps_extra_state_as_torch_does(mixed):
    model = mixed.Net()
    source, target = mixed.NetOptimizer(model), mixed.NetOptimizer(model)
    train(model, source, range(1))
    source.state[model.head.weight]["mine"] = torch.ones(1)
    source.state["note"] = {"epoch": 3}
    saved = saved_and_loaded(source.state_dict())
    target.register_load_state_dict_pre_hook(lambda _, given: given.update(touched=True))
    target.load_state_dict(saved)
    assert_identical(dict(target.state), dict(source.state))
    train(model, target, range(1))
    assert "touched" not in saved
    assert_identical(saved["state"], source.state_dict()["state"])


def test_old_scales_never_override_the_specs(mixed, load):
    heavier = load(MIXED.replace("bias = true", "bias = true, mass = 20"))
    model = heavier.Net()
    optimizer = heavier.NetOptimizer(model)
    optimizer.load_state_dict(mixed.NetOptimizer(mixed.Net(), 1, weight_decay=0).state_dict())
    set_gradients(model)
    bias_step = step_taken(model, optimizer)["head.bias"]
    assert bias_step.square().mean().sqrt().item() == pytest.approx(10 / 23)
