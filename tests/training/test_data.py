"""Text, tokens, pictures, arrays and loaders, as batches."""

import itertools
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, WeightedRandomSampler

import modspec
from modspec import UsageError
from modspec.commands.cli import main
from modspec.files import SpecFile
from modspec.training.data import text, tokens
from modspec.training.data.batches import Order
from modspec.training.data.own_code import Objects
from modspec.training.sizes import Task
from support import EXAMPLES, assert_identical, net

SPECS = {
    "bigram": net("a: Embed(vocab, 8) >> b: Linear(vocab)", "index[?time]", "param vocab = 2"),
    "line": net("Linear(2)", "float[1]"),
    "causal": net("Embed(9, 8) >> Conv1d(9, 2, causal = true)", "index[?time]"),
    "pair": "input a: float[2]\ninput b: index[]\n"
    "model Net = Linear(8) + (b >> Embed(3, 8)) >> (Linear(1), Linear(3))",
}


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, source in SPECS.items():
        Path(f"{name}.mod").write_text(source)


def read(spec, source, most=1024):
    task = Task(SpecFile(Path(f"{spec}.mod")))
    task.sizes([{}], data := task.read(source, most, {}))
    return data


def some(data, count, **order):
    return list(itertools.islice(data.batches(Order(**{"size": 4} | order)), count))


def test_each_pass_has_every_row_once_however_it_is_split():
    whole = list(itertools.islice(Order(4, seed=3).rows(10), 10))
    passes = torch.cat(whole).view(4, 10)
    assert_identical(passes.sort().values, torch.arange(10).expand(4, 10))
    assert not passes[0].equal(passes[1])
    for first in range(10):
        assert_identical(next(Order(4, 3, first, rank=1, ranks=3).rows(10)), whole[first][1::3])


def test_text_is_the_same_in_any_pieces_and_its_end_is_held_out(monkeypatch):
    Path("a.txt").write_text(content := "é 𝄞b\n" * 36 + "cd" * 10, encoding="utf-8")
    monkeypatch.setattr(text, "_PIECE", 7)
    data = read("bigram", modspec.Text("a.txt", context=4))
    assert data.encoding.alphabet == "".join(sorted(set(content)))
    for batches, part in ((some(data, 50), content[:180]), (data.held_out, content[180:])):
        for (inputs,), (targets,) in batches:
            assert_identical(inputs[:, 1:], targets[:, :-1])
            for row in torch.cat([inputs, targets[:, -1:]], 1):
                assert "".join(data.encoding.alphabet[token] for token in row) in part


def test_a_run_keeps_its_alphabet_and_writes_text(capsys):
    Path("a.txt").write_text("abcd" * 100)
    Path("b.txt").write_text("bcd" * 100)
    Path("c.txt").write_text("abx" * 100)
    run = modspec.train("bigram.mod", modspec.Text("a.txt", 4), "run", steps=60)
    assert "abcdabcd" in run.result["sample"]
    assert main(["predict", "run", "--prompt", "b", "--length", "9", "--temperature", "0"]) == 0
    assert capsys.readouterr().out == "bcdabcdabc\n"
    later = modspec.train("bigram.mod", modspec.Text("b.txt"), start="run", steps=1)
    assert later.encoding == run.encoding
    with pytest.raises(UsageError, match="not trained with 'x'"):
        modspec.train("bigram.mod", modspec.Text("c.txt"), start="run")


def test_a_text_model_that_looks_ahead_is_named(capsys):
    Path("a.txt").write_text("abcd" * 100)
    Path("a.mod").write_text(net("Embed(4, 8) >> Conv1d(4, 3, padding = 1)", "index[?time]"))
    modspec.train("a.mod", modspec.Text("a.txt", 4), steps=1)
    assert "`Conv1d` on line 3 looks ahead" in capsys.readouterr().err


