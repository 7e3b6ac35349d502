"""What only large layers get: a start without QR, and faster products with a few vectors."""

import copy
import pickle
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from modspec.runtime.nn import matvec
from support import assert_identical, net


@pytest.mark.parametrize(("inputs", "outputs"), [(520, 520), (300, 1001), (4200, 70)])
def test_a_large_matrix_starts_orthogonal_with_gaussian_entries(inputs, outputs, load):
    package = load(net(f"a: Linear({outputs}, init = 1 / 2)", f"float[{inputs}]"))
    torch.manual_seed(1)
    weight = package.Net().a.weight.detach()
    values = torch.linalg.svdvals(weight.double())
    assert values.tolist() == pytest.approx([(outputs / inputs) ** 0.5 / 2] * len(values), rel=1e-5)
    entries = weight / weight.square().mean().sqrt()
    assert entries.pow(4).mean() == pytest.approx(3, abs=0.25)
    for axis in (0, 1):
        assert entries.square().mean(axis).min() > 0.3

    assert not package.Net().a.weight.equal(weight)
    torch.manual_seed(1)
    assert_identical(package.Net().a.weight.detach(), weight)


@pytest.fixture
def hooked(monkeypatch):
    monkeypatch.setattr(matvec, "_CACHE_BYTES", 0)
    layer = torch.nn.Linear(256, 300)
    matvec.speed_up_decoding(layer)
    return layer


@pytest.mark.parametrize("leading", [(), (1,), (1, 1), (2, 1), (1, 2)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_a_few_vectors_give_what_linear_does(leading, dtype, hooked):
    layer, x = hooked.to(dtype), torch.randn(*leading, 512).to(dtype)[..., ::2]
    with torch.no_grad(), mock.patch.object(matvec, "_matvec", wraps=matvec._matvec) as quick:
        found = layer(x)
    quick.assert_called_once()
    assert type(found) is torch.Tensor
    assert found.is_contiguous()
    torch.testing.assert_close(found, F.linear(x, layer.weight, layer.bias))
    assert torch.backends.mkldnn.enabled


def test_training_and_autocast_are_left_alone(hooked):
    with mock.patch.object(matvec, "_matvec", None):
        hooked(torch.randn(1, 256)).sum().backward()
        with torch.no_grad(), torch.autocast("cpu"):
            assert hooked(torch.randn(1, 256)).dtype == torch.bfloat16


@torch.no_grad()
def test_a_hooked_layer_is_copied_hooked_again_and_quantized(hooked):
    x, seen = torch.randn(1, 256), []
    expected = F.linear(x, hooked.weight, hooked.bias)
    for other in (copy.deepcopy(hooked), pickle.loads(pickle.dumps(hooked))):
        other.register_forward_hook(lambda _, inputs, __: seen.append(inputs[0] * 1))
        torch.testing.assert_close(other(x), expected)
        assert_identical(seen.pop(), x)
    with pytest.warns((DeprecationWarning, UserWarning)):
        quantized = torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(hooked))
    torch.testing.assert_close(quantized(x), expected, atol=0.05, rtol=0)
