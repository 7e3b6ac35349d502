"""`modspec certify`, on checkpoints as people save them."""

import json
import math

import numpy as np
import pytest
import safetensors.torch
import torch

import certified_digits
import modspec
from modspec.commands.cli import main
from support import net

SOURCE = net("a: Linear(width) >> ReLU >> b: Linear(3)", before="param width = 6")


@pytest.fixture
def spec(spec_file):
    return spec_file(SOURCE)


@pytest.fixture
def model(spec):
    model = modspec.load(spec).Net()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter)
    return model.requires_grad_(False)


@pytest.fixture
def certified(spec, model, tmp_path, capsys):
    def certify(*options, saved=None):
        torch.save(saved or model.state_dict(), path := tmp_path / "weights.pt")
        assert main(["certify", str(spec), str(path), "--json", *map(str, options)]) == 0
        return json.loads(capsys.readouterr().out)

    return certify


def euclidean_lipschitz(model):
    return math.prod(torch.linalg.matrix_norm(p, 2).item() for p in model.parameters())


def test_the_bounds_come_from_exact_norms(certified, model):
    assert certified()["bounds"]["input"] == pytest.approx(
        euclidean_lipschitz(model) * (8 / 3) ** 0.5
    )


def test_certified_accuracy_is_the_margin_rule(certified, model, tmp_path):
    x = torch.randn(300, 8)
    top, classes = model(x).topk(2)
    targets = classes[:, 0].index_put((torch.arange(30),), classes[:30, 1])
    np.savez(tmp_path / "data.npz", inputs=x, targets=targets)
    found = certified("--arrays", tmp_path / "data.npz", "--l2", "0,0.1", "--linf", "0.05")
    radii = ((top[:, 0] - top[:, 1]) / (2**0.5 * euclidean_lipschitz(model)))[30:]
    expected = [(radii > radius).sum().item() / 300 for radius in (0, 0.1, 0.05 * 8**0.5)]
    assert [each["accuracy"] for each in found["certified_accuracy"]] == pytest.approx(expected)
    assert 0.9 >= expected[0] > expected[1] > expected[2] > 0


def test_rounding_moves_the_output_by_no_more_than_its_bound(certified, model):
    rounding = certified()["rounding"]
    assert list(rounding) == ["bfloat16", "fp8", "int8", "int4"]
    for whole in rounding.values():
        assert sum(w["bound"] for w in whole["weights"].values()) == pytest.approx(whole["bound"])
        for change in (whole, *whole["weights"].values()):
            assert change["bound"] / 20 < change["measured"] <= change["bound"]
    error = model.b.weight.bfloat16().float() - model.b.weight
    by_hand = torch.linalg.matrix_norm(error, 2) * torch.linalg.matrix_norm(model.a.weight, 2)
    found = rounding["bfloat16"]["weights"]["b.weight"]["bound"]
    assert found == pytest.approx(by_hand.item() * (8 / 3) ** 0.5, rel=0.01)


def test_wrapped_nested_and_safetensors_checkpoints(certified, spec, model, tmp_path, capsys):
    wrapped = {f"module._orig_mod.{key}": value for key, value in model.state_dict().items()}
    assert certified(saved={"model": wrapped, "step": 3}) == (plain := certified())
    safetensors.torch.save_file(model.state_dict(), path := tmp_path / "weights.safetensors")
    assert main(["certify", str(spec), str(path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == plain
    assert main(["certify", str(spec), str(path)]) == 0
    assert "-Lipschitz in the input" in capsys.readouterr().out


def test_bad_checkpoints_are_refused_and_never_run(spec, model, tmp_path, capsys):
    class MakesFile:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    weights, path = model.state_dict(), tmp_path / "weights.pt"
    for saved, words in [
        (MakesFile(), "tensors alone"),
        ({"a.weight": weights["a.weight"]}, "has no `b.weight`"),
        (weights | {"a.weight": torch.ones(5, 8)}, "is [5, 8] in"),
        (weights | {"a.weight": torch.full((6, 8), torch.nan)}, "finite"),
        ({"model": weights, "average": weights}, "2 sets of weights"),
        (b"", "cut short"),
        (b"a text file", "tensors alone"),
    ]:
        path.write_bytes(saved) if isinstance(saved, bytes) else torch.save(saved, path)
        assert main(["certify", str(spec), str(path)]) == 2
        assert words in capsys.readouterr().err
    assert not (tmp_path / "ran").exists()


def test_an_attack_flips_no_digit_inside_its_certified_radius():
    trained = certified_digits.trained_classifier(steps=150)
    for radius in (0.2, 0.5):
        proven, survives = certified_digits.proven_and_surviving(trained, radius)
        assert survives[proven].all()
        assert 0.3 < proven.double().mean() < survives.double().mean() < 0.97
