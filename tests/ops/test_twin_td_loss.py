import math

import pytest
import torch

import rlfuse
from support import oracle
from support.accuracy import assert_accurate, assert_identical, run
from support.batches import flatten


def transitions(count, dtype=torch.float32, soft=True):
    """The values, then the other arguments."""
    rest = {
        "next_values": torch.randn(2, count).to(dtype),
        "rewards": torch.randn(count).to(dtype),
        "mask": torch.rand(count) > 0.2,
        "terminated": torch.rand(count) > 0.7,
        "gamma": 0.9,
    }
    if soft:
        rest |= {"next_logprobs": torch.randn(count).to(dtype), "alpha": torch.tensor(0.3)}
    return torch.randn(2, count).to(dtype), rest


def results(values, rest):
    return run(lambda x: flatten(rlfuse.twin_td_loss(x, **rest)), values)


def test_a_worked_example(backend):
    values = torch.tensor([[1.0, 2.0], [3.0, 0.0]], requires_grad=True)
    # The targets are 1 + 0.5 (4 + 0.5 * 2) = 3.5, and the reward alone, -1.
    out = rlfuse.twin_td_loss(
        values,
        torch.tensor([[6.0, 9.0], [4.0, 9.0]]),
        torch.tensor([1.0, -1.0]),
        gamma=0.5,
        terminated=torch.tensor([False, True]),
        next_logprobs=torch.tensor([-2.0, -2.0]),
        alpha=0.5,
    )
    out.loss.backward()
    assert out.loss.item() == (2.5**2 + 0.5**2 + 3**2 + 1**2) / 4
    assert values.grad.tolist() == [[-1.25, 1.5], [-0.25, 0.5]]
    assert {name: x.item() for name, x in out.metrics.items()} == {
        "live_tokens": 2,
        "live_sequences": 2,
        "mean_value": 1.5,
        "mean_target": 1.25,
        "td_error": 1.75,
    }


# One transition, a ragged vector, and several runs with a ragged last tile.
@pytest.mark.parametrize("count", [1, 37, 2309])
@pytest.mark.parametrize("soft", [False, True], ids=["td3", "sac"])
def test_agrees_with_float64(backend, dtype, count, soft):
    values, rest = transitions(count, dtype, soft)
    assert_accurate(
        lambda x: flatten(rlfuse.twin_td_loss(x, **rest)),
        lambda x: flatten(oracle.twin_td_loss(x, **rest)),
        values,
        scale=1.0 / count,
        ulps=16,
    )


def test_strides_and_the_types_of_flags_change_nothing(backend):
    values, rest = transitions(300)
    rest["rewards"] = torch.full((300,), 0.5)
    odd = {
        "next_values": rest["next_values"].T.contiguous().T,
        "rewards": torch.tensor(0.5).expand(300),
        "next_logprobs": rest["next_logprobs"].repeat_interleave(3)[::3],
        "mask": rest["mask"].long() << 40,
        "terminated": rest["terminated"] * 0.25,
        "alpha": 0.3,
    }
    assert_identical(results(values.T.contiguous().T, rest | odd), results(values, rest))


def test_only_the_values_get_a_gradient(backend):
    values, rest = transitions(9)
    constants = [rest[name] for name in ("next_values", "rewards", "next_logprobs", "alpha")]
    for x in (values, *constants):
        x.requires_grad_()
    rlfuse.twin_td_loss(values, **rest).loss.backward()
    assert values.grad.any()
    assert [x.grad for x in constants] == [None] * 4


@pytest.mark.parametrize("garbage", [math.nan, math.inf, -math.inf])
def test_a_terminal_state_has_no_future(backend, garbage):
    values, rest = transitions(40)
    dirty = {
        name: rest[name].masked_fill(rest["terminated"], garbage)
        for name in ("next_values", "next_logprobs")
    }
    assert_identical(results(values, rest | dirty), results(values, rest))


@pytest.mark.parametrize(
    ("name", "index"),
    [
        *((name, (critic, 3)) for name in ("values", "next_values") for critic in (0, 1)),
        ("rewards", 3),
        ("next_logprobs", 3),
    ],
)
def test_a_live_nan_reaches_the_loss(backend, name, index):
    values, rest = transitions(9)
    arguments = rest | {"values": values, "mask": None, "terminated": None}
    arguments[name][index] = math.nan
    assert rlfuse.twin_td_loss(**arguments).loss.isnan()


def test_a_negative_alpha_that_cannot_be_checked_gives_nan(backend, monkeypatch):
    monkeypatch.setattr("rlfuse.ops._inputs.on_host", lambda x: False)
    values, rest = transitions(9)
    assert rlfuse.twin_td_loss(values, **rest | {"alpha": torch.tensor(-1.0)}).loss.isnan()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"values": torch.zeros(5)}, ValueError, r"values must have shape \[2, B\].*got \[5\]"),
        ({"values": torch.zeros(5, 2)}, ValueError, r"values must have shape \[2, B\]"),
        ({"values": torch.zeros(2, 5).long()}, TypeError, "values must be float32"),
        ({"next_values": torch.zeros(5)}, ValueError, r"next_values must have shape \[2, 5\]"),
        ({"rewards": torch.zeros(5, 1)}, ValueError, r"rewards must have shape \[5\]"),
        ({"rewards": torch.zeros(5, device="meta")}, ValueError, "rewards must be on cpu"),
        ({"terminated": torch.zeros(4)}, ValueError, r"terminated must have shape \[5\]"),
        ({"mask": torch.zeros(2, 5)}, ValueError, r"mask must have shape \[5\]"),
        ({"alpha": None}, ValueError, "alpha must be given with next_logprobs"),
        ({"next_logprobs": None}, ValueError, "next_logprobs must be given with alpha"),
        ({"alpha": -0.1}, ValueError, "alpha must be at least 0"),
        ({"alpha": torch.tensor(-0.1)}, ValueError, "alpha must be at least 0"),
        ({"alpha": torch.ones(5)}, ValueError, "alpha must be a number or a real 0-d tensor"),
        ({"gamma": 1.5}, ValueError, "gamma must be at most 1"),
        ({"denominator": torch.tensor(-1)}, ValueError, "denominator must be at least 0"),
    ],
)
def test_bad_input(change, error, message):
    values, rest = transitions(5)
    with pytest.raises(error, match=message):
        rlfuse.twin_td_loss(**{"values": values} | rest | change)
