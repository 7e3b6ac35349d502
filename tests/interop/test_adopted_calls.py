"""`adopt` takes modules as people write and call them, and leaves them as they were."""

import copy
import random
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.utils import parametrizations, prune, rnn
from torch.utils.checkpoint import checkpoint

import modspec
from modspec.interop.calls import tensors_in
from support import assert_identical, snapshot
from torch_models import MODELS
from torch_styles import STYLES
from twins import Call

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called", "ignore:.*torch.jit")


class Unseen(torch.autograd.Function):
    """It writes its result past torch's dispatcher, as a Triton kernel does."""

    @staticmethod
    def forward(ctx, x, gain):
        ctx.save_for_backward(x, gain)
        result = torch.empty_like(x)
        result.numpy()[:] = x.detach().numpy() * gain.detach().numpy()
        return result

    @staticmethod
    def backward(ctx, gradient):
        x, gain = ctx.saved_tensors
        return gradient * gain, (gradient * x).sum(0)


def between(function, **layers):
    """It gets a hidden layer's output."""
    return nn.Sequential(nn.Linear(5, 16), Call(function, **layers), nn.Linear(16, 3))


def filled(_, x):
    buffer = x.new_zeros(len(x), 16)
    buffer[:, :8], buffer[:, 8:] = x[:, 8:], x[:, :8].tanh()
    return buffer


def with_derivative(s, x):
    y = s.net(x := x.requires_grad_())
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0] + y.sum(-1, keepdim=True)


def packed(s, x):
    sequences = rnn.pack_padded_sequence(x.view(4, 2, 8), [2, 2, 1, 1], batch_first=True)
    return s.gru(sequences)[1][0]


def flexible(_, x):
    heads = x.detach().view(1, 1, 4, 16)  # It has no backward pass on a CPU.
    return x + flex_attention(heads, heads, heads).view(4, 16)


def parameter(*shape):
    return nn.Parameter(torch.randn(shape))


def quantization_aware(layer):
    layer.qconfig = torch.ao.quantization.get_default_qat_qconfig()
    return torch.ao.nn.qat.Linear.from_float(layer)


def inner(wrap):
    return between(lambda s, x: s.layer(x), layer=wrap(nn.Linear(16, 16)))


AWKWARD = {
    "clamp": lambda: between(lambda _, x: x.clamp(-1, 1).cumsum(-1)),
    "fft": lambda: between(lambda _, x: torch.fft.fft(x).real),
    "data-dependent": lambda: between(lambda _, x: x.relu() if x.sum().item() > 0 else -x),
    "sampling": lambda: between(lambda _, x: torch.distributions.Normal(x, x.exp()).rsample()),
    "in-place": lambda: between(filled),
    "sparse": lambda: between(lambda _, x: torch.sparse.mm(torch.eye(4).to_sparse(), x)),
    "vmap": lambda: between(lambda s, x: torch.vmap(s.layer)(x), layer=nn.Linear(16, 16)),
    "cond": lambda: between(lambda _, x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))),
    "flex": lambda: between(flexible),
    "checkpoint": lambda: between(
        lambda s, x: checkpoint(s.layer, x, use_reentrant=True), layer=nn.Linear(16, 16)
    ),
    "kernel": lambda: between(lambda s, x: Unseen.apply(x, s.gain), gain=parameter(16)),
    "packed": lambda: between(packed, gru=nn.GRU(8, 16)),
    "bilinear": lambda: between(lambda s, x: s.layer(x, x), layer=nn.Bilinear(16, 16, 16)),
    "einsum": lambda: between(
        lambda s, x: torch.einsum("bi,ihd->bhd", x, s.weight).flatten(1), weight=parameter(16, 2, 8)
    ),
    "scalar": lambda: between(lambda s, x: x / s.temperature.exp(), temperature=parameter()),
    "low-rank": lambda: between(
        lambda s, x: x @ (s.a @ s.b), a=parameter(16, 2), b=parameter(2, 16)
    ),
    "prelu-glu": lambda: between(lambda s, x: F.glu(s.act(x)).repeat(1, 2), act=nn.PReLU()),
    "weight-norm": lambda: inner(parametrizations.weight_norm),
    "spectral-norm": lambda: inner(parametrizations.spectral_norm),
    "old-spectral-norm": lambda: inner(nn.utils.spectral_norm),
    "orthogonal": lambda: inner(parametrizations.orthogonal),
    "pruned": lambda: inner(lambda layer: prune.l1_unstructured(layer, "weight", 0.5)),
    "scripted": lambda: inner(torch.jit.script),
    "scripted-norm": lambda: inner(
        lambda x: torch.jit.script(nn.Sequential(x, nn.BatchNorm1d(16)))
    ),
    "traced-lstm": lambda: between(
        lambda s, x: s.rnn(x)[0], rnn=torch.jit.trace(nn.LSTM(16, 16), torch.ones(4, 16))
    ),
    "fake-quantized": lambda: inner(quantization_aware),
    "compiled": lambda: inner(lambda layer: torch.compile(layer, backend="eager")),
    "derivative": lambda: Call(with_derivative, net=between(lambda _, x: x.tanh())),
    "training-only": lambda: between(
        lambda s, x: x + s.extra(x) if s.training else x, extra=nn.Linear(16, 16)
    ),
}


