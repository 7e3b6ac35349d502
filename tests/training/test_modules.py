"""`sweep` and `probe` on a function that builds a torch module."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import modspec
from modspec.commands.cli import main
from modspec.own_functions import import_reference

CODE = """
import torch
import transformers
from torch import nn
from twins import Call

def mlp(features=3, width=8, classes=2, activation="ReLU", bias=True):
    middle = getattr(nn, activation)()
    return nn.Sequential(nn.Linear(features, width, bias), middle, nn.Linear(width, classes))

def llama(vocab, width=16):
    sizes = dict(hidden_size=width, intermediate_size=width, num_attention_heads=2)
    config = transformers.LlamaConfig(vocab_size=vocab, num_hidden_layers=1, **sizes)
    return transformers.LlamaForCausalLM(config)

def unmasked(width=16):
    return llama(9, width)

def masked(width=16):
    tokens = torch.ones(2, 5, dtype=torch.long)
    return llama(9, width), {"input_ids": tokens, "attention_mask": tokens, "labels": tokens}

def rows():
    tokens = torch.arange(200).view(40, 5) % 9
    return [{"input_ids": x, "attention_mask": torch.ones_like(x), "labels": x} for x in tokens]

def convnet(channels, classes, width=4):
    pooled = nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(nn.Conv2d(channels, width, 3), *pooled, nn.Linear(width, classes))

def residual(width=32, depth=2, growing=False):
    def block():
        branch = nn.Sequential(nn.RMSNorm(width), nn.Linear(width, width), nn.ReLU())
        return Call(lambda s, x: x + s.branch(x), branch=branch)
    stack = nn.Sequential(*(block() for _ in range(depth)))
    head = nn.Linear(width, 4)
    nn.init.normal_(head.weight, std=1 if growing else 1 / width)
    return nn.Sequential(nn.Linear(6, width), stack, nn.RMSNorm(width), head), torch.randn(4, 6)

def fixed(size, generator, held_out):
    x = torch.linspace(-1, 1, 3 * 16).view(16, 3).sin()[torch.arange(size) % 16]
    return x, (x[:, 0] > 0).long()

def mean_error(outputs, targets):
    return torch.nn.functional.cross_entropy(outputs.logits.mT, targets)

built = mlp()
"""
QUICK = "--lr 0.3 --steps 3 --batch-size 4 --held-out 16"
FIXED = "--function nets.py:fixed"


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    Path("nets.py").write_text(CODE)
    Path("text.txt").write_text("a café\nserves tea\n" * 20, encoding="utf-8")


def swept(command):
    assert main(f"sweep {command} -o out".split()) == 0
    return json.loads(Path("out/results.json").read_text())["runs"]


def test_a_run_is_what_a_loop_by_hand_with_adopt_gives_and_it_resumes(capsys):
    command = f"nets.py:mlp {FIXED} --vary width=16,4 -D activation=Tanh -D bias=false"
    command += " --lr 0.2 --steps 5 --batch-size 16 --held-out 16"
    runs = swept(command)
    assert "adopted Sequential" in capsys.readouterr().err
    x, y = import_reference("nets.py:fixed")[0](16, None, False)
    for run, width in zip(runs, (4, 16), strict=True):
        build = import_reference("nets.py:mlp")[0]
        torch.manual_seed(0)
        model = build(width=width, activation="Tanh", bias=False)
        optimizer = modspec.adopt(model, (x,), lr=0.2)
        modspec.minimize(optimizer, lambda model=model: F.cross_entropy(model(x), y), 5)
        assert run["loss"] == pytest.approx(F.cross_entropy(model(x), y).item(), rel=1e-4)
    assert swept(command) == runs
    assert "2 already done" in capsys.readouterr().err
    Path("nets.py").write_text(CODE.replace("middle, ", ""))
    assert main(f"sweep {command} -o out".split()) == 2


@pytest.mark.parametrize("options", ["", "--adamw 0.01", "--loss nets.py:mean_error"])
def test_the_data_set_the_vocabulary_of_a_transformers_model(options):
    runs = swept(f"nets.py:llama --text text.txt --context 8 {QUICK} {options}")
    assert runs[0]["params"] == {"vocab": "11"}
    assert all(run["loss"] < np.log(11) for run in runs)


def test_tables_and_pictures_set_their_arguments():
    Path("t.csv").write_text("a,b,y\n" + "".join(f"{n},{n % 7},{n % 3}\n" for n in range(40)))
    (run,) = swept(f"nets.py:mlp --table t.csv --target y {QUICK}")
    assert run["params"] == {"features": "2", "classes": "3"}
    for number in range(20):
        (folder := Path("pictures", "ab"[number % 2])).mkdir(parents=True, exist_ok=True)
        Image.new("L", (6, 6), 10 * number).save(folder / f"{number}.png")
    assert main(f"sweep nets.py:convnet --images pictures {QUICK}".split()) == 0
    (run,) = json.loads(Path("nets-convnet-sweep/results.json").read_text())["runs"]
    assert run["params"] == {"channels": "1", "classes": "2"}


def test_keywords_are_passed_if_the_example_has_them_and_are_never_dropped(capsys):
    assert main(f"sweep nets.py:unmasked --dataset nets.py:rows {QUICK}".split()) == 2
    assert "has `attention_mask`, which the module would not be given" in capsys.readouterr().err
    assert swept(f"nets.py:masked --dataset nets.py:rows {QUICK}")[0]["loss"] < np.log(9)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"sweep nets.py {FIXED}", "expected FILE.py:NAME"),
        (f"sweep nets.py:built {FIXED}", "must be a function or a class"),
        (f"sweep nets.py:mlp {FIXED} --vary widht=1,2", "unexpected keyword argument 'widht'"),
        (f"sweep nets.py:llama {FIXED}", "missing a required argument: 'vocab'"),
        (
            f"sweep nets.py:mlp {FIXED} --vary features=3,4",
            "at features=4: the module does not run",
        ),
        (f"sweep nets.py:mlp {FIXED} -D classes=1", "a channel for each class"),
        (f"sweep nets.py:mlp {FIXED} -D activation=Nope", "failed: AttributeError"),
        (f"sweep nets.py:mlp {FIXED} --start x.pt", "--start is for specs"),
        ("sweep nets.py:llama --text text.txt --context 8 -D vocab=5", "does not run on the data"),
        ("probe nets.py:residual", "--vary"),
        ("probe nets.py:mlp --vary width=4,8", "has nothing to run on"),
        (f"train nets.py:mlp {FIXED}", "your own loop"),
    ],
)
def test_mistakes_are_named_before_anything_is_written(command, message, capsys):
    assert main(command.split()) == 2
    assert message in capsys.readouterr().err
    assert not list(Path().glob("nets-*"))


@pytest.mark.parametrize("vary", ["width=32,128,512", "depth=2,4,8"])
def test_probe_passes_a_module_whose_steps_keep_their_effect(vary):
    assert main(f"probe nets.py:residual --vary {vary}".split()) == 0
    assert Path("nets-residual-probe.png").is_file()


def test_probe_finds_an_initialisation_that_does_not_scale(capsys):
    assert main(
        ["probe", "nets.py:residual", "--vary=width=32,128,512", "-Dgrowing=true", "--json"]
    )
    faults = json.loads(capsys.readouterr().out)["faults"]
    assert "the movement of `*.weight (hidden matrix)` grows as width^0." in faults[0]
