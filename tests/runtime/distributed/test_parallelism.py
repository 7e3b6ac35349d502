"""Tensor and sequence parallelism, alone and with FSDP2, against one process."""

import functools
import sys

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from test_distributed import assert_all_equal, everything, loaded
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from modspec.analysis.parallelism import parallelism_of
from modspec.files import SpecFile
from oracles import example_inputs
from random_specs import random_spec
from support import EXAMPLES, check, net
from worlds import World

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="loopback is `lo` only on Linux"),
    pytest.mark.filterwarnings("ignore:torch.distributed is disabled"),
]

# Grouped queries, gains on heads, biases, a frozen gain, a mask, a convolution and a tied head.
SPEC = """
input tokens: index[?time]
input keep: mask[?time]
shared table = Embed(11, 12)
module Unit(heads) = project: Linear(4 * heads) >> Heads(heads) >> RMSNorm >> gain: Gain >> Rope
module Attention =
    (q: Unit(4), k: Unit(2), v: Linear(8, bias = true) >> Heads(2))
    >> Attend(causal = true, mask = keep)
    >> MergeHeads
    >> out: Linear(12, bias = true)
module Mlp = (gate: Linear(20) >> SiLU) * (up: Linear(20, heads = 2)) >> down: Linear(12)
module Block = Identity + (RMSNorm >> norm: Gain >> attn: Attention) >> Identity + (mlp: Mlp)
model Net =
    table + (positions: Positions(8, 12))
    >> shift: Conv1d(12, 2, causal = true)
    >> blocks: Repeat(2, Block)
    >> frozen: Gain(mass = 0)
    >> Unembed(table)
"""
RANKS = {"single": 1, "tensor": 2, "sequence": 2, "fsdp": 2, "tensor+fsdp": 4, "sequence+fsdp": 4}


@pytest.fixture(scope="module")
def on(tmp_path_factory):
    """Run `function(package, ...)` for a spec's text on so many ranks, or here if 1."""
    worlds, folder = {}, tmp_path_factory.mktemp("specs")

    def run(ranks, source, function, *args):
        (spec := folder / f"net{abs(hash(source))}.mod").write_text(source)
        if ranks == 1:
            return [with_package(spec, function, *args)]
        if ranks not in worlds or not worlds[ranks].alive:
            worlds[ranks] = World(ranks, tmp_path_factory.mktemp("world") / "rendezvous")
        return worlds[ranks].run(with_package, spec, function, *args)

    yield run
    for world in worlds.values():
        world.close()


def with_package(spec, function, *args):
    torch.manual_seed(0)
    return function(loaded(spec), *args)


@functools.cache
def mesh(name):
    if dist.get_world_size() == 4:
        return square()[name]
    return init_device_mesh("cpu", (2,))


@functools.cache
def square():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))


def spread(model, layout):
    if layout not in ("single", "fsdp"):
        parallelize_module(
            model, mesh("tensor"), model.parallel_plan(sequence="sequence" in layout)
        )
    if "fsdp" in layout:
        for module in (*model.blocks, model):
            fully_shard(module, mesh=mesh("data"))
    return model


def batch(step):
    tokens = torch.randint(11, (4, 6), generator=torch.Generator().manual_seed(step))
    return tokens, tokens > 1


def trained(package, layout, steps, path=None, meta=False):
    with torch.device("meta" if meta else "cpu"):
        model = spread(package.Net().double(), layout)
    if meta:
        model.to_empty(device="cpu").reset_parameters()
    optimizer = package.NetOptimizer(model, 0.1, weight_decay=0.1)
    if steps.start:
        weights, state = get_state_dict(model, optimizer)
        dcp.load({"model": weights, "optimizer": state}, checkpoint_id=path)
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)
    for step in steps:
        inputs = batch(step)
        if "fsdp" in layout:
            inputs = [each.chunk(2)[mesh("data").get_local_rank()] for each in inputs]
        (model(*inputs) - 1).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    if path and not steps.start:
        weights, state = get_state_dict(model, optimizer)
        dcp.save({"model": weights, "optimizer": state}, checkpoint_id=path)
    found = everything(model, optimizer)
    return [*found, model(*batch(99)).detach()]


@pytest.mark.parametrize("layout", ["tensor", "sequence", "tensor+fsdp", "sequence+fsdp"])
def test_outputs_and_weights_are_one_processs_and_resume_in_other_layouts(layout, on, tmp_path):
    [halfway], [expected] = (on(1, SPEC, trained, "single", range(n)) for n in (2, 4))
    saved = tmp_path / "saved"
    assert_all_equal(on(RANKS[layout], SPEC, trained, layout, range(2), saved), halfway, 1e-9)
    for other in ("single", "fsdp", "sequence+fsdp" if RANKS[layout] == 2 else "tensor"):
        assert_all_equal(on(RANKS[other], SPEC, trained, other, range(2, 4), saved), expected, 1e-9)


def test_a_model_split_on_meta_starts_as_any_other(on):
    [expected] = on(1, SPEC, trained, "single", range(1), None, True)
    assert_all_equal(on(4, SPEC, trained, "sequence+fsdp", range(1), None, True), expected, 1e-9)


