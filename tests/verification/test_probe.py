"""`modspec probe` finds what is declared wrongly, and what drifts with scale."""

import json

import pytest

from modspec.commands.cli import main
from support import EXAMPLES, SPECS, net

WIDTHS = "--vary=width=64,128,256"


@pytest.fixture
def probed(tmp_path, capsys):
    def probe(spec, *options):
        status = main(["probe", str(spec), "--json", "-o", str(tmp_path / "p.png"), *options])
        found = json.loads(capsys.readouterr().out)
        assert status == bool(found["faults"])
        assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")
        return found

    return probe


def with_middle(part, declared):
    before = f"param width = 64\nmodule Part = {part}"
    body = f"first: Linear(width)\n>> middle: Part({declared})\n>> RMSNorm >> last: Linear(4)"
    return net(body, before=before)


@pytest.mark.parametrize("varied", ["width=32,64,256", "depth=1,8"])
def test_the_example_gpt_passes(varied, probed):
    fixed = "depth=2" if "width" in varied else "width=32"
    assert probed(EXAMPLES / "gpt.mod", "--vary", varied, "-D", fixed)["faults"] == []


@pytest.mark.parametrize(
    ("part", "declared", "words"),
    [
        ("10 * Linear(width)", "sensitivity = 1", "against 1 in the check"),
        ("Linear(width) >> ReLU", "sensitivity = 50", "is only"),
        ("Linear(width) * (width / 100)", "sensitivity = 1", "grows as width^"),
    ],
)
def test_a_wrong_declaration_is_the_first_fault(part, declared, words, probed, spec_file):
    first, *_ = probed(spec_file(with_middle(part, declared)), WIDTHS)["faults"]
    assert first.startswith("line 5: the sensitivity of `middle")
    assert words in first


def test_readings_match_the_check_where_it_is_exact(probed, spec_file):
    found = probed(
        spec_file(with_middle("2 * Linear(width)", "sensitivity = 2")), "--steps=1", WIDTHS
    )
    readings = {(each["part"], each["quantity"]): each for each in found["readings"]}
    assert found["faults"] == []
    assert found["sizes"] == ["width=64", "width=128", "width=256"]
    assert readings["middle, line 5", "sensitivity"]["measured"] == pytest.approx([2] * 3, rel=0.1)
    assert readings["first", "size"]["measured"] == pytest.approx([1] * 3, rel=0.1)
    assert readings["last.weight", "movement"]["predicted"] == pytest.approx([1 / 3] * 3)
    assert readings["last.weight", "movement"]["measured"] == pytest.approx([1 / 3] * 3, rel=0.2)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("dead", "is absent"),
        ("growing_output", "untrained size of `the output` grows as width^0.5"),
        ("halving", "fades as depth^-"),
        ("softmax", "fades as width^-"),
        ("vanishing", "fades as depth^-"),
    ],
)
def test_each_drifting_spec_is_caught_without_options(name, words, probed):
    assert any(words in fault for fault in probed(SPECS / "drifting" / f"{name}.mod")["faults"])


def test_width_and_depth_are_each_varied_and_the_users_params_are_not(probed):
    found = probed(SPECS / "resmlp.mod", "--seeds=1", "--steps=1")
    assert {label.partition("=")[0] for label in found["sizes"]} == {"width", "depth"}
    found = probed(SPECS / "resmlp.mod", "--seeds=1", "--steps=1", "-Dwidth=8")
    assert {label.partition("=")[0] for label in found["sizes"]} == {"depth"}


def test_exponents_are_fitted_for_each_param_of_a_grid(probed, spec_file):
    source = net("a * Linear(8) / b ** 0.5", before="param a = 1 param b = 1")
    found = probed(spec_file(source), "--vary=a=64,128,256", "--vary=b=1,4")
    fits = found["readings"][0]["exponents"]
    assert [fits[name]["exponent"] for name in "ab"] == pytest.approx([1, -0.5], abs=1e-5)


def test_a_u_net_holds_over_its_levels(probed):
    found = probed(EXAMPLES / "unet.mod", "--vary=levels=1,2,4", "-Dwidth=16")
    (middle,) = (
        r for r in found["readings"] if r["quantity"] == "movement" and "middle" in r["part"]
    )
    assert found["faults"] == []
    assert max(middle["measured"]) < 4 * min(middle["measured"])


def test_the_table_and_real_data(tmp_path, capsys):
    (text := tmp_path / "text.txt").write_text("to be, or not to be\n" * 20)
    options = ["--text", str(text), "-Dwidth=32", "-Ddepth=1", "-o", str(tmp_path / "p.png")]
    assert main(["probe", str(EXAMPLES / "gpt.mod"), *options]) == 0
    printed = capsys.readouterr().out
    assert "blocks.0.mlp.down" in printed
    assert "no faults" in printed


def test_a_weight_that_rests_on_its_bound_is_not_taken_for_stuck(probed, spec_file):
    found = probed(spec_file(net("Gain(bound = 1)")), "--steps=1")
    (gain,) = (
        r for r in found["readings"] if (r["quantity"], r["part"]) == ("movement", "gain.weight")
    )
    assert gain["measured"] == pytest.approx([1], rel=0.01)
