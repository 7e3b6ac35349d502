"""The optimizer that `adopt` gives: training, unfreezing, checkpoints and ranks."""

import copy
import sys

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import modspec
from modspec.runtime.distributed.layout import whole
from support import ROOT, assert_identical, saved_and_loaded, set_gradients, snapshot, train
from torch_models import NanoGPT, tokens
from twins import Call
from worlds import World


def test_an_adopted_gpt_learns():
    model = NanoGPT(vocab=11, depth=2)
    optimizer = modspec.adopt(model, (tokens(vocab=11),))

    def batch_loss():
        given = torch.randint(11, (16, 8))
        return model(given, F.pad(given, (1, -1)))[1]

    modspec.minimize(optimizer, batch_loss, 150)
    assert batch_loss() < 0.05


def test_it_resumes_copies_and_takes_wrappers_labels_and_frozen_weights():
    def build():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 8), nn.Linear(8, 2)).double()
        model[0].requires_grad_(False)
        wrapped, example = torch.compile(model), torch.ones(1, 3, dtype=torch.float64)
        return model, modspec.adopt(wrapped, (example,), by_label={"3": {"lr": 0.01}})

    (model, optimizer), (other, resumed) = build(), build()
    assert [len(group["params"]) for group in optimizer.param_groups] == [2, 2]
    train(model, optimizer, range(3))
    other.load_state_dict(model.state_dict())
    resumed.load_state_dict(saved_and_loaded(optimizer.state_dict()))
    copies = copy.deepcopy((model, optimizer))
    for pair in ((model, optimizer), (other, resumed), copies):
        train(*pair, range(3, 6))
        assert_identical(pair[0].state_dict(), model.state_dict())


def half_frozen(**settings):
    torch.manual_seed(0)
    model = NanoGPT(vocab=11, width=16, depth=2)
    model.transformer.h[0].requires_grad_(False)
    return model, modspec.adopt(model, (tokens(vocab=11),), **settings)


def test_weights_that_are_unfrozen_get_the_scales_that_they_would_have_had():
    model, optimizer = half_frozen(by_label={"h.0": {"lr": 0.1}})
    schedule, before = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.5), snapshot(model)
    train(model, optimizer, range(2))
    frozen = [key for key, _ in model.named_parameters() if ".h.0." in key]
    assert all(model.get_parameter(key).equal(before[key]) for key in frozen)

    model.load_state_dict(before)
    expected = modspec.adopt(model.requires_grad_(), (tokens(vocab=11),)).weight_plan
    train(model, optimizer, range(2))
    schedule.step()
    assert [w.scale for w in optimizer.weight_plan] == pytest.approx([w.scale for w in expected])
    assert not any(model.get_parameter(key).equal(before[key]) for key in frozen)
    assert [len(group["params"]) for group in optimizer.param_groups] == [16, len(frozen)]


def test_unfrozen_weights_may_be_given_a_group_of_their_own():
    model, optimizer = half_frozen()
    block = model.transformer.h[0].requires_grad_()
    optimizer.add_param_group({"params": block.ln_1.parameters()})
    train(model, optimizer, range(2))
    assert [len(group["params"]) for group in optimizer.param_groups] == [26, 2]


def test_a_loss_scaler_that_missed_newly_unfrozen_weights_does_not_stall_them():
    model, optimizer = half_frozen()
    train(model, optimizer, range(1))
    weight = model.requires_grad_().transformer.h[0].mlp.c_fc.weight
    set_gradients(model)
    weight.grad *= 2**16
    optimizer.step()
    train(model, optimizer, range(40))
    steps = optimizer.norms()
    first, second = (steps[f"transformer.h.{n}.mlp.c_fc.weight"].update for n in (0, 1))
    assert first == pytest.approx(second, rel=0.01)


def test_resuming_is_exact_after_unfreezing_though_the_gains_have_changed():
    model, optimizer = half_frozen()
    train(model, optimizer, range(3))
    train(model.requires_grad_(), optimizer, range(3, 6))
    other = copy.deepcopy(model)
    other.transformer.h[0].requires_grad_(False)
    resumed = modspec.adopt(other, (tokens(1, vocab=11),))
    resumed.load_state_dict(saved_and_loaded(optimizer.state_dict()))
    for pair in ((model, optimizer), (other.requires_grad_(), resumed)):
        train(*pair, range(6, 9))
    assert_identical(other.state_dict(), model.state_dict())


