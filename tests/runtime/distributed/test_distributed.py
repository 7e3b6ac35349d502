"""DDP, FSDP2 and HSDP against a single process that sees the whole batch."""

import contextlib
import copy
import dataclasses
import functools
import itertools
import sys
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_module
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode

import modspec
from oracles import own_norm
from support import assert_identical, check
from worlds import World

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="loopback is `lo` only on Linux"),
    pytest.mark.filterwarnings("ignore:torch.distributed is disabled"),
]

# 7, 33 and 50 rows cut unevenly; the head's one row leaves every other rank an empty shard.
SPEC = """
input tokens: index[?time]
model Net =
    embed: Embed(7, 36)
    >> blocks: Repeat(3, Residual(1/2, up: Linear(50, bias = true) >> Tanh >> down: Linear(36)))
    >> frozen: Linear(36, mass = 0)
    >> narrow: Linear(33) >> Tanh
    >> head: Linear(1, bias = true)
"""
MATRICES = {(50, 36): 3, (36, 50): 3, (33, 36): 1, (1, 33): 1}
SETTINGS = {"lr": 0.1, "momentum": 0.8, "weight_decay": 0.1}
LAYOUTS = [("ddp", 2), ("ddp", 3), ("fsdp", 2), ("fsdp", 3), ("columns", 3), ("hsdp", 4)]
every_layout = pytest.mark.parametrize(("layout", "ranks"), LAYOUTS)


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    path = tmp_path_factory.mktemp("spec") / "net.mod"
    path.write_text(SPEC)
    return path


@pytest.fixture(scope="module")
def on(spec, tmp_path_factory):
    """Run `function(package, ...)` on so many ranks, or here if 1, and list the results."""
    worlds = {}

    def run(ranks, function, *args, **kwargs):
        if ranks == 1:
            return [with_package(spec, function, *args, **kwargs)]
        if ranks not in worlds or not worlds[ranks].alive:
            worlds[ranks] = World(ranks, tmp_path_factory.mktemp("world") / "rendezvous")
        return worlds[ranks].run(with_package, spec, function, *args, **kwargs)

    yield run
    for world in worlds.values():
        world.close()


loaded = functools.cache(modspec.load)


def with_package(spec, function, *args, tuning="cpu", cap=None, **kwargs):
    package = loaded(spec)
    tunings = package._runtime.devices.TUNINGS
    chosen = dataclasses.replace(tunings[tuning], **({"batch_elements": cap} if cap else {}))
    with mock.patch.dict(tunings, cpu=chosen):
        return function(package, *args, **kwargs)


@functools.cache
def mesh(hybrid):
    if hybrid:
        return init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicas", "shards"))
    return init_device_mesh("cpu", (dist.get_world_size(),))


def spread(model, layout):
    def by_columns(weight):  # FSDP2 takes this axis only where it divides evenly.
        return Shard(1) if weight.ndim == 2 and weight.shape[1] % 3 == 0 else None

    if layout == "ddp":
        return DistributedDataParallel(model)
    if layout != "single":
        placement = by_columns if layout == "columns" else None
        for module in (*getattr(model, "blocks", ()), model):
            fully_shard(module, mesh=mesh(layout == "hsdp"), shard_placement_fn=placement)
    return model


def built(package, layout, seed=0, **options):
    torch.manual_seed(seed)
    model = spread(package.Net(), layout)
    return model, package.NetOptimizer(model, **SETTINGS | options)


def backward(model, step, whole=False):
    generator = torch.Generator().manual_seed(step)
    batch = torch.randint(7, (12, 5), generator=generator), torch.randn(12, 5, generator=generator)
    is_split = dist.is_initialized() and not whole
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if is_split else (0, 1)
    tokens, targets = (each.chunk(ranks)[rank] for each in batch)
    model.zero_grad()
    (model(tokens).squeeze(-1) - targets).square().mean().backward()


def train(model, optimizer, steps):
    for step in steps:
        backward(model, step)
        optimizer.step()


def gathered(tensors):
    return [(t.full_tensor() if isinstance(t, DTensor) else t).detach().clone() for t in tensors]


def everything(model, optimizer):
    states = (optimizer.state.get(parameter, {}) for parameter in model.parameters())
    buffers = [state[name] for state in states for name in sorted(state)]
    return gathered([*model.parameters(), *buffers])


