"""`modspec train`, against loops written by hand."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import filelock
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import modspec
from modspec import UsageError
from modspec.commands.cli import main
from modspec.training.data.batches import Order
from modspec.training.learner import Learner
from modspec.training.runs import progress
from support import assert_identical, net

TAGGER = net(
    "embed: Embed(vocab, 16) >> Dropout(drop) >> blocks: Repeat(2, Identity + "
    "(up: Linear(24) >> Norm >> ReLU >> down: Linear(16))) >> head: Linear(vocab)",
    "index[?time]",
    "param vocab = 9\nparam drop = 0\nparam batch_norm = false\n"
    "module Norm = if batch_norm then BatchNorm else RMSNorm",
)
DRAW = """
import torch

def draw(size, generator, held_out):
    tokens = torch.randint(9, (size, 6), generator=generator)
    kept = torch.rand(size, 6, generator=generator) < torch.rand(size, 1, generator=generator)
    return tokens, ((tokens * 2 + 1) % 9).where(kept, -100)
"""
exec(DRAW, namespace := {})  # noqa: S102
draw = namespace["draw"]
COMMAND = ["train", "net.mod", "--function", "my_draw.py:draw", "--held-out", "32"]


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    Path("net.mod").write_text(TAGGER)
    Path("my_draw.py").write_text(DRAW)


def weights(folder):
    return safetensors.torch.load_file(Path(folder, "model.safetensors"))


def log(folder):
    return list(map(json.loads, Path(folder, "log.jsonl").read_text().splitlines()))


def by_hand(steps, size):
    package = modspec.load("net.mod")
    torch.manual_seed(0)
    model, losses = package.Net(), []
    optimizer = package.NetOptimizer(model)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)
    for _, generator in zip(range(steps), Order(size).generators(), strict=False):
        tokens, labels = draw(size, generator, False)
        losses.append(F.cross_entropy(model(tokens).flatten(0, 1), labels.flatten()))
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return model, [loss.item() for loss in losses]


@pytest.mark.parametrize("options", [[], ["--accumulate", "3"], ["--recompute"]])
def test_a_run_is_the_loop_written_by_hand(options):
    assert main([*COMMAND, "--steps", "6", "--batch-size", "8", "-o", "run", *options]) == 0
    model, losses = by_hand(6, 8)
    torch.testing.assert_close(weights("run"), model.state_dict(), atol=1e-3, rtol=0)
    assert [entry["loss"] for entry in log("run")] == pytest.approx(losses, abs=1e-3)
    assert [entry["lr"] for entry in log("run")] == pytest.approx([0.3, 0.25, 0.2, 0.15, 0.1, 0.05])

    tokens, labels = draw(32, torch.Generator().manual_seed(2**32 - 1), True)
    logits, result = (
        modspec.load_run("run").predict(tokens),
        json.loads(Path("run/result.json").read_text()),
    )
    assert result["loss"] == pytest.approx(F.cross_entropy(logits.mT, labels).item())
    right = (logits.argmax(-1) == labels)[labels != -100]
    assert result["accuracy"] == pytest.approx(right.float().mean().item())


def test_a_run_leaves_logs_a_plot_and_no_checkpoints():
    run = modspec.train("net.mod", draw, "run", steps=5, save_every=0)
    last, board = log("run")[-1], EventAccumulator("run/tensorboard").Reload()
    exact = torch.linalg.matrix_norm(run.model.head.weight, 2) * (16 / 9) ** 0.5
    assert last["norms"]["head.weight"]["weight"] == pytest.approx(exact.item(), rel=0.05)
    assert board.Scalars("loss/held out")[-1].value == pytest.approx(run.loss, rel=1e-4)
    assert Path("run/loss.png").read_bytes().startswith(b"\x89PNG")
    assert not Path("run/checkpoints").exists()
    assert Path("run/model.safetensors").stat().st_mode == Path("run/result.json").stat().st_mode


def test_recomputing_leaves_running_statistics_and_dropout_as_they_were():
    settings = {"params": {"batch_norm": True, "drop": 0.3}, "steps": 4}
    plain, again = (modspec.train("net.mod", draw, recompute=x, **settings) for x in (False, True))
    assert_identical(plain.model.state_dict(), again.model.state_dict())


def test_mixed_precision_and_compiling_come_close(monkeypatch):
    compile, compiled = torch.compile, []

    def backend(graph, inputs):
        compiled.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda model: compile(model, backend=backend))
    exact = modspec.train("net.mod", draw, steps=8)
    run = modspec.train("net.mod", draw, steps=8, precision="bfloat16", compile=True)
    assert len(compiled) == 1
    assert 0 < abs(run.loss - exact.loss) < 0.05
    assert run.model.head.weight.dtype == torch.float32


@pytest.mark.parametrize("stop", ["interrupt", "crash"])
def test_a_stopped_run_resumes_exactly(stop, monkeypatch):
    command = [*COMMAND, "-D", "drop=0.2", "-D", "batch_norm=true", "--steps", "9"]
    assert main([*command, "-o", "whole"]) == 0
    backward, taken = Learner.backward, []

    def stopping(self, *arguments):
        def step(number):
            taken.append(number)
            if len(taken) == 5 and stop == "crash":
                raise OSError("the power is cut")
            if len(taken) == 5:
                signal.raise_signal(signal.SIGINT)
            return usual(number)

        usual = backward(self, *arguments)
        return step

    monkeypatch.setattr(Learner, "backward", stopping)
    saving = ["--save-every", "0" if stop == "crash" else "1000", "-o", "run"]
    assert main([*command, *saving]) == (2 if stop == "crash" else 130)
    Path("run/checkpoints/7").mkdir()  # A later one, cut short.
    with Path("run/log.jsonl").open("a") as file:
        file.write('{"step": 6, "lo')
    assert main([*command, *saving]) == 0
    assert taken == [0, 1, 2, 3, 4, *range(4 if stop == "crash" else 5, 9)]
    assert_identical(weights("run"), weights("whole"))
    assert [(x["step"], x["loss"]) for x in log("run")] == [
        (x["step"], x["loss"]) for x in log("whole")
    ]


def launched(arguments, ranks, port):
    """As torchrun starts them, without its seconds of waiting."""
    world = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    return [
        subprocess.Popen(
            [sys.executable, "-m", "modspec", *COMMAND, *arguments],
            env=os.environ | world | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
        )
        for rank in range(ranks)
    ]


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_two_ranks_match_one_and_survive_a_kill(parallel, free_port):
    arguments = ["--steps", "12", "--batch-size", "7", "--parallel", parallel, "--accumulate", "2"]

    def start(folder):
        return launched([*arguments, "--save-every", "0", "-o", folder], 2, free_port())

    assert [each.wait(120) for each in start("whole")] == [0, 0]
    model, losses = by_hand(12, 7)
    torch.testing.assert_close(weights("whole"), model.state_dict(), atol=5e-3, rtol=0)
    assert [entry["loss"] for entry in log("whole")] == pytest.approx(losses, abs=2e-3)

    processes = start("run")
    while processes[0].poll() is None and not any(Path("run/checkpoints").glob("[3-9]")):
        time.sleep(0.002)
    for each in processes:
        each.kill()
        each.wait()
    assert [each.wait(120) for each in start("run")] == [0, 0]
    assert_identical(weights("run"), weights("whole"))


def test_a_folder_holds_one_run(capsys):
    def saved():
        return {path: path.read_bytes() for path in Path("run").rglob("*.*")}

    command = [*COMMAND, "--steps", "3", "-o", "run"]
    assert main(command) == 0
    before = saved()
    assert main(command) == 0
    for change, name in {"--lr 0.1": "lr", "--steps 4": "steps", "-D drop=0.1": "params"}.items():
        assert main([*command, *change.split()]) == 2
        assert f"differs from this one in: {name};" in capsys.readouterr().err
    with filelock.FileLock("run/.lock"):
        assert main(command) == 2
    assert "another process" in capsys.readouterr().err
    assert saved() == before
    assert main([*COMMAND, "-o", "."]) == 2
    assert "not a run's" in capsys.readouterr().err


def test_a_run_opens_without_its_spec_and_is_a_start():
    first = modspec.train("net.mod", draw, "run", params={"vocab": 11}, steps=5)
    second = modspec.train("net.mod", draw, start="run", steps=1, lr=0)
    Path("net.mod").unlink()
    assert_identical(modspec.load_run("run").model.state_dict(), first.model.state_dict())
    assert second.loss == first.loss


def test_a_model_is_trained_in_place_but_for_what_is_frozen():
    model = modspec.load("net.mod").Net()
    model.embed.requires_grad_(False)
    table, head, random = (
        model.embed.weight.clone(),
        model.head.weight.clone(),
        torch.get_rng_state(),
    )
    modspec.train(model, draw, steps=3)
    assert model.embed.weight.equal(table)
    assert not model.head.weight.equal(head)
    assert torch.get_rng_state().equal(random)


def test_a_run_that_diverges_stops_and_says_so(monkeypatch):
    def loss(outputs, targets):
        return outputs.sum() * torch.nan

    monkeypatch.setattr(progress, "_LOST_STEPS", 3)
    with pytest.warns(match="skipped"), pytest.raises(UsageError, match="finite since step 1;"):
        modspec.train("net.mod", draw, "run", loss=loss, steps=10**6, save_every=0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"steps": 0}, "steps must be"),
        ({"width": 8}, "go in `params`"),
        ({"momentum": 1}, "under 1"),
        ({"precision": "fp8"}, "float32 or bfloat16"),
        ({"lr": 0.1, "sweep": "out"}, "not both"),
        ({"sweep": "missing"}, "no finished sweep"),
        ({"start": {"other.weight": torch.ones(1)}}, "the spec lacks"),
        ({"loss": lambda outputs: 0}, "function of"),
        ({"loss": lambda outputs, targets: outputs}, "one number"),
    ],
)
def test_a_wrong_call_is_explained(settings, message):
    with pytest.raises(UsageError, match=message):
        modspec.train("net.mod", draw, **{"steps": 1} | settings)
