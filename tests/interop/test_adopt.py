"""`adopt`: the generated optimizer's steps, on the user's own parameters."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import modspec
from modspec.interop.torch_modules.importing import imported
from oracles import own_norm
from support import assert_identical, check, saved_and_loaded, set_gradients, snapshot, train
from torch_models import MODELS, NanoGPT, tokens
from torch_styles import STYLES


def gpt2():
    config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2, use_cache=False)
    return transformers.GPT2LMHeadModel(config), (tokens(),)


CASES = {name: (MODELS | STYLES)[name] for name in ("nanogpt", "vit", "unet", "dit", "translator")}


@pytest.mark.parametrize("build", [*CASES.values(), gpt2], ids=[*CASES, "gpt2"])
def test_a_step_has_the_specs_own_scale_in_each_of_its_weights(build):
    module, examples = build()
    before, found = snapshot(module), imported(module, examples)
    optimizer = modspec.adopt(module, examples, lr=0.5, accurate=True)
    assert_identical(snapshot(module), before)
    learning = {weight for weight in module.parameters() if weight.requires_grad}
    assert {weight for group in optimizer.param_groups for weight in group["params"]} == learning

    start = found.model(module).state_dict()
    set_gradients(module)
    optimizer.step()
    end = found.model(module).state_dict()
    for weight in check(optimizer.spec).weights:
        moved = own_norm(weight, end[weight.key] - start[weight.key])
        assert moved <= 0.5 * weight.scale * 1.005, weight.key
        # Joined biases, and matrices that are joined by their columns, share the least scale.
        if found.sources[weight.key].entries is None or (
            build is not gpt2 and len(weight.weight.shape) > 1
        ):
            assert moved == pytest.approx(0.5 * weight.scale, rel=0.01), weight.key


def test_an_adopted_gpt_learns_and_shows_its_verdict(capsys):
    model = NanoGPT(vocab=11, depth=2)
    optimizer = modspec.adopt(model, (tokens(vocab=11),))
    assert "NanoGPT: the best rate is expected to hold over" in capsys.readouterr().err

    def batch_loss():
        given = torch.randint(11, (16, 8))
        return model(given, F.pad(given, (1, -1)))[1]

    modspec.minimize(optimizer, batch_loss, 150)
    assert batch_loss() < 0.05


def test_it_resumes_copies_and_takes_wrappers_labels_and_frozen_weights():
    def build():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 8), nn.Linear(8, 2)).double()
        model[0].requires_grad_(False)
        wrapped, example = torch.compile(model), torch.ones(1, 3, dtype=torch.float64)
        return model, modspec.adopt(wrapped, (example,), by_label={"3": {"lr": 0.01}})

    (model, optimizer), (other, resumed) = build(), build()
    assert [len(group["params"]) for group in optimizer.param_groups] == [2, 2]
    train(model, optimizer, range(3))
    other.load_state_dict(model.state_dict())
    resumed.load_state_dict(saved_and_loaded(optimizer.state_dict()))
    copies = copy.deepcopy((model, optimizer))
    for pair in ((model, optimizer), (other, resumed), copies):
        train(*pair, range(3, 6))
        assert_identical(pair[0].state_dict(), model.state_dict())