def trained(package, layout, steps=3, **options):
    model, optimizer = built(package, layout, **options)
    train(model, optimizer, range(steps))
    return everything(model, optimizer)


def assert_all_equal(results, expected, tolerance=2e-5):
    torch.testing.assert_close(results[0], expected, atol=tolerance, rtol=0)
    for result in results[1:]:
        assert_identical(result, results[0])


@every_layout
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"cap": 2000},
        {"base": "adam"},
        {"update": "normalize", "nesterov": False},
        {"base": "adam", "update": "normalize", "tuning": "cuda"},
        {"tuning": "cuda", "cap": 4000},
    ],
    ids=str,
)
def test_ranks_reach_the_weights_of_one_process(layout, ranks, options, on):
    in_float16 = "tuning" in options and "update" not in options
    tolerance = 1e-3 if in_float16 else 1e-4 if "base" in options else 2e-5
    [expected] = on(1, trained, "single", **options)
    assert_all_equal(on(ranks, trained, layout, **options), expected, tolerance)


def one_watched_step(package, layout):
    """The shape of each matrix orthogonalised here, and the elements that each collective fills."""
    model, optimizer = built(package, layout)
    train(model, optimizer, range(1))  # The first step has checks of its own.
    backward(model, 1)
    norms = package._runtime.norms
    with contextlib.ExitStack() as stack:
        polar, *collectives = (
            stack.enter_context(mock.patch.object(module, name, wraps=getattr(module, name)))
            for module, name in [
                (norms, "orthogonalize_"),
                (dist, "all_to_all_single"),
                (dist, "all_gather"),
                (dist, "all_reduce"),
            ]
        )
        optimizer.step()
    shapes = [tuple(matrix.shape) for call in polar.call_args_list for matrix in call.args[0]]
    filled = [call.args[0] for each in collectives for call in each.call_args_list]
    return shapes, [sum(map(torch.numel, x)) if isinstance(x, list) else x.numel() for x in filled]


@every_layout
def test_each_matrix_is_orthogonalised_once_in_a_few_collectives(layout, ranks, on):
    shares, messages = zip(*on(ranks, one_watched_step, layout), strict=True)
    assert Counter(shape for share in shares for shape in share) == MATRICES
    work = [sum(min(shape) ** 2 * max(shape) for shape in share) for share in shares]
    assert max(work) - min(work) <= 36 * 36 * 50
    assert len(messages[0]) == {"ddp": 2, "fsdp": 3, "columns": 5, "hsdp": 5}[layout]


def test_replicas_share_the_cap_on_scratch_memory(on):
    for _, messages in on(3, one_watched_step, "ddp", cap=3 * 50 * 36):
        assert max(messages) <= 3 * (50 * 36 + 50)  # Each matrix takes its rows' moments along.


def with_one_large_matrix(_, spec):
    package = loaded(spec)
    torch.manual_seed(0)
    model = package.Net()
    optimizer = package.NetOptimizer(model, **SETTINGS, process_group=dist.group.WORLD)
    for weight in model.parameters():
        weight.grad = torch.randn_like(weight)
    with mock.patch.object(dist, "all_gather", side_effect=AssertionError("padded")):
        optimizer.step()
    return everything(model, optimizer)


def trained_within_bounds(_, spec, layout, constraint):
    return trained(loaded(spec), layout, lr=2.0, constraint=constraint)


@every_layout
@pytest.mark.parametrize("constraint", ["ball", "manifold"])
def test_bounds_are_enforced_on_whole_weights(layout, ranks, constraint, on, spec_file):
    source = SPEC.replace("model Net =", "model Net = Body(bound = 0.9) module Body =") + ">> Gain"
    spec = spec_file(source)
    [expected] = on(1, trained_within_bounds, spec, "single", constraint)
    results = on(ranks, trained_within_bounds, spec, layout, constraint)
    assert_all_equal(results, expected, tolerance=2e-3)
    norms = map(own_norm, check(source).weights, results[0])
    assert max(norms) == pytest.approx(0.9, rel=5e-6)


def test_one_large_matrix_is_not_padded_out_for_every_replica(on, spec_file):
    spec = spec_file("input x: float[8]\nmodel Net = Linear(4) >> Linear(500)")
    [expected] = on(1, with_one_large_matrix, spec)
    assert_all_equal(on(3, with_one_large_matrix, spec), expected)