def test_every_form_of_token_file_gives_the_same_batches(monkeypatch):
    monkeypatch.setattr(tokens, "_CHUNK", 64)
    numbers, header = np.arange(500), np.zeros(256, "i4")
    numbers.astype("u2").tofile("plain.bin")
    numbers.astype("u4").tofile("wide.bin")
    np.save("array.npy", numbers)
    header[0] = 20240520
    Path("headed.bin").write_bytes(header.tobytes() + Path("plain.bin").read_bytes())
    found = [
        read("bigram", modspec.Tokens(name, 8, dtype="uint32" if name == "wide.bin" else "uint16"))
        for name in ("plain.bin", "wide.bin", "array.npy", "headed.bin")
    ]
    for data in found:
        assert data.params == {"vocab": 500}
        assert_identical(some(data, 3), some(found[0], 3))
    (inputs,), (targets,) = some(found[0], 1, size=5000)[0]
    assert_identical(targets, inputs + 1)
    assert (inputs.min(), targets.max(), found[0].held_out[0].inputs[0].min()) == (0, 449, 450)

    Path("plain.bin").rename("train.bin")
    np.full(20, 700, "u2").tofile("val.bin")
    assert read("bigram", modspec.Tokens(".", 8)).held_out[0].inputs[0].unique() == 700


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (np.arange(999, dtype="u4").tobytes(), "wider than 16 bits"),
        (b"Some plain text.\n" * 100, "is text"),
        (bytes(2001), "cut short"),
        (b"", "has 0 tokens"),
    ],
    ids=["wide", "text", "odd", "empty"],
)
def test_a_file_that_is_not_tokens_is_refused(content, message):
    Path("a.bin").write_bytes(content)
    with pytest.raises(UsageError, match=message):
        read("bigram", modspec.Tokens("a.bin"))


def write_pictures(folder, count):
    for name, low in (("dark", 0), ("light", 160)):
        (folder / name).mkdir(parents=True)
        for number in range(count):
            pixels = np.random.default_rng(number).integers(low, low + 90, (8, 8), np.uint8)
            Image.fromarray(pixels).save(folder / name / f"{number}.png")


def test_pictures_are_standardised_and_classified_in_any_mode(capsys):
    write_pictures(Path("pictures"), 20)
    Path("pictures/dark/._0.png").write_bytes(b"a Mac's leavings")
    spec, sizes = EXAMPLES / "vit.mod", {"width": 16, "depth": 1}
    run = modspec.train(spec, modspec.Images("pictures"), "run", params=sizes, steps=30)
    assert (run.result["accuracy"], run.result["params"]["classes"]) == (1, "2")
    assert (*run.encoding.mean, *run.encoding.deviation) == pytest.approx((124, 84), abs=10)

    Path("new").mkdir()
    Image.new("RGB", (30, 20), (200, 200, 200)).save("new/a.JPG")
    Image.fromarray(np.full((8, 8), 40 * 256, np.uint16)).save("new/b.png")
    Image.new("RGBA", (8, 8), (0, 0, 0, 0)).save("new/c.png")
    assert modspec.load_run("run").predict("new") == ["light", "dark", "light"]
    assert main(["predict", "run", "--images", "new/b.png"]) == 0
    assert capsys.readouterr().out == "picture,class\nnew/b.png,dark\n"

    Path("pictures/light/7.png").write_bytes(Path("pictures/light/7.png").read_bytes()[:60])
    with pytest.raises(UsageError, match=r"cannot read the picture .*7\.png"):
        modspec.train(spec, modspec.Images("pictures"))


def test_a_folder_of_held_out_pictures_is_used():
    write_pictures(Path("pictures/train"), 3)
    write_pictures(Path("pictures/val"), 2)
    data = read(EXAMPLES / "resnet", modspec.Images("pictures", size=4))
    assert data.held_out[0].inputs[0].shape == (4, 1, 4, 4)
    assert data.encoding.classes == ("dark", "light")


def test_several_inputs_and_outputs_in_every_form():
    a, b = torch.randn(60, 2), torch.randint(3, (60,))
    y, z = a.sum(1), b.where(a[:, 0] > -1, -100)
    np.savez("data.npz", b=b, a=a, targets_10=z, targets_2=y)
    forms = [((a, b), (y, z)), TensorDataset(a, b, y, z), ({"b": b, "a": a}, [y, z])]
    runs = [modspec.train("pair.mod", x, steps=5) for x in (*forms, modspec.Arrays("data.npz"))]
    assert len({run.loss for run in runs}) == 1

    held_out = (a[:9], b[:9]), (y[:9], z[:9])
    run = modspec.train("pair.mod", forms[0], held_out=held_out, steps=5, batch_size=1)
    first, second = run.predict(a[:9], b[:9])
    expected = F.mse_loss(first[:, 0], y[:9]) + F.cross_entropy(second, z[:9])
    assert run.loss == pytest.approx(expected.item())

    def loss(outputs, targets):
        return F.l1_loss(outputs[0][:, 0], targets)

    own = modspec.train("pair.mod", ((a, b), y), held_out=((a, b), y), loss=loss, steps=60)
    assert own.loss == pytest.approx(loss(own.predict(a, b), y).item(), rel=1e-4)
    assert own.loss < 0.2
    for command in ("sweep", "probe"):
        assert main([command, "pair.mod", "--arrays", "data.npz", "--steps", "2"]) == 0


