import inspect

import pytest
import torch
from liger_kernel.chunked_loss import LigerFusedLinearGRPOLoss as Original

import rlfuse
from rlfuse.integrations.liger import LigerFusedLinearGRPOLoss
from support.host_batches import assert_same, assert_sampled, grid, poisoned, token_batch

CLIPPED = ["grpo", "bnpo", "dr_grpo", "dapo", "luspo"]
KINDS = [
    *grid(loss_type=CLIPPED, importance_sampling_level=["token", "sequence"]),
    *grid(loss_type=["dapo"], importance_sampling_level=["token", "sequence"], delta=[1.1, 1.6]),
    *grid(loss_type=["cispo"], epsilon_high=[0.2, 1.5]),
    {"loss_type": "sapo", "sapo_temperature_pos": 0.7, "sapo_temperature_neg": 1.6},
    {"loss_type": "vespo", "vespo_k_pos": 0.5, "vespo_lambda_neg": 0.7},
]
PENALTIES = [{"beta": 0.0}, *grid(beta=[0.3], use_bias_correction_kl=[False, True])]


def make_inputs(padded=True, vocabulary=37):
    b, generator = token_batch(), torch.Generator().manual_seed(1)
    shapes = {"_input": (8, 9, 16), "lin_weight": (vocabulary, 16), "bias": (vocabulary,)}
    inputs = {name: 0.5 * torch.randn(s, generator=generator) for name, s in shapes.items()}
    targets = torch.randint(vocabulary, (8, 9), generator=generator)
    hidden, weight, bias = inputs.values()
    logprobs = rlfuse.linear_logprobs(hidden, weight, targets, bias=bias, temperature=0.8).logprobs
    return inputs | {
        "selected_token_ids": targets,
        "attention_mask": (b.mask | (not padded)).float(),
        "advantages": b.row_advantages[:, 0],
        "old_per_token_logps": logprobs + b.old - b.logprobs,
        "ref_per_token_logps": logprobs + b.other - b.logprobs,
    }


def run(cls, options, inputs):
    leaves = {x: inputs[x].clone().requires_grad_() for x in ("_input", "lin_weight", "bias")}
    module = cls(compiled=False, temperature=0.8, max_completion_length=11, **options)
    loss, metrics = module(**inputs | leaves)
    assert isinstance(metrics, tuple)
    return loss, metrics, torch.autograd.grad(loss * 3, list(leaves.values()))


def assert_agrees(options, inputs):
    assert_same(
        *(run(cls, options, inputs) for cls in (LigerFusedLinearGRPOLoss, Original)), options
    )


def test_a_subclass_acts_as_the_same_subclass_of_ligers():
    def subclass(base):
        class Scheduled(base):
            def forward(self, advantages, **inputs):
                self.beta, self.epsilon_high, self.loss_type = 0.3 * self.chunk_size, 0.05, "bnpo"
                return super().forward(advantages=-advantages, **inputs)

        return Scheduled

    classes = LigerFusedLinearGRPOLoss, Original
    assert_same(*(run(subclass(cls), {}, make_inputs()) for cls in classes))
    assert vars(Original()).items() <= vars(LigerFusedLinearGRPOLoss()).items()
    # Any other method of Liger's would be one that a subclass could override in vain.
    assert {name for name, x in vars(Original).items() if callable(x)} == {"__init__", "forward"}


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_loss_metrics_and_gradients_agree(kind):
    inputs, weights = make_inputs(padded=kind["loss_type"] != "luspo"), token_batch().weights
    ratios = [None, weights[:, 0], torch.where(inputs["attention_mask"] != 0, weights, 1)]
    olds = [None, inputs["old_per_token_logps"]]
    for penalty in PENALTIES:
        for case in grid(old_per_token_logps=olds, vllm_is_ratio=ratios):
            assert_agrees(kind | penalty, inputs | case)


@pytest.mark.parametrize("count", [70, torch.tensor(70)])
def test_num_items_in_batch(count):
    assert_agrees({}, make_inputs() | {"num_items_in_batch": count})


@pytest.mark.parametrize("count", [None, 70])
def test_tokens_are_counted_over_ranks(monkeypatch, count):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda x, op=None: x.add_(17))
    assert_agrees({}, make_inputs() | {"num_items_in_batch": count})


def test_reference_from_hidden_states():
    inputs = make_inputs()
    reference = {"ref_input": inputs["_input"] * 0.9, "ref_weight": inputs["lin_weight"]}
    reference |= {"ref_bias": -inputs["bias"], "ref_per_token_logps": None}
    assert_agrees({"beta": 0.5}, inputs | reference)
    assert_agrees({"beta": 0.5, "use_ref_model": False}, inputs)


@pytest.mark.parametrize("method", ["__init__", "forward"])
def test_same_arguments(method):
    ours, theirs = (
        [(p.name, p.default) for p in inspect.signature(getattr(cls, method)).parameters.values()]
        for cls in (LigerFusedLinearGRPOLoss, Original)
    )
    assert ours == theirs + [("sample_below", None)] * (method == "__init__")


@pytest.mark.parametrize("level", ["token", "sequence"])
def test_sample_below_changes_only_the_gradient(level):
    inputs = make_inputs(vocabulary=256)
    options = {"importance_sampling_level": level, "use_bias_correction_kl": True}
    exact = run(Original, options, inputs)

    def draw():
        ours = run(LigerFusedLinearGRPOLoss, options | {"sample_below": 0.25}, inputs)
        assert_same(ours[:2], exact[:2])
        return ours[2]

    assert_sampled(draw, exact[2])


@pytest.mark.parametrize("loss_type", ["dapo", "luspo", "vespo"])
def test_padding_is_not_used(loss_type):
    inputs = make_inputs() | {"vllm_is_ratio": token_batch().weights}
    names = "old_per_token_logps", "ref_per_token_logps", "vllm_is_ratio"
    dirty = inputs | {name: poisoned(inputs[name], inputs["attention_mask"]) for name in names}
    options = {"loss_type": loss_type}
    assert_same(*(run(LigerFusedLinearGRPOLoss, options, x) for x in (dirty, inputs)))
    assert run(Original, options, dirty)[0].isnan()


def test_padded_luspo_agrees_where_liger_leaves_padding_out():
    options = {"loss_type": "luspo", "importance_sampling_level": "sequence", "beta": 0.0}
    assert_agrees(options, make_inputs())


def test_chunk_size_is_reported_as_unused():
    with pytest.warns(UserWarning, match="chunk_size=4 is unused"):
        LigerFusedLinearGRPOLoss(chunk_size=4)


@pytest.mark.parametrize(
    ("options", "inputs", "message"),
    [
        ({"loss_type": "ppo"}, {}, "loss_type must be one of"),
        ({"loss_type": "dr_grpo"}, {}, "max_completion_length"),
        ({"loss_type": "sapo", "importance_sampling_level": "sequence"}, {}, "must be 'token'"),
        ({"sample_below": 2}, {}, "sample_below must be at most 1"),
        ({"delta": 0}, {}, "delta must be above 0"),
        ({}, {"ref_per_token_logps": None}, "use_ref_model needs"),
        ({}, {"vllm_is_ratio": torch.ones(3)}, "vllm_is_ratio must be"),
        ({}, {"advantages": torch.ones(8, 9)}, r"advantages \[B\]"),
    ],
)
def test_bad_input(options, inputs, message):
    with pytest.raises(ValueError, match=message):
        LigerFusedLinearGRPOLoss(**options)(**make_inputs() | inputs)
