"""What the rest of torch expects of a model."""

import pytest
import safetensors.torch
import torch

import modspec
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
