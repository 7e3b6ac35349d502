"""Padding changes nothing at the real positions, with or without a cache."""

import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from oracles import example_input
from random_specs import Writer, accepted
from support import check, errors, net

KEEP = "input keep: mask[?time]"


def padded_spec(seed, *, causal):
    """A random model of sequences, which names its mask only once."""
    writer = Writer(seed)
    while True:
        writer.declarations = ["shared table = Embed(9, 4)"]
        kind = writer.random.choice(["float[?time, 6]", "index[?time]"])
        start = "(table + Positions(7, 4)) / 2 >> " if "index" in kind else ""
        last = "Conv1d(4, 3, dilation = 2, causal = true, mask = keep)"
        source = writer.source(kind, start, " >> ".join([*writer.stages(2, 1), last]))
        source = source.replace("shared table = Embed(9, 4)", "") if not start else source
        if causal:
            source = source.replace("Attend(mask", "Attend(true, mask").replace(
                "(window", "(true, window"
            )
            source = source.replace("Attend()", "Attend(true)").replace(
                "3, 1, 1", "3, causal = true"
            )
        if not (causal and "Custom" in source) and (report := accepted(source)):
            return source, report


def with_padding(rows, masks):
    """The rows, put where each mask is true. Float padding is NaN."""
    batch = torch.full((*masks.shape, *rows[0].shape[1:]), 3, dtype=rows[0].dtype)
    batch = batch * torch.nan if batch.is_floating_point() else batch
    batch[masks] = torch.cat(rows)
    return batch


def masks_of(*pictures):
    return torch.tensor([[mark == "x" for mark in picture] for picture in pictures])


def assert_as_if_alone(model, tensor_type, masks, run):
    rows = [example_input(tensor_type, 1, int(count))[0] for count in masks.sum(1)]
    alone = [model(row[None], torch.ones(1, len(row), dtype=torch.bool))[0] for row in rows]
    torch.testing.assert_close(run(with_padding(rows, masks), masks)[masks], torch.cat(alone))


@pytest.mark.parametrize("seed", range(25))
@torch.no_grad()
def test_padded_equals_unpadded(seed, load):
    source, report = padded_spec(seed, causal=False)
    model = load(source).Net().double().eval()
    masks = masks_of("....xxxxx", "xxx......", "..xxxxxx.", "........x")
    assert_as_if_alone(model, report.model.input, masks, model)


@pytest.mark.parametrize("seed", range(25))
@torch.no_grad()
def test_cached_and_padded_equals_whole_and_unpadded(seed, load):
    source, report = padded_spec(seed, causal=True)
    model = load(source).Net().double().eval()
    # A prompt that is padded on the right leaves a gap before what is generated.
    masks = masks_of(".........xxxxxxx", "xxx.........xxxx", ".x.x..x..x...xx.")

    def in_pieces(x, keep):
        cache, cuts = model.new_cache(rewind=0), sorted(random.Random(seed).sample(range(1, 16), 8))
        pieces = zip(x.tensor_split(cuts, 1), keep.tensor_split(cuts, 1), strict=True)
        return torch.cat([model(*piece, cache) for piece in pieces], 1)

    assert_as_if_alone(model, report.model.input, masks, in_pieces)


@pytest.mark.parametrize("length", ["?time", "6"])
def test_a_mask_reaches_only_its_own_sequence(length, load):
    """Both have one length, and share an encoder that names no mask."""
    source = f"""
        input a: index[{length}] input keep: mask[{length}] input b: index[{length}]
        shared encode = Embed(7, 4) + Positions(6, 4) >> Conv1d(4, 2, causal = true) >> Mean
        model Net = (encode, b >> encode, Embed(7, 4) >> Mean(mask = keep))
    """
    model, (a, b) = load(source).Net(), torch.randint(7, (2, 1, 6))
    left, right = masks_of("..xxxx"), masks_of("xxxx..")
    first, second = model(a, left, b), model(a.roll(-2, 1), right, b)
    torch.testing.assert_close(first, second)
    torch.testing.assert_close(first[1], model(b, left | right, b)[0])


def test_an_image_of_one_axis_is_masked_too(load):
    body = (
        "Conv1d(3, 3, padding = 1, bias = true, mask = keep) >> Conv1d(2, 3, padding = 1) >> Mean"
    )
    model, x = load(net(body, "image[2, ?time]") + KEEP).Net(), torch.randn(1, 2, 4)
    padded = model(F.pad(x, (2, 1), value=9), masks_of("..xxxx."))
    torch.testing.assert_close(padded, model(x, masks_of("xxxx")))


@pytest.mark.parametrize(
    ("body", "input", "message"),
    [
        ("Conv1d(3, 3, mask = keep)", "float[?time, 2]", "changes the length"),
        ("Conv1d(3, 1, mask = keep) >> AvgPool(2)", "image[2, ?time]", "mixes padding in"),
        (
            "Rope >> Bias >> (Mean(mask = keep), Mean(mask = other))",
            "float[?time, 2]",
            "takes none",
        ),
    ],
)
def test_what_cannot_be_masked_is_named(body, input, message):
    source = net(body, input) + KEEP + " input other: mask[?time]" * ("other" in body)
    [warning] = [each for each in check(source).warnings if each.code == "padding"]
    assert message in warning.message


def test_a_mask_of_another_length_is_refused():
    [problem] = errors(net("Bias >> Rope(mask = keep)", "float[?length, 2]") + KEEP)
    assert "is not a mask input as long as" in problem.message


def test_a_query_that_sees_no_key_gives_zero_with_any_kernel(load):
    source = net(
        "(Linear(4), Linear(4), Linear(4)) >> Attend(true, mask = keep)", "float[?time, 4]"
    )
    model, fused = load(source + KEEP).Net(), F.scaled_dot_product_attention

    def like_cudnn(q, k, v, visible, *rest, **options):
        return fused(q, k, v, visible | ~visible.any(-1, keepdim=True), *rest, **options)

    with mock.patch.object(F, "scaled_dot_product_attention", like_cudnn):
        output = model(torch.randn(1, 5, 4), masks_of("..xxx"))
    assert not output[:, :2].any()
    assert output[:, 2:].all()
