"""What serving asks of a cache."""

import contextlib
import copy
import pickle

import pytest
import torch
from test_decoding import QKV, attention_model

import modspec
from support import EXAMPLES, net

WINDOWED = net(
    f"Embed(7, 8) >> Conv1d(8, 3, causal = true) >> Repeat(2, {QKV} >> Attend(true, window = 4%s)"
    " >> MergeHeads)",
    "index[?time]",
)


@pytest.fixture(params=["full", "windowed", "masked"])
def run(request, load):
    """A model as a function of tokens and a cache. Token 0 is padding, if it has a mask."""
    sources = {
        "full": attention_model("true", "Conv1d(2, 3, causal = true)").replace("12", "99"),
        "windowed": WINDOWED % "",
        "masked": WINDOWED % ", mask = keep" + "input keep: mask[?time]",
    }
    model = load(sources[request.param]).Net().double()

    def run(tokens, cache=None):
        if request.param != "masked":
            return model(tokens, cache)
        return model(tokens, tokens != 0, cache) * (tokens != 0)[..., None]

    run.model = model
    return run


TOKENS = torch.randint(7, (3, 40), generator=torch.Generator().manual_seed(0))


def filled(run, length, **options):
    cache = run.model.new_cache(**options)
    for piece in TOKENS[:, :length].split(3, 1):
        run(piece, cache)
    return cache


def assert_continues(run, cache, tokens=TOKENS):
    start = cache.length
    torch.testing.assert_close(run(tokens[:, start:], cache), run(tokens)[:, start:])


@torch.no_grad()
def test_a_call_that_fails_anywhere_leaves_the_cache_as_it_was(run):
    def fail(*_):
        raise KeyboardInterrupt

    cache = filled(run, 20, rewind=0)
    for layer in list(run.model.modules())[1:]:
        if not isinstance(layer, torch.nn.ModuleList):
            with layer.register_forward_hook(fail), pytest.raises(KeyboardInterrupt):
                run(TOKENS[:, :2], cache)
    for wrong in (TOKENS[:, :1] + 7, TOKENS[:2, :1]):
        with pytest.raises((IndexError, ValueError)):
            run(wrong, cache)
    assert_continues(run, cache)


@torch.no_grad()
def test_reordering_for_beam_search(run):
    cache = filled(run, 25, rewind=0)
    with pytest.raises(IndexError, match="has 3 sequences"):
        cache.reorder([3])
    cache.reorder([2, 0, 0, 2])
    assert_continues(run, cache, TOKENS[[2, 0, 0, 2]])


@pytest.mark.parametrize("length", [0, 19, 22, 24])
@torch.no_grad()
def test_cropping_for_speculation(length, run):
    cache = filled(run, 24, rewind=5)
    cache.crop(length)
    assert_continues(run, cache, torch.cat([TOKENS[:, :length], TOKENS.flip(1)], 1))


@torch.no_grad()
def test_cropping_further_is_right_or_refused(run, request):
    cache = filled(run, 30, rewind=2)
    forgets = "full" not in request.node.name
    refused = pytest.raises(ValueError, match=r"new_cache\(rewind=27\)")
    with refused if forgets else contextlib.nullcontext():
        cache.crop(3)
    assert_continues(run, cache)


@pytest.mark.parametrize(
    "fork", [copy.copy, copy.deepcopy, lambda c: pickle.loads(pickle.dumps(c))]
)
@torch.no_grad()
def test_a_copy_is_independent(fork, run):
    cache = filled(run, 10)
    other = fork(cache)
    run(TOKENS[:, 10:11], cache)
    run(TOKENS[:, :2], other)
    assert_continues(run, cache)


@pytest.mark.parametrize("mask", ["", ", mask = keep"])
@torch.no_grad()
def test_a_window_bounds_the_memory(mask, load):
    model = load(WINDOWED % mask + "input keep: mask[?time]" * bool(mask)).Net()
    cache, sizes = model.new_cache(rewind=2), []
    keep = [torch.tensor([[True], [False], [True]])] * bool(mask)
    for _ in range(200):
        model(TOKENS[:, :1], *keep, cache)
        sizes.append(sum(b.nbytes for history in cache.histories.values() for b in history.buffers))
    assert max(sizes[100:]) <= max(sizes[:100])


@torch.no_grad()
def test_a_cached_call_compiles_as_one_graph(load):
    model = load(WINDOWED % "").Net()
    compiled, cache = (
        torch.compile(model, fullgraph=True, backend="eager"),
        model.new_cache(rewind=0),
    )
    pieces = [compiled(piece, cache) for piece in TOKENS[:, :12].split([10, 1, 1], 1)]
    torch.testing.assert_close(torch.cat(pieces, 1), model(TOKENS[:, :12]))


def test_any_mix_of_grad_modes(run):
    modes = [torch.inference_mode, torch.inference_mode, torch.no_grad, torch.enable_grad] * 2
    cache, expected = run.model.new_cache(), run(TOKENS)
    for start, mode in enumerate([*modes, *modes[::-1]]):
        with mode():
            found = run(TOKENS[:, start : start + 1], cache)
        torch.testing.assert_close(found, expected[:, start : start + 1])


def test_backward_through_the_cache_is_that_of_the_whole(run):
    cache, weights = run.model.new_cache(rewind=1), list(run.model.parameters())
    outputs = torch.cat([run(piece, cache) for piece in TOKENS.split(3, 1)], 1)
    with torch.no_grad():  # Later use must not write over what autograd has saved.
        cache.crop(39)
        run(TOKENS[:, :1], cache)
    found, expected = (
        torch.autograd.grad(y.square().sum(), weights) for y in (outputs, run(TOKENS))
    )
    torch.testing.assert_close(found, expected)


@torch.no_grad()
def test_an_encoders_input_is_reordered_and_may_not_change():
    model = modspec.load(EXAMPLES / "seq2seq.mod", width=16).Seq2Seq()
    source, keep, target = TOKENS[:, :5], TOKENS[:, :5] > 0, TOKENS[:, 5:9]
    model(source, keep, target[:, :2], cache := model.new_cache())
    cache.reorder(order := torch.tensor([1, 1, 0]))
    with pytest.raises(ValueError, match="has changed"):
        model(source, keep, target[:, 2:], cache)
    inputs = source[order], keep[order]
    expected = model(*inputs, target[order])[:, 2:]
    torch.testing.assert_close(model(*inputs, target[order, 2:], cache), expected)
