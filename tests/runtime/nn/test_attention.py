"""Attention takes torch's fused kernel in every form, and a window takes linear memory."""

from types import SimpleNamespace

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from modspec.runtime.nn import attention
from modspec.runtime.nn.cache import Cache, CacheScope
from oracles import attention as by_hand
from support import Recorder

HEADS = {"none": ((), ()), "equal": ((2,), (2,)), "grouped": ((4,), (2,))}


@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize("window", [0, 1, 3, 40])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("heads", HEADS)
def test_outputs_and_gradients_by_the_fused_kernel(heads, causal, window, is_masked, monkeypatch):
    monkeypatch.setattr(attention, "_BLOCK", 4)
    own, shared = HEADS[heads]
    inputs = [torch.randn(2, *n, 27, 8).double().requires_grad_() for n in (own, shared, shared)]
    mask = torch.rand(2, 27) < 0.7 if is_masked else None
    real = mask.view(2, *[1] * len(own), 27, 1) if is_masked else 1
    options = {"scale": 1 / 8, "causal": causal, "window": window, "group": 1 + (own != shared)}
    expected = real * by_hand(SimpleNamespace(scale=1, causal=causal, window=window), *inputs, mask)

    def in_pieces():
        cache = Cache(rewind=0)
        for cut in (slice(0, 5), slice(5, 26), slice(26, 27)):
            q, k, v = (x[..., cut, :] for x in inputs)
            past = CacheScope.begin(cache, q, -2)
            yield attention.attend(
                q, k, v, mask[:, cut] if is_masked else None, cache=past, **options
            )
            past.commit()

    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        results = [attention.attend(*inputs, mask, **options)]
        results += [torch.cat(list(in_pieces()), -2)] if causal else []
    gradients = torch.autograd.grad(expected.square().sum(), inputs)
    for found in results:
        torch.testing.assert_close(real * found, expected)
        loss = (real * found).square().sum()
        torch.testing.assert_close(torch.autograd.grad(loss, inputs), gradients)


@pytest.mark.parametrize("is_masked", [False, True])
def test_a_windows_largest_tensor_is_linear_in_the_length(is_masked):
    def largest(length):
        x, mask = torch.randn(1, 2, length, 8), torch.rand(1, length) < 0.9
        with Recorder() as recorder:
            attention.attend(x, x, x, mask if is_masked else None, scale=1, causal=True, window=16)
        given = (each for _, arguments in recorder.calls for each in arguments)
        return max(each.numel() for each in given if isinstance(each, torch.Tensor))

    assert largest(2048) <= 4.1 * largest(512)