@torch.no_grad()
def decoded(package, layout):
    model = spread(package.Net(), layout)
    cache = model.new_cache()
    pieces = zip(*(each.split(2, 1) for each in batch(0)), strict=True)
    return [torch.cat([model(*piece, cache) for piece in pieces], 1)]


@pytest.mark.parametrize("layout", ["tensor", "sequence"])
def test_a_split_model_decodes(layout, on):
    assert_all_equal(on(2, SPEC, decoded, layout), on(1, SPEC, decoded, "single")[0])


def outputs_and_gradients(package, layout, inputs):
    model = spread(package.Net().double().eval(), layout)
    output = model(*inputs)
    output.square().sum().backward()
    gradients = [p.grad for p in model.parameters() if p.grad is not None]
    return [
        output.detach(),
        *(g.full_tensor() if hasattr(g, "full_tensor") else g for g in gradients),
    ]


def test_random_specs_split_rightly_or_not_at_all(on):
    counts = {"tensor": 0, "sequence": 0}
    for seed in range(60):
        source, report = random_spec(seed, depth=2)
        plan, inputs = parallelism_of(report), example_inputs(report.model, time=4)
        can = {"tensor": plan.divisor, "sequence": not plan.sequence_obstacle}
        for layout in (name for name in can if can[name] and plan.divisor % 2 == 0):
            if counts[layout] < 8:
                [expected] = on(1, source, outputs_and_gradients, "single", inputs)
                for found in on(2, source, outputs_and_gradients, layout, inputs):
                    torch.testing.assert_close(found, expected)
                counts[layout] += 1
    assert min(counts.values()) >= 4


def by_hand(package, columns, shape):
    model, x = package.Net(), torch.randn(shape)
    expected = model(x)
    plan = {name: ColwiseParallel() for name in columns} | {"out": RowwiseParallel()}
    try:
        found = parallelize_module(model, mesh("tensor"), plan)(x)
        found.square().sum().backward()
        package.NetOptimizer(model).step()
    except (ValueError, RuntimeError) as refusal:
        return str(refusal)
    return "equal" if torch.allclose(found, expected, atol=1e-6) else "wrong"


def attention(q="Heads(4)", kv="Heads(4)", width=16, end="MergeHeads"):
    parts = f"q: Linear(16) >> {q}, k: Linear({width}) >> {kv}, v: Linear({width}) >> {kv}"
    return f"({parts}) >> Attend >> {end}"


@pytest.mark.parametrize(
    ("body", "columns", "outcome"),
    [
        (attention(q="Heads(4) >> Rope"), "qkv", "equal"),
        (attention(kv="Heads(2)", width=8), "qkv", "equal"),
        (attention(kv="Heads(2)", width=8), "q", "split over ranks in different ways"),
        (attention("Heads(1)", "Heads(1)"), "qkv", "no whole number of heads"),
        (attention("Identity", "Identity", end="Identity"), "qkv", "mixes 16 channels"),
        (attention(q="Heads(4) >> g: Gain"), "qkv", "copy of `g.weight` have different gradients"),
        ("q: Linear(16) >> Softmax", "q", "mixes 16 channels"),
        ("(q: Linear(8), k: Linear(8)) >> Concat", "qk", "mixes 8 channels"),
    ],
)
def test_a_plan_written_by_hand_is_right_or_refused(body, columns, outcome, on):
    source = net(f"{body} >> out: Linear(8)", "float[?time, 8]")
    assert all(outcome in each for each in on(2, source, by_hand, columns, (2, 3, 8)))


def refusals(package):
    model = package.Net()
    with pytest.raises(ValueError, match=r"4 ranks cannot share .* must divide 2"):
        parallelize_module(model, init_device_mesh("cpu", (4,)), model.parallel_plan())
    with pytest.raises(ValueError, match="5 positions cannot be shared evenly by 2"):
        spread(model, "sequence")(*(each[:, :5] for each in batch(0)))
    with pytest.raises(ValueError, match="call `fully_shard` after"):
        spread(spread(package.Net(), "fsdp"), "tensor")


def test_layouts_that_cannot_work_are_refused(on, load):
    on(4, SPEC, refusals)
    pooled = load(net("Linear(4) >> RMSNorm >> Mean", "float[?time, 8]")).Net()
    with pytest.raises(ValueError, match="`Mean` needs the whole sequence"):
        pooled.parallel_plan(sequence=True)
    with pytest.raises(ValueError, match="no pair of matrices"):
        pooled.parallel_plan()


def test_adapters_do_not_keep_attention_from_being_split():
    plan = parallelism_of(SpecFile(EXAMPLES / "lora.mod").check({"depth": "2"}))
    roles = [plan.roles[f"blocks.*.attn.{name}"] for name in ("q.base", "q.up", "q.down", "out")]
    assert roles == ["column", "column", "position", "row"]


def test_a_chain_is_split_in_pairs():
    chain = " >> ReLU >> ".join(f"{name}: Linear(6)" for name in "abcde")
    roles = parallelism_of(check(net(chain))).roles
    assert roles == {"a": "column", "b": "row", "c": "column", "d": "row"}
