"""Nothing broadcasts unless the spec says so, and then only along axes that match by name."""

import pytest
import torch

from support import check, errors


def spec(small, large, body="Gain >> Identity * Broadcast(a)"):
    return f"input x: {large} input a: {small} model Net = {body}"


@pytest.mark.parametrize(
    ("small", "large", "index"),
    [
        ("float[4]", "float[4, 4]", (slice(None), None)),
        ("float[4]", "float[4, 4, 4]", (slice(None), None, None)),
        ("float[4, 4]", "float[4, 4, 4]", (slice(None), None)),
        ("float[4, 1]", "float[4, 4]", ()),
        ("float[1]", "float[4, 4]", (..., None)),
        ("float[4]", "image[4, 4, 4]", (..., None, None)),
        ("float[1]", "image[4, 4]", (..., None)),
        ("image[1, 4, 4]", "image[4, 4, 4]", ()),
    ],
)
def test_each_axis_goes_to_its_place_though_all_are_equally_long(small, large, index, load):
    source = spec(small, large)
    x, a = (torch.randn(4, *tensor.axes) for _, tensor in check(source).model.inputs)
    torch.testing.assert_close(load(source).Net()(x, a), x * a[index])


def test_one_head_serves_all_and_a_vector_joins_each_token(load):
    x, a = torch.randn(2, 2, 4), torch.randn(2, 2, 2)
    body = "Gain >> Heads(2) >> Identity + Broadcast(a >> Heads(1)) >> MergeHeads"
    found = load(spec("float[?t, 2]", "float[?t, 4]", body)).Net()(x, a)
    torch.testing.assert_close(found, x + a.repeat(1, 1, 2))
    body = "(Embed(3, 1), Broadcast(a)) >> Concat >> Slice(1, 3)"
    found = load(spec("float[2]", "index[?t]", body)).Net()(torch.zeros(2, 5).long(), a[0])
    torch.testing.assert_close(found, a[0, :, None].expand(2, 5, 2))


@pytest.mark.parametrize(
    ("small", "large", "body"),
    [
        ("float[4]", "float[4, 4]", "Gain + a"),
        ("float[1]", "float[4]", "Gain * a"),
        ("float[?s, 4]", "float[?t, 4]", "Gain + Broadcast(a)"),
        ("float[3]", "float[?t, 4]", "Gain + Broadcast(a)"),
        ("float[4, 4]", "image[4, 4]", "Gain + Broadcast(a)"),
        ("float[4, 4]", "float[4]", "Gain + Broadcast(a)"),
    ],
)
def test_any_other_mismatch_is_an_error(small, large, body):
    assert errors(spec(small, large, body))[0].code == "shape"


def test_numbers_are_added_on_either_side(load):
    x = torch.randn(2, 4)
    found = load(spec("float[4]", "float[4]", "(1 - Gain + 0.5 - a) * (a - 2)")).Net()(x, 2 * x)
    torch.testing.assert_close(found, (1.5 - 3 * x) * (2 * x - 2))


def test_lending_a_shape_does_not_change_the_plan():
    """A gate on a branch leaves its last matrix to start small, as it does without one."""
    stack = "Repeat(8, Identity + (RMSNorm >> out: Linear(4) >> {}))"
    plain, gated = (
        check(spec("float[4]", "float[?t, 4]", f"Identity + Broadcast(a) >> {stack.format(end)}"))
        for end in ("Identity", "Identity * Broadcast(a)")
    )
    assert [w.start for w in gated.weights] == [w.start for w in plain.weights] != [1] * 8


def test_a_gain_above_1_is_planned_where_it_starts():
    first, gain = check("input x: float[4] model Net = Linear(4) >> Gain(init = 10)").weights
    assert (gain.start, gain.scale, first.scale) == (10, 0.5, 0.05)
