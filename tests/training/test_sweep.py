"""`modspec sweep`: its data, its saved runs and its advice."""

import json
import math
import sys
from pathlib import Path

import numpy as np
import pytest

from modspec.commands.cli import main
from modspec.commands.sweep import rates
from modspec.reports.sweep import summary
from modspec.reports.sweep_plot import plot
from modspec.training.sweeps import grid as sweep
from modspec.training.sweeps.curves import Comparison, Curve
from modspec.training.sweeps.rule import BATCH_EXPONENT, STEPS_EXPONENT, exponents, fitted_rule
from support import net

MLP = net("a: Linear(width) >> ReLU >> b: Linear(2)", "float[3]", "param width = 8")
BIGRAM = net("a: Embed(vocab, 8) >> b: Linear(vocab)", "index[?time]", "param vocab = 2")
TEXT = "a café\nserves tea\n" * 20
INPUTS = np.random.default_rng(0).uniform(-1, 1, (100, 3))
CLASSES = (INPUTS[:, 0] > 0).astype(int)
FUNCTIONS = """
import random
import torch

def line(size, generator, held_out):
    x = torch.rand(size, 3, generator=generator)
    return x, x[:, :2].numpy()

def unseeded(size, generator, held_out):
    return torch.full((size, 3), random.random()), torch.zeros(size, 2)

def no_targets(size, generator, held_out):
    return torch.zeros(size, 3)

def no_arguments(): ...

def nan_gradient(outputs, targets):
    return torch.nn.functional.cross_entropy(outputs, targets) + (0 * outputs.sum()).sqrt()
"""
ARRAYS = "net.mod --arrays data.npz"


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    files = {"net.mod": MLP, "bigram.mod": BIGRAM, "text.txt": TEXT, "my_data.py": FUNCTIONS}
    for name, text in files.items():
        Path(name).write_text(text, encoding="utf-8")
    np.savez("data.npz", inputs=INPUTS, targets=CLASSES)


@pytest.fixture
def trained(monkeypatch):
    """The size and rate of each run that is really trained."""
    runs, train = [], sweep.try_out

    def recording(size, trial, *rest):
        runs.append((size.label, trial.rate))
        return train(size, trial, *rest)

    monkeypatch.setattr(sweep, "try_out", recording)
    return runs


def status(arguments):
    usual = ["--steps", "20", "--lr", "0.3", "--device", "cpu", "-o", "out"]
    try:
        return main(["sweep", *usual, *arguments.split()])
    except SystemExit as stop:
        return stop.code


def results(arguments, folder="out"):
    assert status(f"{arguments} -o {folder}") == 0
    return json.loads(Path(folder, "results.json").read_text())


def test_a_grid_is_trained_and_reported(capsys):
    found = results(f"{ARRAYS} --vary width=16,8 --lr 1e-4,0.5,1e30 --adamw 0.01,1e6 --seeds 2")
    ours, adamw = found["optimizers"].values()
    assert len(found["runs"]) == 2 * 5 * 2
    assert [size["size"] for size in ours["sizes"]] == ["width=8", "width=16"]
    assert (ours["rate_to_use"], ours["drift"], adamw["rate_to_use"]) == (0.5, 1, 0.01)
    slow, good, diverged = ours["sizes"][0]["losses"]
    assert good < slow / 2
    assert diverged is None
    seeds = [r["loss"] for r in found["runs"] if (r["size"], r["rate"]) == ("width=8", 0.5)]
    assert seeds[0] != seeds[1]
    assert good == pytest.approx(sum(seeds) / 2)
    assert all(bool(run["diverged"]) == (run["rate"] > 1) for run in found["runs"])
    assert "Use lr = 0.5." in Path("out/table.txt").read_text()
    assert Path("out/table.txt").read_text() in capsys.readouterr().out
    assert Path("out/plot.png").read_bytes().startswith(b"\x89PNG")


def test_a_skipped_step_is_divergence_though_the_loss_stays_finite():
    found = results(f"{ARRAYS} --loss my_data.py:nan_gradient")
    assert "not finite" in found["runs"][0]["diverged"]
    assert found["optimizers"]["modspec"]["rate_to_use"] is None