def poisoned(package, layout):
    model, optimizer = built(package, layout)
    train(model, optimizer, range(1))
    before = everything(model, optimizer)
    backward(model, 1)
    if dist.get_rank() == dist.get_world_size() - 1:
        gradient = next(model.parameters()).grad
        (gradient.to_local() if isinstance(gradient, DTensor) else gradient)[0, 0] = torch.nan
    with pytest.warns(RuntimeWarning, match="skipped a step"):
        optimizer.step()
    assert_identical(everything(model, optimizer), before)
    train(model, optimizer, range(1, 3))
    assert optimizer.skipped_steps == 1
    return everything(model, optimizer)


@every_layout
@pytest.mark.parametrize("tuning", ["cpu", "cuda"])
def test_a_nan_on_one_rank_skips_the_step_on_all(layout, ranks, tuning, on):
    [expected] = on(1, trained, "single", tuning=tuning)
    assert_all_equal(on(ranks, poisoned, layout, tuning=tuning), expected, 1e-3)


FORMS = {
    "sharded": StateDictOptions(),
    "flattened": StateDictOptions(flatten_optimizer_state_dict=True),
    "full": StateDictOptions(full_state_dict=True),
    "broadcast": StateDictOptions(
        full_state_dict=True, cpu_offload=True, broadcast_from_rank0=True
    ),
}


def save_halfway(package, layout, form, path):
    model, optimizer = built(package, layout, base="adam")
    train(model, optimizer, range(2))
    weights, state = get_state_dict(model, optimizer, options=FORMS[form])
    if not FORMS[form].full_state_dict:
        dcp.save({"model": weights, "optimizer": state}, checkpoint_id=path)
    elif not dist.is_initialized() or dist.get_rank() == 0:
        torch.save((weights, state), path)


def resume(package, layout, form, path):
    model, optimizer = built(package, layout, seed=1, base="adam", lr=9.0, momentum=0.1)
    options = copy.copy(FORMS[form])
    options.broadcast_from_rank0 &= dist.is_initialized()
    if not options.full_state_dict:
        weights, state = get_state_dict(model, optimizer, options=options)
        dcp.load({"model": weights, "optimizer": state}, checkpoint_id=path)
    elif options.broadcast_from_rank0 and dist.get_rank():
        weights, state = {}, {}
    else:
        weights, state = torch.load(path, weights_only=True)
    set_model_state_dict(model, weights, options=options)
    set_optimizer_state_dict(model, optimizer, state, options=options)
    train(model, optimizer, range(2, 4))
    return everything(model, optimizer)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("layout", "ranks"), [("fsdp", 2), ("ddp", 3), ("hsdp", 4)])
def test_checkpoints_resume_on_other_numbers_of_ranks(layout, ranks, form, on, tmp_path):
    on(ranks, save_halfway, layout, form, tmp_path / "saved")
    [expected] = on(1, trained, "single", steps=4, base="adam")
    for other, count in [("fsdp", 3), ("ddp", 2), ("single", 1)]:
        assert_all_equal(on(count, resume, other, form, tmp_path / "saved"), expected, 1e-4)


def sharded_after_a_step(package, layout, swap):
    """accelerate swaps the new parameters into the groups. Others do not."""
    torch.manual_seed(0)
    model = package.Net()
    optimizer = package.NetOptimizer(model, **SETTINGS)
    names = {p: name for name, p in model.named_parameters()}
    backward(model, 0, whole=True)
    optimizer.step()
    spread(model, layout)
    for group in optimizer.param_groups if swap else ():
        group["params"] = [model.get_parameter(names[p]) for p in group["params"]]
    train(model, optimizer, range(1, 3))
    return everything(model, optimizer)


@pytest.mark.parametrize("swap", [False, True])
@pytest.mark.parametrize(("layout", "ranks"), [("fsdp", 2), ("columns", 3)])
def test_a_model_may_be_sharded_after_its_optimizer_is_built(layout, ranks, swap, on):
    [expected] = on(1, trained, "single")
    assert_all_equal(on(ranks, sharded_after_a_step, layout, swap), expected)


def built_after_a_forward_pass(package):
    torch.manual_seed(0)
    model = spread(package.Net(), "fsdp")
    model(torch.zeros(1, 1, dtype=torch.int64))
    optimizer = package.NetOptimizer(model, **SETTINGS)
    train(model, optimizer, range(3))
    return everything(model, optimizer)


