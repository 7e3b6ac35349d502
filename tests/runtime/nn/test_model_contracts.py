"""What the rest of torch expects of a model."""

import re
import shutil

import pytest
import safetensors.torch
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import modspec
from modspec.commands.cli import main
from random_specs import Writer
from support import SPECS, assert_identical, net, snapshot


@pytest.fixture
def gpt():
    return modspec.load(SPECS / "gpt.mod", vocab=11, width=16, depth=2).GPT


def tokens(time=6):
    return torch.randint(11, (2, time))


def test_initialisation_obeys_the_seed(gpt):
    def built(seed):
        torch.manual_seed(seed)
        return gpt()

    assert_identical(snapshot(built(1)), snapshot(built(1)))
    assert not torch.equal(built(1).head.weight, built(2).head.weight)


def test_compiles_as_one_graph(gpt, load):
    nested = load(net("Repeat(3, Repeat(2, Linear(4, bias = true) >> GELU))")).Net()
    for model, x in ((gpt(), tokens()), (nested, torch.randn(2, 8))):
        compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
        torch.testing.assert_close(compiled(x), model(x))


def test_exports_with_a_dynamic_length(gpt):
    model = gpt()
    exported = torch.export.export(model, (tokens(),), dynamic_shapes=[{1: torch.export.Dim.AUTO}])
    longer = tokens(9)
    torch.testing.assert_close(exported.module()(longer), model(longer))


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
def test_autocast(gpt):
    model, x = gpt(), tokens()
    with torch.autocast("cpu", torch.bfloat16):
        logits = model(x)
    assert logits.dtype == torch.bfloat16
    torch.testing.assert_close(logits.float(), model(x), atol=0.05, rtol=0)


STREAMS = [
    "Repeat(depth, Residual(1 / depth, Branch))",
    "Repeat(depth, Identity + Branch)",
    "Repeat(depth, Identity + Branch / depth >> RMSNorm)",
    "Repeat(depth // 4, Repeat(4, let skip = Identity in Branch / depth + skip))",
    "Repeat(depth, step)",
    "Levels(depth)",
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(12))
@torch.no_grad()
def test_the_error_under_autocast_does_not_grow_with_depth(seed, load):
    before = f"""
        param depth = 4
        module Branch = RMSNorm >> {Writer(seed, modifiers=[""]).atom(8, 0)} >> Linear(8)
        module Levels(n) =
            if n == 1 then Residual(1 / depth, Branch) else Levels(n / 2) >> Levels(n / 2)
        shared step = Residual(1 / depth, Branch)
    """
    stream = STREAMS[seed % len(STREAMS)]
    source = net(f"Linear(8) >> {stream} >> Linear(8)", "float[?time, 8]", before)
    x, errors = torch.randn(8, 4, 8), []
    for depth in (4, 64 if "Levels" in stream else 256):
        model = load(source, depth=depth).Net().eval()
        with torch.autocast("cpu", torch.bfloat16):
            rounded = model(x)
        errors.append((rounded - model(x)).norm() / model(x).norm())
    assert errors[1] < 2 * errors[0] < 0.04


class WithoutFloat64(TorchDispatchMode):
    """Apple's GPUs have none. `meta` stands in for one, and what comes off it is noise."""

    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_dispatch__(self, function, _, args=(), kwargs=None):
        kwargs = kwargs or {}
        is_copy = function is torch.ops.aten._to_copy.default
        if is_copy and args[0].is_meta and kwargs.get("device") == torch.device("cpu"):
            return torch.randn(args[0].shape)
        result = function(*args, **kwargs)
        for tensor in result if isinstance(result, tuple | list) else [result]:
            if isinstance(tensor, torch.Tensor) and tensor.device.type == self.device:
                assert tensor.dtype != torch.float64, function
        return result


def test_exact_norms_need_no_float64_on_the_device(mixed):
    model = mixed.Net().to("meta")
    tensors = list(model.parameters())
    with WithoutFloat64("meta"), torch.no_grad():
        assert min(model.modular_norm(tensors), model.dual_norm(tensors)) > 0
        results = [*model.dualize(tensors).values(), *model.normalize(tensors).values()]
    assert all(tensor.is_meta for tensor in results)


@pytest.mark.parametrize("command", ["sweep", "probe"])
def test_training_needs_neither_float64_nor_subnormals(command, tmp_path, capsys):
    (text := tmp_path / "text.txt").write_text("to be, or not to be\n" * 40)
    spec = shutil.copy(SPECS / "gpt.mod", tmp_path)
    options = ["--text", str(text), "--vary=width=8,16", "-Ddepth=1", "--steps=3", "--seeds=1"]
    torch.set_flush_denormal(True)
    try:
        with WithoutFloat64("cpu"):
            assert main([command, spec, *options, *["--lr=0.3"] * (command == "sweep")]) in (0, 1)
    finally:
        torch.set_flush_denormal(False)
    assert not re.search("nan|diverged", capsys.readouterr().out)


def test_safetensors(gpt):
    model, other, x = gpt(), gpt(), tokens()
    other.load_state_dict(safetensors.torch.load(safetensors.torch.save(model.state_dict())))
    assert_identical(other(x), model(x))


def test_construction_on_meta(gpt):
    with torch.device("meta"):
        late = gpt()
    torch.manual_seed(1)
    late.to_empty(device="cpu").reset_parameters()
    torch.manual_seed(1)
    model, x = gpt(), tokens()
    assert_identical(late(x), model(x))
