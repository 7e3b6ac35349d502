"""`BatchNorm` against torch's, with padding, and in the commands."""

import pytest
import torch

from modspec.commands.cli import main
from support import net


@pytest.mark.parametrize(
    ("input", "shape", "theirs"),
    [
        ("image[3, 4, 5]", (6, 3, 4, 5), torch.nn.BatchNorm2d),
        ("float[3]", (6, 3), torch.nn.BatchNorm1d),
        ("float[?time, 3]", (6, 4, 3), torch.nn.BatchNorm1d),
    ],
)
def test_training_and_evaluation_equal_torchs(input, shape, theirs, load):
    model = load(net("norm: BatchNorm(momentum = 0.3) >> a: Gain", input)).Net()
    reference = theirs(3, momentum=0.3, affine=False)
    for mode in (True, True, False):
        x = (2 + torch.randn(shape)).requires_grad_()
        expected = reference.train(mode)(x.flatten(0, -2) if "time" in input else x).view(shape)
        found = model.train(mode)(x)
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(
            *(torch.autograd.grad(y.sin().sum(), x) for y in (found, expected))
        )
        torch.testing.assert_close(model.norm.state_dict(), reference.state_dict())
    model.reset_parameters()
    assert not model.norm.running_mean.any()


def test_padding_is_left_out_of_the_statistics(load):
    source = net("norm: BatchNorm(mask = keep) >> Gain", "float[?t, 3] input keep: mask[?t]")
    model, reference = load(source).Net(), torch.nn.BatchNorm1d(3, affine=False)
    x, keep = torch.randn(4, 6, 3), torch.rand(4, 6) < 0.6
    found = model(x.where(keep[..., None], torch.nan), keep)
    torch.testing.assert_close(found[keep], reference(x[keep]))
    torch.testing.assert_close(model.norm.state_dict(), reference.state_dict())


def test_each_copy_has_buffers_of_its_own_and_a_checkpoint_is_certified(
    load, spec_file, tmp_path, capsys
):
    source = net("Repeat(2, BatchNorm) >> a: (Linear(4) >> BatchNorm)")
    model = load(source).Net()
    model(torch.randn(5, 8))
    means = [key for key in model.state_dict() if key.endswith("mean")]
    assert means == ["layers.0.running_mean", "layers.1.running_mean", "a.batch_norm.running_mean"]
    torch.save(model.state_dict(), tmp_path / "saved.pt")
    assert main(["certify", str(spec_file(source)), str(tmp_path / "saved.pt")]) == 0
    assert "provided that `BatchNorm` has running statistics" in capsys.readouterr().out
