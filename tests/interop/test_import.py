"""`to_spec`, `from_module` and `modspec import`, against the modules that they are given."""

import os
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import modspec
from modspec import UsageError
from modspec.commands.cli import main
from modspec.driver import format_source
from modspec.interop.torch_modules.importing import imported
from modspec.loading import import_package
from oracles import example_inputs
from random_specs import random_spec
from support import assert_identical, check, snapshot
from torch_models import MODELS, NanoGPT, tokens
from torch_styles import STYLES

RANDOM_SPECS = int(os.environ.get("MODSPEC_RANDOM_SPECS", "16"))


class Net(nn.Module):
    """Some layers, and a function of them and the inputs."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, x, *others):
        return self.function(self, x, *others)


def scrambled(module):
    for weight in module.parameters():
        if weight.requires_grad:
            nn.init.normal_(weight, std=0.3)
    return module.eval()


def first(outputs):
    return outputs[0] if isinstance(outputs, tuple) else getattr(outputs, "logits", outputs)


def assert_imported(module, examples):
    """Import it as it starts, and compare it on other weights than the import has seen."""
    found = imported(module, examples)
    model = found.model(scrambled(module))
    ours = first(model(*(each.value(examples) for each in found.writer.inputs)))
    theirs = first(module(*examples))
    torch.testing.assert_close(
        ours, theirs.view_as(ours), atol=2e-4 * theirs.abs().max().item(), rtol=0
    )
    return found.text


@pytest.mark.parametrize("name", MODELS | STYLES)
def test_a_module_becomes_a_short_spec_of_the_same_function(name):
    module, examples = (MODELS | STYLES)[name]()
    text = assert_imported(module, examples)
    assert len(text.splitlines()) < 80
    assert format_source(text, name) == text


def test_the_spec_has_the_classes_the_names_and_sizes_that_can_change():
    module, random = NanoGPT(depth=5).eval(), torch.get_rng_state()
    before = snapshot(module)
    text = modspec.to_spec(module, (torch.zeros(1, 9, dtype=torch.long),))
    assert_identical(snapshot(module), before)
    assert not module.training
    assert torch.get_rng_state().equal(random)
    for line in ("module CausalSelfAttention =", "h: Repeat(depth, Block)", "idx: index[?time]"):
        assert line in text
    larger = check(text, width=64, depth=2)
    assert larger.model.weight_count == sum(p.numel() for p in NanoGPT(65, 64, 2).parameters())
    assert "h.1.mlp.c_fc.weight" in [weight.key for weight in larger.weights]
    assert larger.transfers["width"]
    assert larger.transfers["depth"]


def turned(x, kind):
    half = x.shape[-1] // (4 if kind == "partial" else 2)
    angles = torch.arange(x.shape[1])[:, None] * 1000 ** (-torch.arange(half) / half)
    cos, sin = angles.cos(), angles.sin() * (-1 if kind == "clockwise" else 1)
    if kind == "interleaved":
        a, b = x[..., ::2], x[..., 1::2]
        return torch.stack([a * cos - b * sin, a * sin + b * cos], -1).flatten(-2) * 1
    a, b, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    return torch.cat([a * cos - b * sin, a * sin + b * cos, rest], -1)


def windowed(x):
    apart = torch.arange(7)[:, None] - torch.arange(7)
    logits = (x @ x.tanh().mT / 3).masked_fill((apart < 0) | (apart > 2), -1e9)
    return logits.softmax(-1) @ x


IDIOMS = {
    "Rope(base = 1000)": lambda x: turned(x, ""),
    "Rope(base = 1000, channels = 4)": lambda x: turned(x, "partial"),
    "interleaved = true": lambda x: turned(x, "interleaved"),
    "clockwise = true": lambda x: turned(x, "clockwise"),
    "RMSNorm(eps = 0.001)": lambda x: x / (x.square().mean(-1, keepdim=True) + 1e-3).sqrt(),
    "8 ** -0.5 * RMSNorm": lambda x: F.normalize(x, dim=-1) * 1,
    "LayerNorm": lambda x: (x - x.mean(-1, True)) * (x.var(-1, False, True) + 1e-5).rsqrt(),
    "GELU": lambda x: x * 0.5 * (1 + torch.erf(x / 2**0.5)),
    "SquaredReLU": lambda x: F.relu(x) ** 2,
    "Softcap(30)": lambda x: 30 * torch.tanh(x / 30),
    "Attend(causal = true, scale = 8 / 3, window = 3)": windowed,
    'Custom("torch.nn.functional.relu6", 1)': F.relu6,
    "Select(-1)": lambda x: x[:, [-1]],
    "LogSoftmax": lambda x: F.log_softmax(x, -1),
    "logsigmoid": F.logsigmoid,
    "Sigmoid": F.glu,
}


@pytest.mark.parametrize("bond", IDIOMS)
def test_a_bond_that_is_written_out_is_recognised(bond):
    module = Net(lambda net, x: IDIOMS[bond](net.a(x)), a=nn.Linear(3, 8))
    assert bond in assert_imported(module, (torch.randn(2, 7, 3),))


@pytest.mark.parametrize("leaks", [1, 4])
def test_a_learned_leak_is_a_gain(leaks):
    module = nn.Sequential(nn.Conv2d(3, 4, 1), nn.PReLU(leaks))
    assert "ReLU" in assert_imported(module, (torch.randn(2, 3, 5, 5),))


def test_an_einsum_with_a_weight_is_a_linear_layer():
    def attention(net, x):
        q, k, v = torch.einsum("btd,shde->sbhte", x, net.qkv)
        mixed = torch.einsum("bhqe,bhke->bhqk", q, k).softmax(-1) @ v
        return torch.einsum("hed,...hte->...td", net.out, mixed)

    weights = {"qkv": torch.randn(3, 2, 8, 4), "out": torch.randn(2, 4, 8)}
    module = Net(attention, **{name: nn.Parameter(x) for name, x in weights.items()})
    assert assert_imported(module, (torch.randn(2, 7, 8),)).count("Linear(") == 4


@pytest.mark.parametrize("kind", ["gpt2", "gpt_neox", "bert"])
def test_models_of_transformers_are_imported(kind):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 50}
    config = transformers.AutoConfig.for_model(kind, **sizes, intermediate_size=8, use_cache=False)
    auto = (
        transformers.AutoModelForMaskedLM if kind == "bert" else transformers.AutoModelForCausalLM
    )
    assert "Repeat(depth" in assert_imported(auto.from_config(config), (tokens(),))


def test_a_mask_and_a_loss_are_understood():
    def pooled(net, x, padding, labels):
        states = net.layer(x, src_key_padding_mask=padding) * ~padding[..., None]
        return F.cross_entropy(net.head(states.sum(1) / (~padding).sum(1, keepdim=True)), labels)

    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    module = Net(pooled, layer=layer, head=nn.Linear(8, 3)).eval()
    x, labels, padding = (
        torch.randn(2, 5, 8),
        torch.tensor([0, 2]),
        torch.arange(5) > torch.tensor([[4], [2]]),
    )
    model = modspec.from_module(module, (x, padding, labels))
    torch.testing.assert_close(
        F.cross_entropy(model(x, ~padding), labels), module(x, padding, labels)
    )


ATTENTION = "(Linear(4) >> Heads(2), Linear(4) >> Heads(2), Linear(4) >> Heads(2)) >> Attend"
AWKWARD = {
    "joined heads": f"({ATTENTION} >> MergeHeads, Linear(4)) >> Concat",
    "routed heads": f"{ATTENTION} >> MergeHeads >> Experts(3, 2, Linear(4))",
    "one position": "Mean >> Unflatten(1, 1) >> Patches(1) >> Linear(4) >> Rope >> Mean",
    "turned after a convolution": "Conv1d(8, 3, 1, 1) >> Rope",
}


@pytest.mark.parametrize("case", [*AWKWARD, *range(RANDOM_SPECS)])
def test_a_generated_model_imports_to_the_same_function(case):
    if case in AWKWARD:
        report = check(f"input x: float[?time, 4] model Net = {AWKWARD[case]}")
    else:
        _, report = random_spec(case, depth=2)
    model = import_package(report).Net().eval()
    inputs = [x.float() if x.is_floating_point() else x for x in example_inputs(report.model)]
    again = modspec.from_module(model, tuple(inputs))
    ours, theirs = again(*inputs), model(*inputs)
    if inputs[1:] and theirs.dim() == 3:
        ours, theirs = ours[inputs[1]], theirs[inputs[1]]
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-3)


def running_total(net, x):
    return net.a(x).cumsum(-1)


def test_an_operation_without_a_counterpart_is_named_with_its_line():
    with pytest.raises(UsageError, match=r"(?s)`cumsum`.*Custom") as raised:
        modspec.to_spec(Net(running_total, a=nn.Linear(3, 3)), (torch.randn(1, 3),))
    assert f"{__file__}, line {running_total.__code__.co_firstlineno + 1}" in str(raised.value)


def doubled_through_a_view(net, x):
    (y := net.a(x))[:, 0].mul_(2)
    return y


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (doubled_through_a_view, "does not give the module's outputs"),
        (lambda net, x: net.a(x) - net.a(x).mean(0), "`mean`"),
        (lambda net, x: net.a(x).flip(0), "it is the output"),
        (lambda net, x: net.a(x) + net.a(x).detach(), "`detach`"),
        (lambda net, x: net.a(x) @ net.a.weight, "cannot share `a.weight`"),
        (lambda net, x: F.linear(x, net.a.weight * 2), "computed"),
        (lambda net, x: net.a(x) if x.sum() > 0 else x, "cannot trace"),
        (lambda net, x: x.relu(), "no weight that learns"),
    ],
)
def test_what_a_spec_cannot_say_is_refused(function, message):
    layer = nn.Linear(3, 3)
    nn.init.zeros_(layer.weight)  # With these, any spec would seem to agree.
    with pytest.raises(UsageError, match=message):
        modspec.to_spec(Net(function, a=layer), (torch.zeros(1, 3),))


def attending(mask=lambda _, gap: gap >= 0, logits=None):
    """`mask` gets the net, and how far each key is behind each query."""

    def forward(net, x):
        q, k, v = net.a(x).chunk(3, -1)
        visible = mask(net, torch.arange(x.shape[1])[:, None] - torch.arange(x.shape[1]))
        if logits is None:
            return F.scaled_dot_product_attention(q, k, v, attn_mask=visible)
        return logits(q @ k.mT).masked_fill(~visible, -torch.inf).softmax(-1) @ v

    net = Net(forward, a=nn.Linear(3, 12))
    net.register_buffer("band", torch.ones(2000, 2000, dtype=torch.bool).tril().triu(-999))
    return net


def around(function):
    return Net(lambda net, x: function(net.a(x)), a=nn.Linear(3, 3))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: around(lambda x: F.silu(x.clamp(max=30))), "`clamp`"),
        (lambda: around(lambda x: F.gelu(x.clamp(-65504, 65504))), "`clamp`"),
        (lambda: around(lambda x: x.clamp(0, 1e6).square()), "`clamp`"),
        (lambda: around(lambda x: x / x.norm(dim=-1, keepdim=True).clamp(max=1e4)), "norm`"),
        (lambda: attending(logits=lambda x: x.clamp(max=5e4)), "logits are capped"),
        (lambda: attending(logits=lambda x: x.clamp(min=-50)), "logits are capped"),
        (lambda: attending(lambda _, gap: (gap >= 0) & (gap < 4096)), "window of 4096"),
        (lambda: attending(lambda _, gap: gap - 900 < 0, lambda x: x), "window of 900"),
        (lambda: attending(lambda _, gap: (gap >= 0).triu(-700)), "window of 700"),
        (lambda: attending(lambda net, gap: net.band[: len(gap), : len(gap)]), "window of 1000"),
    ],
)
def test_a_limit_that_the_example_does_not_reach_is_refused_and_not_dropped(build, message):
    with pytest.raises(UsageError, match=f"(?s){message}.*modspec.adopt"):
        modspec.to_spec(build(), (torch.randn(1, 6, 3),))


def test_a_window_that_the_example_shows_is_kept_and_one_behind_a_branch_fixes_the_length():
    example = (torch.randn(1, 40, 3),)
    assert "window = 32" in assert_imported(attending(lambda _, gap: gap.abs() < 32), example)
    lazy = attending(lambda _, gap: gap >= 0 if len(gap) <= 200 else (gap >= 0) & (gap < 200))
    assert "float[40, 3]" in modspec.to_spec(lazy, example)


def test_a_padding_row_starts_at_zero_and_gets_no_gradient(load):
    module = nn.Sequential(nn.Embedding(5, 4, padding_idx=-2), nn.Linear(4, 2))
    text = assert_imported(module, (x := torch.arange(5)[None],))
    model = load(text).Sequential()
    model(x).sum().backward()
    table = next(model.parameters())
    assert table.any(1).tolist() == table.grad.any(1).tolist() == [True, True, True, False, True]
    for option in ({"max_norm": 100}, {"scale_grad_by_freq": True}):
        with pytest.raises(UsageError, match=r"max_norm|frequency|embedding_renorm"):
            modspec.to_spec(nn.Embedding(5, 4, **option), (x,))


def test_the_example_may_be_a_tokenizers_output_with_labels():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=2, **sizes)
    module, x = transformers.LlamaForCausalLM(config), tokens()
    example = transformers.BatchEncoding({"labels": x, "input_ids": x})
    ours = modspec.from_module(module, example)(x)
    torch.testing.assert_close(ours, module(x).logits, atol=1e-5, rtol=0)
    assert module.config.use_cache


def test_a_length_is_left_open_only_if_other_lengths_agree():
    def text(function):
        return modspec.to_spec(Net(function, a=nn.Linear(3, 3)), (torch.randn(1, 6, 3),))

    assert "float[?time, 3]" in text(lambda net, x: net.a(x).mean(1))
    assert "float[6, 3]" in text(lambda net, x: net.a(x).sum(1))


def test_names_of_any_kind_become_labels():
    layers = {name: nn.Linear(3, 3 + n) for n, name in enumerate(["in", "größe", '"); #', "class"])}
    module = Net(
        lambda net, x: torch.cat([f(x) for f in net._1.values()], 1), _1=nn.ModuleDict(layers)
    )
    module.__class__ = type("Linear", (Net,), {})
    assert "model Linear2 =" in assert_imported(module, (torch.randn(2, 3),))


def test_the_command_writes_a_spec_and_its_weights(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    Path("mine.py").write_text(
        "import torch\nfrom torch import nn\ntorch.manual_seed(1)\n"
        "net = nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 2))\n"
        "def build():\n    return net, (torch.ones(1, 3),)\n"
    )
    assert main(["import", "mine.py:build"]) == 0
    printed = capsys.readouterr().out
    command = ["import", "mine.py:net", "-o", "net.mod", "--weights", "net.safetensors"]
    assert main(command) == 2
    assert "no example inputs" in capsys.readouterr().err
    assert main([*command, "--input", "float[3]"]) == 0
    assert Path("net.mod").read_text() == printed
    assert main([*command, "--input", "float[3]"]) == 2

    model, x = modspec.load("net.mod").Sequential(), torch.randn(4, 3)
    model.load_state_dict(safetensors.torch.load_file("net.safetensors"))
    torch.testing.assert_close(model(x), sys.modules["mine"].net(x))
