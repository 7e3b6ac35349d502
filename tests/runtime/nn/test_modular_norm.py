"""The model's own norm, dual norm, duality map and normalisation."""

import pytest
import torch

from oracles import modular_norm, own_norm
from random_specs import random_spec
from support import MIXED, check, set_gradients


@pytest.mark.parametrize("seed", range(8))
def test_duality(seed, load):
    source, report = random_spec(seed)
    model = load(source).Net().double()
    gradients = {key: torch.randn_like(value) for key, value in model.state_dict().items()}

    def inner(tensors):
        return sum((gradients[key] * tensor).sum() for key, tensor in tensors.items()).item()

    steepest, normalized = model.dualize(gradients), model.normalize(gradients)
    assert modular_norm(report, steepest) == pytest.approx(1)
    assert inner(steepest) == pytest.approx(model.dual_norm(gradients).item())
    assert inner(normalized) <= inner(steepest) * (1 + 1e-9)
    for w in report.weights:
        expected = gradients[w.key] * w.scale / own_norm(w, gradients[w.key])
        torch.testing.assert_close(normalized[w.key], expected)


def test_tensors_may_come_in_the_order_of_parameters(mixed):
    model = mixed.Net()
    set_gradients(model)
    by_key = {key: p.grad for key, p in model.named_parameters()}
    found = model.modular_norm(p.grad for p in model.parameters())
    assert found.item() == pytest.approx(modular_norm(check(MIXED), by_key))


@pytest.mark.parametrize("factor", [0, 1e-30, 1e30])
def test_any_scale_of_tensor(factor, mixed):
    model = mixed.Net()
    tensors = {key: torch.randn_like(value) for key, value in model.state_dict().items()}
    scaled = {key: value * factor for key, value in tensors.items()}
    for function in (model.dualize, model.normalize):
        expected = {key: value * bool(factor) for key, value in function(tensors).items()}
        torch.testing.assert_close(function(scaled), expected)


def test_tensors_that_do_not_fit_are_named(mixed):
    model = mixed.Net()
    weights = model.state_dict()
    with pytest.raises(ValueError, match="expected 8 tensors"):
        model.dualize([torch.ones(1)])
    with pytest.raises(ValueError, match=r"`head.bias` has shape \[5\], but its tensor has \[1\]"):
        model.dualize({**weights, "head.bias": torch.ones(1)})
    with pytest.raises(ValueError, match="no weight `tail`"):
        model.dualize({**weights, "tail": torch.ones(1)})