def test_a_checkpoint_of_another_module_is_refused_and_changes_nothing():
    (model, optimizer), (twin, untouched) = half_frozen(), half_frozen()
    wider = modspec.adopt(NanoGPT(vocab=12, width=16, depth=2), (tokens(vocab=11),))
    with pytest.raises(ValueError, match="of another model"):
        optimizer.load_state_dict(wider.state_dict())
    for pair in ((model, optimizer), (twin, untouched)):
        train(*pair, range(2))
    assert_identical(model.state_dict(), twin.state_dict())


def test_a_checkpoint_that_has_no_plan_loads_whole():
    saved = torch.load(ROOT / "tests" / "adopted_optimizer_format_2.pt")
    model, optimizer = half_frozen()
    optimizer.load_state_dict(saved)
    assert_identical(optimizer.state_dict()["state"], saved["state"])
    train(model, optimizer, range(1))
    assert all(state["step"] == 4 for state in optimizer.state.values())

    saved["state"][0]["usual_row_gradient"] = torch.ones(2, 2)  # As under another norm.
    optimizer.load_state_dict(saved)
    loaded = optimizer.state_dict()["state"][0]
    assert_identical(loaded["momentum_buffer"], saved["state"][0]["momentum_buffer"])
    assert not loaded["usual_row_gradient"].any()


def trained_on_ranks(layout, folder=None):
    torch.manual_seed(0)
    wrapped = model = NanoGPT(vocab=11, width=16, depth=2).double()
    x = tokens(vocab=11)
    if layout == "fsdp-afterwards":
        optimizer = modspec.adopt(model, (x,))
    if layout.startswith("fsdp"):
        for module in (*model.transformer.h, model):
            fully_shard(module)
    elif layout == "tensor":
        styles = {"mlp.c_fc": ColwiseParallel(), "mlp.c_proj": RowwiseParallel()}
        for block in model.transformer.h:
            parallelize_module(block, init_device_mesh("cpu", (2,)), styles)
    elif layout == "ddp":
        wrapped = nn.parallel.DistributedDataParallel(model)
    if layout != "fsdp-afterwards":
        optimizer = modspec.adopt(wrapped, (x,))
    for step in range(3):
        if folder and step == 2:
            dcp.save(dict(enumerate(get_state_dict(wrapped, optimizer))), checkpoint_id=folder)
            optimizer = modspec.adopt(wrapped, (x,))
            saved = {str(n): each for n, each in enumerate(get_state_dict(wrapped, optimizer))}
            dcp.load(saved, checkpoint_id=folder)
            set_state_dict(
                wrapped, optimizer, model_state_dict=saved["0"], optim_state_dict=saved["1"]
            )
        optimizer.zero_grad()
        wrapped(x, x.roll(1))[1].backward()
        optimizer.step()
    # The gradient of k's bias is only rounding error.
    return {k: whole(p.detach()) for k, p in model.named_parameters() if "c_attn.bias" not in k}


def trained_on_different_examples():
    torch.manual_seed(0)
    layers = {"a": nn.Linear(4, 4), "b": nn.Linear(4, 4), "c": nn.Linear(4, 2)}
    model = Call(lambda s, x: s.c(s.b(s.a(x)) if x.sum() > 0 else s.a(x)), **layers)
    wrapped = nn.parallel.DistributedDataParallel(model)
    optimizer = modspec.adopt(wrapped, (torch.ones(1, 4) * dist.get_rank(),))
    optimizer.state_dict()["state"][0]["step"].fill_(7)  # As a checkpoint would.
    wrapped(torch.ones(1, 4)).sum().backward()
    optimizer.step()
    assert optimizer.state[model.a.weight]["step"] == 8
    return model.state_dict()


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("loopback is `lo` only on Linux")
    yield (started := World(2, tmp_path_factory.mktemp("ranks") / "meeting"))
    started.close()


@pytest.mark.parametrize("layout", ["ddp", "fsdp", "fsdp-afterwards", "tensor"])
def test_a_module_that_is_spread_over_ranks_trains_and_resumes_as_in_one(world, layout, tmp_path):
    for found in world.run(trained_on_ranks, layout, tmp_path):
        torch.testing.assert_close(found, trained_on_ranks("single"), atol=1e-6, rtol=0)


def test_ranks_whose_examples_take_different_paths_stay_equal(world):
    assert_identical(*world.run(trained_on_different_examples))
