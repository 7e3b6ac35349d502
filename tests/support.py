"""Small helpers that many test files share."""

import io
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from modspec import SpecError
from modspec.driver import check_source

ROOT = Path(__file__).parents[1]
SPECS = ROOT / "tests" / "specs"
EXAMPLES = ROOT / "examples"

MIXED = """
param width = 12
input tokens: index[?time]
model Net =
    embed: Embed(7, width)
    >> blocks: Repeat(2, Residual(1/2, up: Linear(3 * width) >> ReLU >> down: Linear(width)))
    >> frozen: Linear(width, mass = 0)
    >> head: Linear(5, bias = true)
"""
"""Every kind of weight: a table, tall and wide matrices, a frozen one and a bias."""


def net(body, input="float[8]", before=""):
    return f"{before}\ninput x: {input}\nmodel Net = {body}\n"


def check(source, **overrides):
    return check_source(source, {name: str(value) for name, value in overrides.items()})


def scales(source, **overrides):
    return {weight.key: weight.scale for weight in check(source, **overrides).weights}


def errors(source):
    with pytest.raises(SpecError) as raised:
        check(source)
    return raised.value.diagnostics


def set_gradients(model, seed=0, factor=1.0):
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        if parameter.requires_grad:
            noise = torch.randn(parameter.shape, generator=generator)
            parameter.grad = (noise * factor).to(parameter)


def train(model, optimizer, steps):
    for step in steps:
        set_gradients(model, seed=step)
        optimizer.step()


def saved_and_loaded(value):
    torch.save(value, buffer := io.BytesIO())
    buffer.seek(0)
    return torch.load(buffer, weights_only=True)


def snapshot(model):
    return {key: value.detach().clone() for key, value in model.state_dict().items()}


def step_taken(model, optimizer):
    """Take a step, and return what was subtracted from each weight."""
    before = snapshot(model)
    optimizer.step()
    return {key: before[key].double() - after.double() for key, after in snapshot(model).items()}


def assert_identical(left, right):
    torch.testing.assert_close(left, right, rtol=0, atol=0)


def with_spectrum(rows, columns, values):
    """A random matrix with these singular values."""
    left, right = (torch.linalg.qr(torch.randn(n, len(values))).Q for n in (rows, columns))
    return (left * values) @ right.T


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, _, args=(), kwargs=None):
        self.calls.append((function.__name__.split(".")[0], args))
        return function(*args, **(kwargs or {}))
