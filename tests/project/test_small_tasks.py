"""The six architectures of examples/train_architecture.py."""

import json
import statistics

import pytest
import torch

from modspec.commands.cli import main
from small_tasks import TASKS
from support import EXAMPLES, check
from train_architecture import held_out_loss, trained

every_task = pytest.mark.parametrize("name", TASKS)


@every_task
def test_it_is_plain_and_expected_to_transfer(name):
    source = (EXAMPLES / f"{name}.mod").read_text()
    assert "Custom" not in source
    assert "sensitivity" not in source
    report = check(source)
    assert report.transfers["width"]
    assert all(report.transfers.values())
    assert not report.warnings


@every_task
def test_it_learns_with_the_defaults(name):
    before, after = (held_out_loss(name, trained(name, steps, width=32)) for steps in (0, 60))
    assert after < 0.7 * before


@every_task
def test_it_is_one_graph_with_the_same_gradients_and_runs_under_autocast(name):
    model = trained(name, 2, width=32, depth=1)
    inputs, loss = TASKS[name].draw(torch.manual_seed(0), False)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    found = (
        torch.autograd.grad(loss(each(*inputs)), model.parameters()) for each in (model, compiled)
    )
    torch.testing.assert_close(*found, atol=1e-5, rtol=1e-3)
    with torch.autocast("cpu"):
        rounded = loss(model(*inputs))
    rounded.backward()
    assert rounded.item() == pytest.approx(loss(model(*inputs)).item(), rel=0.02)


@pytest.mark.parametrize("name", ["moe", "clip"])
def test_a_model_that_mixes_examples_is_certified(name, tmp_path, capsys):
    params = TASKS[name].params | {"width": 32, "depth": 1}
    torch.save(trained(name, 0, **params).state_dict(), saved := tmp_path / "saved.pt")
    defines = [f"-D{key}={value}" for key, value in params.items()]
    assert main(["certify", str(EXAMPLES / f"{name}.mod"), str(saved), *defines, "--json"]) == 0
    changes = json.loads(capsys.readouterr().out)["rounding"]["int8"]["weights"].values()
    assert 0 < statistics.median(change["measured"] for change in changes) < 0.05