def test_a_forward_pass_may_come_before_the_optimizer(on):
    [expected] = on(1, trained, "single")
    assert_all_equal(on(2, built_after_a_forward_pass), expected)


def missing_a_gradient(package, layout, on_all):
    model, optimizer = built(package, layout)
    train(model, optimizer, range(1))
    backward(model, 1)
    if on_all:
        next(itertools.islice(model.parameters(), 1, None)).grad = None
        optimizer.step()
    else:
        if dist.get_rank() == 1:
            model.zero_grad()
        with pytest.warns(RuntimeWarning, match="None on only some ranks"):
            optimizer.step()
    return everything(model, optimizer)


@pytest.mark.parametrize("tuning", ["cpu", "cuda"])
@pytest.mark.parametrize(("layout", "ranks"), [("ddp", 2), ("hsdp", 4)])
def test_a_gradient_that_is_none_on_one_rank_or_on_all(layout, ranks, tuning, on):
    [skipped] = on(1, trained, "single", steps=1, tuning=tuning)
    assert_all_equal(on(ranks, missing_a_gradient, layout, False, tuning=tuning), skipped, 1e-3)
    [expected] = on(1, missing_a_gradient, "single", True, tuning=tuning)
    assert_all_equal(on(ranks, missing_a_gradient, layout, True, tuning=tuning), expected, 1e-3)


def with_partial_gradients(package):
    """As sequence parallelism leaves them: each rank has one term of the sum."""
    torch.manual_seed(0)
    model = package.Net()
    backward(model, 0)
    terms = [p.grad for p in model.parameters()]
    distribute_module(model, mesh(False))
    for parameter, term in zip(model.parameters(), terms, strict=True):
        if term is not None:
            parameter.grad = DTensor.from_local(term / 2, mesh(False), [Partial()])
    model.frozen.requires_grad_(False)
    optimizer = package.NetOptimizer(model, **SETTINGS)
    optimizer.step()
    return everything(model, optimizer)


def test_partial_gradients_are_summed(on):
    [expected] = on(1, trained, "single", steps=1)
    assert_all_equal(on(2, with_partial_gradients), expected)


class OnAccelerator(torch.Tensor):
    """Stands in for a tensor on a GPU."""


class Accelerator(TorchFunctionMode):
    def __torch_function__(self, function, _, args=(), kwargs=None):
        if function is torch.Tensor.to and isinstance(args[-1], torch.device):
            kind = OnAccelerator if args[-1].type == "cuda" else torch.Tensor
            return args[0].clone().as_subclass(kind)
        if getattr(function, "__module__", "") == "torch.distributed.distributed_c10d":
            sent = args[0][0] if isinstance(args[0], list) else args[0]
            assert isinstance(sent, OnAccelerator), "No backend type associated with cpu"
        return function(*args, **(kwargs or {}))


def offloaded(package):
    model, optimizer = built(package, "hsdp")
    for step in range(3):
        backward(model, step)
        with mock.patch.object(dist, "get_backend_config", return_value="cuda:nccl"), Accelerator():
            optimizer.step()
    return everything(model, optimizer)


def test_weights_on_the_cpu_with_a_group_that_has_only_nccl(on):
    [expected] = on(1, trained, "single")
    assert_all_equal(on(4, offloaded), expected)


def trained_in_bfloat16(package, layout):
    torch.manual_seed(0)
    model = spread(package.Net().bfloat16(), layout)
    optimizer = package.NetOptimizer(model, **SETTINGS)
    train(model, optimizer, range(3))
    return everything(model, optimizer)


@pytest.mark.parametrize(("layout", "ranks"), [("ddp", 3), ("hsdp", 4)])
def test_replicas_of_bfloat16_weights_stay_identical(layout, ranks, on):
    results = on(ranks, trained_in_bfloat16, layout)
    assert_all_equal(results, results[0])


def whitening(package):
    """A rule that is written as a user would, with every stage and both kinds of state."""
    rules = package._runtime.optim.rules

    class Whiten(rules.Rule):
        def suits(self, weight, settings):
            return len(weight.shape) == 2

        def state(self, weight):
            return {"gram": rules.Buffer(weight.shape[1:] * 2), "third": rules.Buffer()}

        def local(self, step, directions):
            return directions.add_(step.average_("third", step.gradients, 0.5))

        def whole(self, step, directions):
            gram = step.average_("gram", directions.mT @ directions, 0.5)
            ridge = gram.abs().amax((1, 2), keepdim=True) * torch.eye(gram.shape[1])
            return torch.linalg.solve(gram + ridge, directions, left=False).contiguous()

        def apply(self, step, updates):
            return updates.mul_(0.5)

    return Whiten()