def assert_trains(module, examples, capsys):
    before = snapshot(module)
    optimizer = modspec.adopt(module, examples)
    assert_identical(snapshot(module), before)
    assert all(weight.grad is None for weight in module.parameters())
    assert all(layer.training for layer in module.modules())
    sum(x.square().mean() for x in tensors_in(module(*examples)) if x.requires_grad).backward()
    optimizer.step()
    for key, weight in module.named_parameters():
        assert weight.isfinite().all(), key
        assert weight.equal(before[key]) == (weight.grad is None or not weight.grad.any()), key
    assert "Not reached" not in capsys.readouterr().err
    return optimizer


@pytest.mark.parametrize("name", AWKWARD)
def test_no_operation_is_refused_and_every_weight_is_reached(name, capsys):
    plan = assert_trains(AWKWARD[name](), (torch.randn(4, 5),), capsys).weight_plan
    assert all(0.01 < weight.scale <= 1 for weight in plan)
    assert plan[0].role != "output matrix"


@pytest.mark.parametrize("name", MODELS | STYLES)
def test_ordinary_modules_train(name, capsys):
    assert_trains(*(MODELS | STYLES)[name](), capsys)


def test_it_says_what_it_found_and_what_it_assumed(capsys):
    model = between(lambda s, x: x + s.layer(x.cumsum(-1)), layer=nn.Linear(16, 16, bias=False))
    model[1].idle = nn.Linear(16, 16, bias=False)
    model[0].bias.requires_grad_(False)
    plan = {w.key: w for w in modspec.adopt(model, torch.randn(2, 5)).weight_plan}
    assert capsys.readouterr().err == (
        "modspec: adopted Sequential, with 1 hidden matrix, 1 residual projection, "
        "1 output matrix, 1 bias.\n"
        "  Found 1 residual block, in stacks of 1.\n"
        "  Frozen, and trained once you unfreeze them: `0.bias`.\n"
        "  Not reached by the example, so assumed to be like layers of their type and shape: "
        "`1.idle.weight`.\n"
        "  Unknown operations, assumed to keep the size of their inputs: `cumsum`.\n"
    )
    assert plan["1.idle.weight"].scale == plan["1.layer.weight"].scale


class Restless(nn.Module):
    """It changes everything that it can."""

    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(9, 4, max_norm=0.1), nn.BatchNorm1d(4)
        self.shift, self.never = parameter(4), parameter(4)
        self.register_buffer("calls", torch.zeros(()))
        self.count, self.seen, self.generator = 0, [], torch.Generator()

    def forward(self, x, noise):
        self.calls += 1
        self.count += 1
        self.shift.data = torch.zeros(4)
        self.last = x = self.norm(self.table(x)) + self.shift + noise.mul_(2)
        self.seen.append(x)
        draws = random.random() + np.random.rand() + torch.rand(4, generator=self.generator)
        return F.dropout(x * draws)


