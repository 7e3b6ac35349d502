"""Recurrences, packed documents, pairs of positions and stretched rotations."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding, apply_rotary_pos_emb

from oracles import recurrence
from support import check, errors, net

SEQUENCE = "float[?time, 8]"
QKV = "(q: Linear(8) >> Heads(2), k: Linear(8) >> Heads(2), v: Linear(8) >> Heads(2))"
RECURRENCES = ["(Linear(8), 2 + Linear(8)) >> Scan", "GRU(8)"]


def built(load, body, inputs="", first=SEQUENCE):
    return load(f"input x: {first} {inputs} model Net = {body}").Net().double()


@pytest.mark.parametrize("length", [1, 2, 3, 16, 17, 47])
def test_a_scan_and_its_gradients_equal_a_loops(length, load):
    scan = load(net(RECURRENCES[0], SEQUENCE))._runtime.nn.recurrence.scan
    pair = [torch.randn(2, 3, length, 4, dtype=torch.float64).mul(5).requires_grad_() for _ in "vz"]
    found = scan(*pair)
    expected = recurrence(lambda h, v, z: v.lerp(h, z.sigmoid()), 4, *pair)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(y.sin().sum(), pair) for y in (found, expected))
    )


def test_a_scan_keeps_slow_gates_in_half_precision(load):
    scan = load(net(RECURRENCES[0], SEQUENCE))._runtime.nn.recurrence.scan
    ones = torch.ones(1, 3000, 1, dtype=torch.bfloat16)
    expected = 1 - torch.sigmoid(torch.tensor(8.0)).item() ** 3000
    assert scan(ones, 8 * ones)[0, -1].item() == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("body", RECURRENCES)
@torch.no_grad()
def test_a_recurrences_cache_does_not_grow_and_can_be_cropped(body, load):
    model, x = built(load, body), torch.randn(2, 300, 8).double()
    cache, expected, sizes = model.new_cache(rewind=4), model(x), []
    for start in range(0, 300, 3):
        torch.testing.assert_close(
            model(x[:, start : start + 3], cache), expected[:, start : start + 3]
        )
        sizes.append(sum(b.numel() for each in cache.histories.values() for b in each.buffers))
    assert max(sizes[50:]) <= max(sizes[:50]) < 2 * 8 * 30
    cache.crop(296)
    torch.testing.assert_close(model(x[:, 296:], cache), expected[:, 296:])


def test_a_gru_loads_torchs_weights(load):
    model, theirs = built(load, "a: GRU(5)"), torch.nn.GRU(8, 5, batch_first=True).double()
    assert not model.a.bias_hh_l0.any()
    model.a.load_state_dict(theirs.state_dict())
    x = torch.randn(2, 6, 8).double()
    torch.testing.assert_close(model(x), theirs(x)[0])


@pytest.mark.parametrize(
    "stage",
    [
        *RECURRENCES,
        "Identity + Positions(5, 8)",
        "Conv1d(8, 3, dilation = 2, groups = 2, bias = true, causal = true)",
        "Conv1d(8, 3, padding = 1)",
        "(Rope, Rope, Linear(8)) >> Attend(window = 2)",
        f"{QKV} >> Attend(true) >> MergeHeads",
    ],
)
def test_packed_documents_give_what_each_does_alone(stage, load):
    body = f"first: ({stage}) >> Rope(mask = which)"
    model = built(load, body, "input which: documents[?time]")
    x, lengths = torch.randn(2, 9, 8).double(), ([4, 1, 4], [5, 4])
    # A number that comes again starts a new document.
    which = torch.tensor([[7, 7, 7, 7, 0, 7, 7, 7, 7], [0] * 5 + [1] * 4])
    for row, packed, own in zip(x, model(x, which), lengths, strict=True):
        alone = [
            model(d[None], torch.zeros(1, len(d), dtype=torch.int64))[0] for d in row.split(own)
        ]
        torch.testing.assert_close(packed, torch.cat(alone))


def test_what_would_mix_documents_is_refused_or_warned_of():
    before = "input x: float[?time, 8] input which: documents[?time] model Net = Linear(8) >> "
    assert "no documents" in errors(before + "Mean(mask = which)")[0].message
    assert "documents apart" in errors(before + "Select(0, mask = which)")[0].message
    [warning] = check(before + "Rope(mask = which) >> Mean").warnings
    assert "mixes the documents" in warning.message


@pytest.mark.parametrize("channels", [1, 2])
@pytest.mark.parametrize("causal", ["true", "false"])
def test_pairwise_masks_and_biases(causal, channels, load):
    inputs = "input keep: mask[?time] input edges: mask[?time, ?time]"
    inputs += f" input b: float[?time, ?time, {channels}]"
    model = built(load, f"{QKV} >> Attend({causal}, 3, mask = (keep, edges), bias = b)", inputs)
    x, bias = (
        torch.randn(2, 5, 8).double(),
        torch.randn(2, 5, 5, channels).double().requires_grad_(),
    )
    keep, edges = torch.rand(2, 5) < 0.8, torch.rand(2, 5, 5) < 0.6
    q, k, v = (f(x).view(2, 5, 2, 4).transpose(1, 2) for f in (model.q, model.k, model.v))
    seen = (edges & keep[:, None]).tril(0 if causal == "true" else 5)[:, None]
    logits = 3 * q @ k.mT / 4 + bias.permute(0, 3, 1, 2)
    expected = (logits.masked_fill(~seen, -1e30).softmax(-1) * seen) @ v
    found = model(x, keep, edges, bias)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(y.sin().sum(), bias) for y in (found, expected))
    )
    assert not hasattr(model, "new_cache")


def test_relative_positions_can_be_learnt_as_a_bias(load):
    body = f"{QKV} >> Attend(bias = apart >> table: Embed(9, 2))"
    model = built(load, body, "input apart: index[?time, ?time]")
    apart = (torch.arange(5)[:, None] - torch.arange(5) + 4).expand(2, 5, 5)
    model(torch.randn(2, 5, 8).double(), apart).square().sum().backward()
    assert model.table.weight.grad.all()


@pytest.mark.parametrize(
    ("options", "theirs"),
    [
        ("", {"rope_type": "default"}),
        ("factor = 4", {"rope_type": "linear", "factor": 4.0}),
        (
            "factor = 8, context = 256",
            {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        ),
        ("factor = 4, context = 256, yarn = true", {"rope_type": "yarn", "factor": 4.0}),
    ],
)
def test_stretched_rotations_with_ids_equal_transformers(options, theirs, load):
    stretched = {"original_max_position_embeddings": 256} if "context" in options else {}
    settings = {"rope_theta": 500.0, **theirs, **stretched}
    config = transformers.LlamaConfig(
        head_dim=32, max_position_embeddings=1024, rope_parameters=settings
    )
    body = f"Gain >> Heads(2) >> Rope(500, ids = at, {options})"
    model = built(load, body, "input at: index[?time]", "float[?time, 64]").float()
    x, at = torch.randn(2, 5, 64), torch.randint(1000, (2, 5))
    heads = x.view(2, 5, 2, 32).transpose(1, 2)
    expected, _ = apply_rotary_pos_emb(heads, heads, *LlamaRotaryEmbedding(config)(x, at))
    torch.testing.assert_close(model(x, at), expected, atol=1e-3, rtol=0)


def test_a_partial_rotation_leaves_the_other_channels(load):
    x = torch.randn(2, 5, 8).double()
    found = built(load, "Gain >> Rope(channels = 6)")(x)
    turned = built(load, "Gain >> Rope", first="float[?time, 6]")(x[..., :6])
    torch.testing.assert_close(found, torch.cat([turned, x[..., 6:]], -1))


def test_a_graphs_neighbours_are_averaged(load):
    model = built(load, "(Gain, edges) >> Mix", "input edges: mask[?targets, ?time]")
    x, edges = torch.randn(1, 3, 8).double(), torch.tensor([[[1, 0, 1], [0, 0, 0]]])
    torch.testing.assert_close(model(x, edges)[0], F.pad(x[:, ::2].mean(1), (0, 0, 0, 1)))
