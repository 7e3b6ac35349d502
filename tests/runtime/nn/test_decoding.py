"""The key-value cache, and the checks on a model's inputs."""

import pytest
import torch

import modspec
from oracles import example_inputs
from random_specs import random_spec
from support import EXAMPLES, check, net

QKV = "(Heads(4) >> Rope, Linear(4) >> Heads(2) >> Rope, Linear(4) >> Heads(2))"


def attention_model(options, after="Identity"):
    block = f"Residual(1/2, {QKV} >> Attend({options}) / 3 >> MergeHeads)"
    body = f"(Embed(7, 8) + Positions(12, 8)) / 2 >> Repeat(2, {block}) >> {after}"
    return net(body, "index[?time]") + "input keep: mask[?time]" * ("keep" in options)


def in_pieces(model, inputs, lengths, fixed=()):
    cache = model.new_cache()
    pieces = zip(*(each.split(lengths, 1) for each in inputs), strict=True)
    return torch.cat([model(*fixed, *piece, cache=cache) for piece in pieces], 1)


@pytest.mark.parametrize("lengths", [[1] * 12, [5, 1, 4, 2]], ids=str)
@pytest.mark.parametrize("options", ["true", "true, window = 3", "true, mask = keep"])
@torch.no_grad()
def test_cached_calls_equal_the_full_pass(options, lengths, load):
    source = attention_model(options, "Conv1d(2, 3, dilation = 2, causal = true)")
    model, inputs = load(source).Net(), example_inputs(check(source).model, time=12)
    torch.testing.assert_close(in_pieces(model, inputs, lengths), model(*inputs))


@torch.no_grad()
def test_random_models_that_get_a_cache_are_causal(load):
    cached = 0
    for seed in range(150):
        source, report = random_spec(seed, depth=1)
        if "Attend(true" in source and hasattr(model := load(source).Net(), "new_cache"):
            inputs = example_inputs(report.model)
            model.double().eval()
            torch.testing.assert_close(in_pieces(model, inputs, [2, 1, 2]), model(*inputs))
            cached += 1
    assert cached >= 3


@pytest.mark.parametrize(
    "source",
    [
        attention_model("false"),
        attention_model("true", "Mean"),
        attention_model("true", "Conv1d(2, 3)"),
    ],
)
def test_a_model_that_looks_ahead_gets_no_cache(source, load):
    assert not hasattr(load(source).Net, "new_cache")


@torch.no_grad()
def test_each_token_of_a_seq2seq_model_meets_the_weights_once():
    model = modspec.load(EXAMPLES / "seq2seq.mod", width=16).Seq2Seq()
    source, target = torch.randint(16, (2, 7)), torch.randint(16, (2, 5))
    keep = torch.arange(7) < torch.tensor([[7], [4]])
    rows = []
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_hook(lambda _, inputs, __: rows.append(inputs[0].shape[1]))
    expected, full_pass = model(source, keep, target), sum(rows)
    torch.testing.assert_close(in_pieces(model, [target], 1, (source, keep)), expected)
    assert sum(rows) == 2 * full_pass
    # What is under the padding has no effect.
    torch.testing.assert_close(model(source.where(keep, 3), keep, target), expected)


def test_a_cache_is_for_one_batch_and_as_many_positions_as_the_model_has(load):
    model = load(attention_model("true")).Net()
    model(torch.zeros(2, 3, dtype=torch.long), cache := model.new_cache())
    with pytest.raises(ValueError, match="another batch size"):
        model(torch.zeros(1, 1, dtype=torch.long), cache)
    with pytest.raises(ValueError, match="12 positions, and was given 13"):
        model(torch.zeros(1, 13, dtype=torch.long))


@pytest.mark.parametrize(
    ("x", "keep", "message"),
    [
        (torch.ones(2, 3, 7), torch.ones(2, 3) > 0, r"`x` must have shape \[batch, time, 8\]; got"),
        (torch.ones(3, 8), torch.ones(3) > 0, r"`x` must have shape .*; got \[3, 8\]"),
        (torch.ones(2, 3, 8).long(), torch.ones(2, 3) > 0, "`x` must be a tensor of floating"),
        ([1.0], torch.ones(2, 3) > 0, "`x` must be a tensor .* got list"),
        (torch.ones(2, 3, 8), torch.ones(2, 3), "`keep` must be a tensor of booleans"),
        (
            torch.ones(2, 3, 8),
            torch.ones(2, 1) > 0,
            r"time axis is \[3\] in `x` but \[1\] in `keep`",
        ),
        (torch.ones(2, 3, 8), torch.ones(1, 3) > 0, "the batch axis"),
    ],
)
def test_a_wrong_input_is_named(x, keep, message, load):
    source = net("Bias >> Mean(mask = keep)", "float[?time, 8]") + "input keep: mask[?time]"
    with pytest.raises((TypeError, ValueError), match=message):
        load(source).Net()(x, keep)
