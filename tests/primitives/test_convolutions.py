"""What goes wrong with kernels elsewhere: layouts, odd shapes and taps with no gradient."""

import copy

import pytest
import torch

from oracles import modular_norm
from support import assert_identical, check, net, snapshot, step_taken

every_norm = pytest.mark.parametrize("per_tap", ["false", "true"])


@every_norm
def test_the_step_is_full_size_in_any_layout(per_tap, load):
    source = net(f"Conv2d(6, (3, 5), groups = 2, per_tap = {per_tap})", "image[4, 8, 8]")
    package = load(source)
    model = package.Net()
    other = copy.deepcopy(model).to(memory_format=torch.channels_last)
    gradient, steps = torch.randn(6, 2, 3, 5), []
    for each in (model, other):
        each.conv2d.weight.grad = torch.empty_like(each.conv2d.weight).copy_(gradient)
        steps.append(step_taken(each, package.NetOptimizer(each, lr=1, weight_decay=0)))
    assert_identical(snapshot(other), snapshot(model))
    assert modular_norm(check(source), steps[0]) == pytest.approx(1, abs=1e-3)
    exact = model.dualize([gradient])
    torch.testing.assert_close(steps[0], exact, atol=1e-4, rtol=0, check_dtype=False)


@every_norm
def test_a_tap_that_sees_only_padding_stays_as_it_is(per_tap, load):
    package = load(net(f"Conv2d(4, 3, padding = 1, per_tap = {per_tap})", "image[3, 1, 1]"))
    model = package.Net()
    (model(torch.randn(8, 3, 1, 1)) * torch.randn(8, 4, 1, 1)).sum().backward()
    step = step_taken(model, package.NetOptimizer(model, weight_decay=0))["conv2d.weight"]
    assert step.abs().amax((0, 1)).bool().tolist() == [[0, 0, 0], [0, 1, 0], [0, 0, 0]]


def test_dynamic_sides_come_back_from_pooling(load):
    down = "Conv2d(4, 3, stride = 2, padding = 1) >> AvgPool(2) >> Upsample(2) >> Upsample(2)"
    source = net(f"(Identity, {down}) >> Concat", "image[1, ?height, ?width]")
    assert str(check(source).model.body.output[0]) == "image[5, ?height, ?width]"
    assert load(source).Net()(torch.randn(2, 1, 8, 12)).shape == (2, 5, 8, 12)