def test_an_interrupted_sweep_resumes_and_a_wider_one_reuses_it(trained, monkeypatch):
    train = sweep.try_out

    def interrupted(size, trial, *rest):
        if trial.rate == 0.2:
            raise KeyboardInterrupt
        return train(size, trial, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(sweep, "try_out", interrupted)
        assert status(f"{ARRAYS} --lr 0.1,0.2") == 130
    wider = f"{ARRAYS} --vary width=8,16 --lr 0.1:0.2"
    resumed = results(wider)
    assert trained == [("Net", 0.1), ("width=8", 0.2), ("width=16", 0.1), ("width=16", 0.2)]
    assert resumed["optimizers"] == results(wider, "afresh")["optimizers"]


def test_another_setup_neither_joins_nor_replaces_saved_runs(capsys, monkeypatch):
    def saved():
        return {path: path.read_bytes() for path in Path("out").rglob("*.*")}

    results(ARRAYS)
    before = saved()
    Path("other.mod").write_text(MLP.replace("ReLU", "Tanh"))
    np.savez("other.npz", inputs=INPUTS, targets=1 - CLASSES)
    for arguments, difference in {
        f"{ARRAYS} --held-out 5": "held out examples",
        f"{ARRAYS} --momentum 0.5": "settings",
        "other.mod --arrays data.npz": "spec",
        "net.mod --arrays other.npz": "data",
    }.items():
        assert status(arguments) == 2
        assert f"differ from these in: {difference};" in capsys.readouterr().err
    monkeypatch.setattr("modspec.training.sizes.source_digests", lambda model: ["other"])
    assert status(ARRAYS) == 2
    assert "other generated code" in capsys.readouterr().err
    assert saved() == before


def test_every_size_is_checked_before_training(trained, capsys):
    assert status(f"{ARRAYS} --vary width=8,0") == 1
    assert "net.mod (width=0)" in capsys.readouterr().err
    assert not trained
    assert not Path("out").exists()


def test_text_sets_vocab_and_may_be_saved_by_windows(trained):
    plain = results("bigram.mod --text text.txt --context 8")
    assert plain["runs"][0]["params"] == {"vocab": str(len(set(TEXT)))}
    Path("text.txt").write_text(TEXT, encoding="utf-8-sig", newline="\r\n")
    assert results("bigram.mod --text text.txt --context 8") == plain
    assert len(trained) == 1


def test_a_function_comes_from_a_file_or_a_module():
    from_file = results("net.mod --function my_data.py:line")
    assert from_file["loss"] == "squared error"
    assert from_file["runs"][0]["loss"] < 0.02
    assert results("net.mod --function my_data:line") == from_file


def test_steps_and_batches_vary_and_train_takes_the_rule():
    found = results(f"{ARRAYS} --steps 5,20 --batch-size 4,8 --lr 0.1:0.4")
    protocols = [(each["steps"], each["batch_size"]) for each in found["comparisons"]]
    assert protocols == [(5, 4), (5, 8), (20, 4), (20, 8)]
    assert len({run["loss"] for run in found["runs"]}) == 12
    rule = found["rule"]
    assert (rule["rate"], rule["steps"]) == (found["optimizers"]["modspec"]["rate_to_use"], 20)

    def trained(arguments, folder):
        assert main(["train", *f"{ARRAYS} --sweep out {arguments} -o {folder}".split()]) == 0
        return json.loads(Path(folder, "result.json").read_text())

    same = trained("--steps 20", "same")
    assert same["loss"] == min(found["optimizers"]["modspec"]["sizes"][0]["losses"])
    longer = trained("--steps 80 --batch-size 16", "longer")
    factor = 4 ** rule["steps_exponent"] * 2 ** rule["batch_exponent"]
    assert longer["lr"] == pytest.approx(rule["rate"] * factor, rel=1e-5)


def test_a_power_law_is_recovered_from_its_curves():
    def comparison(steps, batch):
        best = 3 * steps**-0.5 * batch**0.25
        losses = {2.0**n: math.log(2**n / best) ** 2 for n in range(-8, 4)}
        return Comparison("modspec", (Curve("", 1, losses),), steps, batch)

    grid = [comparison(steps, batch) for steps in (10, 100, 1000) for batch in (4, 64)]
    assert exponents(grid, 1e-9) == (-0.5, 0.25)
    assert -0.5 < fitted_rule(grid).steps_exponent < -0.45
    alone = fitted_rule(grid[:1])
    assert (alone.steps_exponent, alone.batch_exponent) == (STEPS_EXPONENT, BATCH_EXPONENT)


def test_a_sweep_starts_from_a_checkpoint():
    assert main(["train", *f"{ARRAYS} --steps 100 -o first".split()]) == 0
    expected = json.loads(Path("first/result.json").read_text())["loss"]
    for number, start in enumerate(["first", "first/model.safetensors"]):
        found = results(f"{ARRAYS} --start {start} --lr 1e-9", f"out{number}")
        assert found["runs"][0]["loss"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("net.mod", "one of the arguments"),
        (f"{ARRAYS} --vary widht=8", "did you mean `width`"),
        (f"{ARRAYS} --vary width=8,", "expected values"),
        (f"{ARRAYS} --vary width=8 -D width=4", "given twice"),
        (f"{ARRAYS} --lr 0", "above 0"),
        (f"{ARRAYS} --lr nan", "expected rates"),
        (f"{ARRAYS} --lr 2:1", "LOW:HIGH"),
        (f"{ARRAYS} --steps 0", "1 or more"),
        (f"{ARRAYS} --momentum 1", "under 1"),
        (f"{ARRAYS} --device abacus", "no device"),
        (f"{ARRAYS} -o .", "not a sweep's"),
        ("net.mod --arrays text.txt", "not a .npz file"),
        ("net.mod --text text.txt --context 3", "inputs are integers"),
        ("bigram.mod --text text.txt", "needs 650 or more"),
        ("bigram.mod --text text.txt --context 8 -D vocab=3", "3 rows in `Embed`"),
        ("bigram.mod --text data.npz", "not UTF-8"),
        ("bigram.mod --text missing.txt", "missing.txt"),
        ("net.mod --function my_data.py", "FILE.py:NAME"),
        ("net.mod --function missing:line", "cannot import"),
        ("net.mod --function my_data.py:missing", "no function"),
        ("net.mod --function my_data.py:no_arguments", "must take"),
        ("net.mod --function my_data.py:no_targets", "a pair"),
        ("net.mod --function my_data.py:unseeded", "same seed"),
    ],
)
def test_a_wrong_call_is_explained(arguments, message, capsys):
    assert status(arguments) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"inputs": INPUTS.astype(object)}, "allow_pickle"),
        ({"inputs": INPUTS[:, :2]}, "takes float[3]"),
        ({"inputs": INPUTS * math.nan}, "NaN"),
        ({"targets": CLASSES[:50]}, "50 targets"),
        ({"targets": CLASSES + 1}, "from 1 to 2"),
        ({"targets": CLASSES * 1.0}, "classes must be integers"),
        ({"targets": CLASSES.astype(str)}, "real numbers"),
        ({"held_out_inputs": INPUTS}, "no array called `held_out_targets`"),
    ],
)
def test_unsuitable_arrays_are_explained(arrays, message, capsys):
    np.savez("data.npz", **{"inputs": INPUTS, "targets": CLASSES} | arrays)
    assert status(ARRAYS) == 2
    assert message in capsys.readouterr().err


def test_ranges_of_rates_are_geometric():
    assert rates("1/8:1") == [0.125, 0.25, 0.5, 1]
    assert rates("1e-4:0.1:10") == rates("0.1, 0.01,1e-3,1e-4,1/10")


def test_the_advice_says_how_far_the_rate_transfers():
    small = Curve("small", 10, {1: 3.0, 2: 2.1, 4: 2.0})
    large = Curve("large", 20, {1: 1.0, 2: 1.2, 4: 1.5})
    text = summary([Comparison("AdamW", (small, large), 1, 1)], "", "loss")
    assert text.splitlines()[-7:] == [
        "Use lr = 2. It is within 0.2 of the best loss at every size.",
        "The best rate is at the grid's edge for large: try lower rates.",
        "The best rate is at the grid's edge for small: try higher rates.",
        "The best rate moves by a factor of 4 across sizes.",
        "The smallest model's best rate, 4, costs:",
        "  0 at small",
        "  0.5 at large",
    ]


def test_dollar_signs_in_a_plot_are_not_mathematics():
    curve = Curve(r"$\nothing$", 10, {1: 1e-5, 2: 1.0, 4: math.inf})
    assert plot([Comparison("modspec", (curve,), 1, 1)], r"$\nothing$.txt", "loss")
