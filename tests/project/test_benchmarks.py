"""The benchmarks still run. Nothing here looks at a time."""

import os
import runpy
import subprocess
import sys

import pytest
import torch
import transformers

from support import ROOT, check

BENCHMARKS = ROOT / "benchmarks"


@pytest.fixture
def script(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.syspath_prepend(BENCHMARKS)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(BENCHMARKS / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_the_cpu_benchmark(script):
    printed = script("cpu.py", "--dry-run")
    [row, _] = (line.split("|") for line in printed.splitlines() if line.startswith("| modspec |"))
    assert [float(cell) for cell in row[4:6]] == pytest.approx([1, 1], abs=0.01)
    assert "| tower, depth 20 |" in printed


def test_a_contender_that_moves_nothing_is_caught(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    from measures import require_movement

    model = torch.nn.Linear(3, 3)
    with pytest.raises(RuntimeError, match="left a weight where it was"):
        require_movement("SGD", torch.optim.SGD(model.parameters()).step, model)


def test_the_counts_of_muon_are_those_worked_out_by_hand(script):
    rows = [line.split("|") for line in script("counts.py", "--depth=12").splitlines()[5:]]
    assert [row[1].strip() for row in rows[:3]] == [
        "`torch.optim.Muon`",
        "modspec",
        "modspec, Triton",
    ]
    # In bytes an entry: 54 in passes, and five steps of 22 on a square or 13 on a 4:1 matrix.
    entries, cube = 144 * 768**2, 12 * 768**3
    assert float(rows[0][3]) == pytest.approx(
        (54 + 5 * (22 + 2 * 13) / 3) * entries / 1e9, abs=0.01
    )
    assert float(rows[0][4]) == pytest.approx(300 * cube / 1e12, abs=0.01)


def test_the_baseline_is_torchs_muon_in_float32(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    from contenders import PlainMuon

    start, gradients, ends = torch.randn(24, 8), torch.randn(3, 24, 8), []
    for muon in (PlainMuon, torch.optim.Muon):
        weight = start.clone()
        optimizer = muon([weight], lr=0.5, momentum=0.8, weight_decay=0.2)
        for weight.grad in gradients:
            optimizer.step()
        ends.append(weight)
    torch.testing.assert_close(*ends, atol=0.03, rtol=0)


def test_the_hand_written_models_compute_what_the_generated_ones_do(script):
    assert script("passes.py", "--dry-run").count(".mod` |") == 8


@pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's resource usage")
def test_the_compiler_benchmark(script):
    assert script("compiler.py", "--dry-run").count("| refusing") == 3


def test_the_lipschitz_benchmark(script, tmp_path):
    (text := tmp_path / "text.txt").write_text("to be, or not to be\n" * 50)
    printed = script("lipschitz.py", text, "--steps=20", "--width=32", "--bounds", "4")
    _, bound, measured, accuracy, *_ = printed.splitlines()[-1].split("|")
    assert 3.9 < float(measured) <= float(bound) == 4
    assert float(accuracy.strip(" %")) > 80


def test_the_counts_for_many_gpus(script):
    assert script("scaling.py").count("| HSDP | 512 |") == 2


def test_the_gpu_command_without_a_gpu_or_modspec(script, tmp_path):
    pytest.importorskip("triton")
    options = ["--dry-run", "--packages", str(tmp_path / "generated")]
    script("generate.py", *options)
    (tmp_path / "modspec.py").write_text("raise ImportError")
    done = subprocess.run(
        [sys.executable, BENCHMARKS / "gpu.py", *options],
        capture_output=True,
        text=True,
        check=False,
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "| modspec, Triton |" in done.stdout
    assert "not measured" not in done.stdout


def test_the_growth_benchmark(script):
    printed = script("growth.py", "--first=1", "--count=1")
    assert [line.split("\t")[1] for line in printed.splitlines()[:2]] == ["width", "depth"]
    assert printed.count("both say") == 4


def test_every_random_growing_spec_is_accepted_and_estimated(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    growing_spec = runpy.run_path(str(BENCHMARKS / "growing_specs.py"))["growing_spec"]
    found = [check(growing_spec(seed)).transfers for seed in range(30)]
    assert all(each.keys() == {"width", "depth"} for each in found)
    assert {all(each.values()) for each in found} == {True, False}


def test_the_transfer_benchmark(script, tmp_path):
    (text := tmp_path / "text.txt").write_text("to be, or not to be\n" * 40)
    rows = script("transfer.py", text, "--models=llama", "--dry-run").splitlines()
    assert [row.split("\t")[:3] for row in rows[1:]] == [["llama", "32", "2"]]


def test_the_suite(script, tmp_path):
    (text := tmp_path / "text.txt").write_text("to be, or not to be\n" * 40)
    contenders = ["adamw", "muon", "muon-on-spec", "modspec"]
    options = ["--steps=2", "--seeds=0", "--shakespeare", text, "--contenders", *contenders]
    printed = script("suite.py", "--workloads", "characters", "curve", *options)
    rows = [line.split(" | ") for line in printed.splitlines()[-8:]]
    assert [row[1] for row in rows] == contenders * 2
    assert all(0 < float(row[3]) < 10 for row in rows)


def test_the_long_run(script):
    assert script("long_run.py", "--steps=2").count("| modspec |") == 2


def test_the_sweep_of_architectures(script):
    printed = script("architectures.py", "--names=gnn", "--steps=2", "--widths=8", "--seeds=0")
    assert "| `gnn.mod` | width 8 | " in printed


def test_the_building_benchmark(script):
    assert "\n| 3 | " in script("building.py", "--width=64", "--depth=1")


def test_the_decoding_benchmark(script, tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 31}
    transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**sizes, num_attention_heads=2)
    ).save_pretrained(tmp_path)
    rows = script("decoding.py", tmp_path, "--tokens=2").splitlines()[-4:]
    assert [row.endswith("| yes |") for row in rows[:3]] == [True] * 3


def test_the_attention_benchmark(script):
    assert "\n| 8 | " in script("attention.py", "--lengths=8")


def test_the_rule_for_rates(script):
    printed = script("rate_rule.py", "--names=surface", "--steps", "1", "2", "--batch-sizes=2")
    assert "| Median |" in printed


def test_the_training_benchmark(script):
    assert script("training.py", "--share=0", "--rounds=1").count(".mod, width") == 3


def test_the_adoption_benchmark(script, tmp_path):
    (text := tmp_path / "text.txt").write_text("a small text " * 100)
    printed = script("adoption.py", text, "--steps=1", "--dry-run", "--models", "llama", "lstm")
    assert printed.count(" | 16 | 1 | ") == 2