def with_a_rule_and_groups(package, layout, steps, path):
    torch.manual_seed(0)
    model = torch.nn.Sequential(package.Net(), torch.nn.Linear(1, 4), torch.nn.Linear(4, 1))
    wrapped = spread(model, layout)
    options = {"rules": [whitening(package)], "by_label": {"up": {"lr": 0.02}}}
    optimizer = package.NetOptimizer(wrapped, **SETTINGS, **options)
    optimizer.add_param_group({"params": model[1:].parameters()})
    if steps.start:
        weights, state = get_state_dict(wrapped, optimizer)
        dcp.load({"model": weights, "optimizer": state}, checkpoint_id=path)
        set_model_state_dict(wrapped, weights)
        set_optimizer_state_dict(wrapped, optimizer, state)
    train(wrapped, optimizer, steps)
    if path and not steps.start:
        weights, state = get_state_dict(wrapped, optimizer)
        dcp.save({"model": weights, "optimizer": state}, checkpoint_id=path)
    return everything(wrapped, optimizer)


@pytest.mark.parametrize(("layout", "ranks"), [("ddp", 2), ("columns", 3), ("hsdp", 4)])
def test_a_new_rule_and_added_groups_train_and_resume_in_any_layout(layout, ranks, on, tmp_path):
    [expected] = on(1, with_a_rule_and_groups, "single", range(4), None)
    on(ranks, with_a_rule_and_groups, layout, range(2), tmp_path / "saved")
    resumed = on(2, with_a_rule_and_groups, "fsdp", range(2, 4), tmp_path / "saved")
    assert_all_equal(resumed, expected, 1e-4)


def trained_from_meta(package, layout):
    with torch.device("meta"):
        model = package.Net()
    spread(model, layout).to_empty(device="cpu")
    torch.manual_seed(dist.get_rank())  # The first rank's seed decides.
    model.reset_parameters()
    optimizer = package.NetOptimizer(model, **SETTINGS)
    train(model, optimizer, range(3))
    return everything(model, optimizer)


@pytest.mark.parametrize(("layout", "ranks"), [("fsdp", 2), ("columns", 3), ("hsdp", 4)])
def test_a_model_sharded_on_meta_starts_as_any_other(layout, ranks, on):
    [expected] = on(1, trained, "single")
    assert_all_equal(on(ranks, trained_from_meta, layout), expected)


def started_as_if_large(package, layout):
    with mock.patch.multiple(package._runtime.linalg.orthogonal, _BLOCK=2, _LARGE_ELEMENTS=1):
        return (trained if layout == "single" else trained_from_meta)(package, layout)


def test_only_the_first_rank_draws_a_large_matrix(on):
    [expected] = on(1, started_as_if_large, "single")
    assert_all_equal(on(2, started_as_if_large, "fsdp"), expected)


NEWER = """
input tokens: index[?time]
model Net =
    embed: Embed(7, 12) + Broadcast(Parameter(12))
    >> blocks: Repeat(2, Identity + (BatchNorm >> moe: Experts(3, 2, Linear(12), balance = 0)))
    >> memory: GRU(6)
    >> head: Linear(1)
"""


def trained_with_buffers(_, path, layout):
    torch.manual_seed(0)
    package = loaded(path)
    model = spread(package.Net(), layout)
    train(model, package.NetOptimizer(model, lr=0.1), range(3))
    return gathered(model.state_dict().values())


@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_batch_statistics_experts_and_recurrences_are_as_in_one_process(layout, on, spec_file):
    path = spec_file(NEWER)
    [expected] = on(1, trained_with_buffers, path, "single")
    assert_all_equal(on(2, trained_with_buffers, path, layout), expected, 1e-3)


def trained_as_a_copy(package):
    model, optimizer = copy.deepcopy(built(package, "ddp"))
    train(model, optimizer, range(3))
    return everything(model, optimizer)


def test_a_deep_copy_keeps_its_process_group(on):
    [expected] = on(1, trained, "single")
    assert_all_equal(on(2, trained_as_a_copy), expected)
