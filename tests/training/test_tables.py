"""Tables, as programs and spreadsheets save them."""

import csv
import datetime
import io
import random
from pathlib import Path

import polars as pl
import pytest
import torch

import modspec
from modspec import UsageError
from modspec.commands.cli import main
from modspec.files import SpecFile
from modspec.training.data.batches import Order
from modspec.training.sizes import Task
from support import EXAMPLES, net

MLP = EXAMPLES / "mlp.mod"
CITIES = {"Bergen": 0, "NA": 30_000, "São Paulo, SP": -20_000}


def houses(count=60):
    chance = random.Random(0)
    for number in range(count):
        area, city = round(chance.uniform(500, 3000), 2), chance.choice(list(CITIES))
        sold = datetime.date(2020, 1, 1) + datetime.timedelta(number)
        yield {"area": area, "city": city, "sold": sold, "price": 100 * area + CITIES[city] + 0.5}


def as_csv(rows, separator=",", number=str, **options):
    writer = csv.writer(text := io.StringIO(), delimiter=separator, lineterminator="\n", **options)
    writer.writerow((rows := list(rows))[0])
    writer.writerows([number(x) if isinstance(x, float) else x for x in r.values()] for r in rows)
    return text.getvalue()


def german(number):
    return f"{number:,}".translate(str.maketrans(",.", ".,"))


CLEAN = as_csv(houses())


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(text, target="price", spec=MLP, **options):
    if isinstance(text, str):
        Path("table.csv").write_bytes(text.encode())
    source = modspec.Table("table.csv" if isinstance(text, str) else text, target, **options)
    task = Task(SpecFile(spec))
    task.sizes([{}], data := task.read(source, 1024, {}))
    return data


def test_training_rows_are_standardised_and_categories_spread():
    data = read(CLEAN)
    (x,), (y,) = next(data.batches(Order(54)))
    numbers = torch.cat([x[:, :2], y], 1)
    torch.testing.assert_close(numbers.mean(0), torch.zeros(3), atol=1e-5, rtol=0)
    torch.testing.assert_close(numbers.std(0, correction=0), torch.ones(3))
    (area, city, _), (price,) = data.encoding.features, data.encoding.targets
    extra = x[:, 2:] @ torch.tensor([float(CITIES[name]) for name in city.categories])
    expected = 100 * (x[:, 0] * area.deviation + area.mean) + extra
    torch.testing.assert_close(y[:, 0] * price.deviation + price.mean, expected, atol=1, rtol=0)
    assert data.params == {"features": 5, "outputs": 1}


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r").replace("price", "PRICE").replace("-0", "/0"),
        as_csv(houses(), "\t"),
        as_csv(houses(), quoting=csv.QUOTE_ALL),
        as_csv(houses(), number=lambda x: f"${x:,}"),
        as_csv(houses(), ";", lambda x: str(x).replace(".", ",")),
        "Häuser, 2020;;;\nprice\n;;;\n" + as_csv(houses(), ";", german).replace("\n", "\n;;;\n", 5),
        "sep=;\n" + as_csv(houses(), ";", lambda x: f" {german(x)} €") + "\n\n",
        as_csv({"": n} | row | {" ": ""} for n, row in enumerate(houses())),
    ],
    ids=range(9),
)
def test_a_table_as_people_save_it_is_the_clean_one(text):
    assert read(text).fingerprint == read(CLEAN).fingerprint


def test_parquet_and_data_frames_are_the_same_table():
    frame = pl.DataFrame(houses()).with_columns(pl.col("city").cast(pl.Categorical))
    frame.write_parquet("table.parquet")
    assert read(Path("table.parquet")).fingerprint == read(frame).fingerprint
    assert read(frame).fingerprint == read(CLEAN).fingerprint


def test_a_saved_run_predicts_in_the_tables_own_terms(capsys):
    Path("houses.csv").write_text(as_csv(houses(300)), "utf-8")
    Path("new.csv").write_text("sold;city;area\n2020-05-01;NA;1000,5\n2020-05-01;Bergen;2500,5")
    command = ["train", str(MLP), "--table", "houses.csv", "--target", "price", "--steps", "150"]
    assert main([*command, "-o", "run"]) == 0
    assert modspec.load_run("run").result["rms_error"] < 3000
    capsys.readouterr()
    assert main(["predict", "run", "--table", "new.csv"]) == 0
    name, *prices = capsys.readouterr().out.split()
    assert (name, *map(float, prices)) == pytest.approx(("price", 130_050, 250_050), abs=6000)

    run = modspec.train(MLP, modspec.Table("houses.csv", "city", ignore="sold"), steps=150)
    assert run.predict({"area": [1000, 1000], "price": [1e5, 1.3e5]}) == ["Bergen", "NA"]


def test_whole_numbers_are_classes_only_if_few_and_to_a_model_with_several_outputs(spec_file):
    text = "x,y\n" + "".join(f"{n},{[10, 2, 5][n % 3]}.0\n" for n in range(20))
    (column,) = read(text, "y").encoding.targets
    assert column.categories == ("2", "5", "10")
    prices = "x,y\n" + "".join(f"{n},{1000 * n}\n" for n in range(30))
    assert read(prices, "y").encoding.targets[0].categories is None
    assert read(prices, "y", categorical="y").params["outputs"] == 30
    one = spec_file(net("Linear(1)", "float[inputs]", "param inputs = 7"))
    assert read(text, "y", one).encoding.targets[0].categories is None


def test_a_missing_feature_is_the_mean_and_is_noted():
    data = read("x,y\n" + "".join(f"{'N/A' if n % 2 else n},0.5\n" for n in range(20)), "y")
    assert "`x`" in data.notes[0]
    assert (next(data.batches(Order(18))).inputs[0] == 0).sum() >= 8


def changed(row, column, value):
    return as_csv(x | {column: value} if n == row - 2 else x for n, x in enumerate(houses()))


def test_two_spellings_of_a_category_are_noted():
    assert "both 'BERGEN' and 'Bergen'" in read(changed(4, "city", "BERGEN")).notes[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("price", "prices"), "did you mean `prices`"),
        (CLEAN + "9,Total,,9\n", "row 62: `city` has 'Total'; remove"),
        (CLEAN.replace("sold", "area"), "two columns called `area`"),
        (changed(7, "area", "12O0"), "row 7: `area` has '12O0', in a column of numbers"),
        (changed(9, "price", ""), "row 9: `price` is empty"),
        (changed(3, "area", "inf"), "row 3: `area` has 'inf'"),
        (CLEAN + "1,Bergen\n", "row 62: it has 2 cells, and the header 4"),
        (CLEAN + "1,Bergen,2020-01-01,2,5\n", "row 62: it has 5 cells"),
        (as_csv(x | {"id": f"h{n}"} for n, x in enumerate(houses())), "`id` has 60 different"),
        ("x;price\n" + "1,234;1\n2,500;3\n" * 9, "row 2: `x` has '1,234', .* --decimal"),
        (as_csv(houses(5)), "has 5 examples"),
        ("", "no column `price`"),
    ],
    ids=range(12),
)
def test_a_bad_table_is_explained(text, message):
    with pytest.raises(UsageError, match=message):
        read(text)


def test_a_model_of_another_width_is_told_the_tables(spec_file):
    with pytest.raises(UsageError, match=r"5 features \(area: 1, city: 3, sold: 1\)"):
        read(CLEAN, spec=spec_file(net("Linear(1)", "float[3]")))