class Jittered(torch.utils.data.Dataset):
    """An example is its row, and noise from each generator that an augmentation might use."""

    def __len__(self):
        return 50

    def __getitem__(self, row):
        noise = (random.random() + np.random.rand() + torch.rand(1)) / 4
        return row + noise, row % 2


class Stream(IterableDataset):
    def __iter__(self):
        return map(Jittered().__getitem__, random.sample(range(45), 45))


LOADERS = {
    "dataset": lambda: Objects(Jittered()),
    "shuffled": lambda: Objects(DataLoader(Jittered(), 4, shuffle=True)),
    "workers": lambda: Objects(DataLoader(Jittered(), 4, shuffle=True, num_workers=1)),
    "weighted": lambda: Objects(
        DataLoader(
            Jittered(), 4, sampler=WeightedRandomSampler([1] * 50, 40, generator=torch.Generator())
        )
    ),
    "stream": lambda: Objects(Stream(), [(torch.tensor([49.0]), 1)]),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_a_loader_resumes_splits_and_keeps_clear_of_what_is_held_out(kind):
    data = read("line", LOADERS[kind]())
    whole = some(data, 30)
    assert_identical(some(read("line", LOADERS[kind]()), 13, first=17), whole[17:])
    (second,) = some(data, 1, rank=1, ranks=2)
    assert_identical(second.inputs[0].floor(), whole[0].inputs[0][1::2].floor())
    rows, held_out = (
        torch.cat([x.inputs[0] for x in each]).long() for each in (whole, data.held_out)
    )
    assert len(rows.unique()) > 35
    assert not torch.isin(held_out, rows).any()


def test_labels_as_transformers_has_them_are_shifted():
    row = {"input_ids": [5, 6, 7, 0], "attention_mask": [1, 1, 1, 0]}
    for labels, expected in {
        None: [6, 7, -100, -100],
        (-100, -100, 7, -100): [-100, 7, -100, -100],
        (6, 7, 8, -100): [6, 7, 8, -100],
    }.items():
        rows = [row | ({"labels": list(labels)} if labels else {})] * 10
        assert some(read("causal", Objects(rows)), 1)[0].targets[0][0].tolist() == expected
    with pytest.raises(UsageError, match="pads on the left"):
        read("causal", Objects([row | {"attention_mask": [0, 1, 1, 1]}] * 10))


def test_a_bad_example_that_only_training_reaches_is_named():
    def draw(size, generator, held_out):
        return torch.ones(size, 1), torch.full((size,), 7 if size == 3 else 0)

    with pytest.raises(UsageError, match="at step 1, the data's targets run from 7 to 7"):
        modspec.train("line.mod", draw, batch_size=3)


def test_data_far_from_size_1_is_named(capsys):
    modspec.train("line.mod", (torch.full((20, 1), 255.0), torch.full((20, 2), 1e-3)), steps=1)
    said = capsys.readouterr().err
    assert "input `x` is 255" in said
    assert "targets is 0.001" in said


def test_a_dataset_is_named_on_the_command_line(monkeypatch):
    monkeypatch.syspath_prepend(".")
    Path("my_rows.py").write_text(
        "import torch\nrows = [(torch.ones(1), 1)] * 20\n"
        "def pair():\n    return torch.utils.data.DataLoader(rows, 5), rows[:3]\n"
    )
    for name, expected in (("rows", (32, 2)), ("pair", (5, 3))):
        arguments = f"train line.mod --dataset my_rows.py:{name} --steps 2 -o {name}"
        assert main(arguments.split()) == 0
        result = modspec.load_run(name).result
        assert (result["batch_size"], result["held_out_examples"]) == expected