@pytest.mark.parametrize("context", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_nothing_is_changed(context):
    def state():
        generators = torch.get_rng_state(), model.generator.get_state(), np.random.get_state()[1:3]
        return snapshot(model), noise.clone(), generators, random.getstate()[1]

    model, noise = Restless(), torch.ones(4)
    model.norm.eval()
    x, before = torch.arange(5), state()
    with context():
        optimizer = modspec.adopt(model, {"x": x, "noise": noise})
    assert_identical(state(), before)
    assert (model.count, model.seen, hasattr(model, "last")) == (0, [], False)
    assert (model.training, model.norm.training) == (True, False)
    assert [weight.role for weight in optimizer.weight_plan if weight.key == "table.weight"] == [
        "embedding table"
    ]
    model(x, noise).sum().backward()
    optimizer.step()
    assert not model.norm.bias.equal(before[0]["norm.bias"])


@pytest.mark.parametrize("how", ["bfloat16", "float32 example", "autocast", "meta"])
def test_precision_and_device_change_no_scale(how):
    module, (images,) = MODELS["vit"]()
    expected = modspec.adopt(module, (images,)).weight_plan
    other = copy.deepcopy(module).to({"meta": "meta", "autocast": "cpu"}.get(how, torch.bfloat16))
    with torch.autocast("cpu", enabled=how == "autocast"):
        if how == "autocast":
            other(images)  # Fills autocast's cache of weights.
        found = modspec.adopt(other, (images.bfloat16() if how == "bfloat16" else images,))
    for ours, theirs in zip(found.weight_plan, expected, strict=True):
        assert (ours.norm, ours.scale) == (theirs.norm, pytest.approx(theirs.scale, rel=0.02))


@pytest.mark.parametrize(
    ("module", "examples", "message"),
    [
        (nn.Linear(3, 2), (torch.ones(1, 4),), "does not run on `example_inputs`.*shapes cannot"),
        (nn.Linear(3, 2), {"x": torch.ones(1, 3)}, "unexpected keyword argument 'x'"),
        (nn.LazyLinear(2), (torch.ones(1, 3),), "`weight` has no shape yet"),
        (nn.Linear(3, 2, dtype=torch.cfloat), (), "`weight` is complex"),
        (nn.ReLU(), (torch.ones(1),), "no parameter that requires a gradient"),
        (nn.Linear(3, 2).parameters(), (), "expected a torch module"),
    ],
)
def test_mistakes_are_named(module, examples, message):
    with warnings.catch_warnings(action="ignore"), pytest.raises(modspec.UsageError, match=message):
        modspec.adopt(module, examples)


def test_a_module_that_cannot_be_watched_is_planned_by_shape(capsys):
    def shy(_, x):
        assert not torch._C._len_torch_dispatch_stack()
        return x

    plan = modspec.adopt(between(shy), (torch.randn(2, 5),)).weight_plan
    assert [weight.scale for weight in plan] == [1 / 4] * 4
    before = snapshot(normed := nn.Sequential(nn.BatchNorm1d(5), between(shy)))
    modspec.adopt(normed, (torch.randn(2, 5),))
    assert_identical(snapshot(normed), before)
    assert "Not reached by the example" in capsys.readouterr().err


def test_hooks_and_layers_that_a_first_call_adds_are_taken_away_again():
    def hooking(s, x):
        s.register_forward_hook(lambda *_: None)
        return x

    def growing(s, x):
        s.layer = nn.Linear(16, 16)
        return s.layer(x)

    modspec.adopt(hooked := between(hooking), (torch.randn(2, 5),))
    assert not hooked[1]._forward_hooks
    with pytest.raises(modspec.UsageError, match=r"`1.layer.bias` is made by `forward`"):
        modspec.adopt(grown := between(growing), (torch.randn(2, 5),))
    assert not list(grown[1].children())
