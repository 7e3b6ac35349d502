"""The example specs on the tasks that they are there for."""

import re
import sys

import pytest

import train_digits
import train_seq2seq
from support import EXAMPLES


def printed_figure(script, arguments, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["script", *arguments])
    script.main()
    return float(re.search(r": ([\d.]+)", capsys.readouterr().out)[1])


@pytest.mark.parametrize("model", ["ResNet", "ViT"])
def test_digits_are_classified(model, monkeypatch, capsys):
    assert printed_figure(train_digits, [model], monkeypatch, capsys) > 97


def test_digits_are_denoised(monkeypatch, capsys):
    assert printed_figure(train_digits, ["UNet"], monkeypatch, capsys) < 0.17


def test_padded_sequences_are_reversed(monkeypatch, capsys):
    assert printed_figure(train_seq2seq, [], monkeypatch, capsys) > 97


@pytest.mark.parametrize("spec", sorted(EXAMPLES.glob("*.mod")), ids=lambda spec: spec.name)
def test_example_specs_are_short(spec):
    assert len(spec.read_text(encoding="utf-8").splitlines()) <= 45
