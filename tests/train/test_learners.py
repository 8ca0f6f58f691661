"""Several learners under FSDP2 over gloo, against one."""

import math
from functools import cache
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from support import learner_ranks
from support.launch import run_ranks
from support.learner_ranks import CASES, QUICK, RESUMED
from support.learners import assert_identical, state_of
from support.tiny_models import save_checkpoint, tiny_model


def on_each_run(*cases):
    quick = [(2, case) for case in cases if case in QUICK]
    slow = [pytest.param(3, case, marks=pytest.mark.slow) for case in cases]
    return pytest.mark.parametrize(("count", "case"), quick + slow)


@pytest.fixture(scope="module")
def launches(tmp_path_factory):
    return cache(lambda count: launch(count, tmp_path_factory.mktemp("learners")))


@pytest.fixture
def run(launches, count):
    return launches(count)


def launch(count, folder):
    save_checkpoint(folder / "model", tiny_model(tie_word_embeddings=count == 2))
    save_checkpoint(folder / "teacher", tiny_model("gemma2", hidden_size=24))
    for case in learner_ranks.cases_for(count):
        alone = learner_ranks.make(folder, case)
        torch.save(learner_ranks.train(alone), folder / f"{case}.alone.pt")
        learner_ranks.save(alone, folder / f"{case}.alone")
    save_checkpoint(folder / "experts", tiny_model("qwen3_moe").bfloat16())
    run_ranks("learner_ranks", folder, count=count)

    def load(name, rank):
        return torch.load(folder / f"{name}.{rank}.pt", weights_only=True)

    return SimpleNamespace(folder=folder, ranks=range(count), load=load)


def distance(ours, theirs):
    assert ours.keys() == theirs.keys()
    return torch.nn.utils.get_total_norm([ours[name] - theirs[name] for name in ours])


@on_each_run(*(case for case in CASES if case != "adpo_bf16"))
def test_several_learners_make_the_update_of_one(run, case):
    alone, first = run.load(case, "alone"), run.load(case, 0)
    # One learner rounds only its matmuls to bf16, and FSDP2 everything.
    tolerance = 0.1 if case == "bf16" else 2e-4
    assert alone["updates"][1]["grad_norm"] > 0.01
    for ours, expected in zip(first["gradients"], alone["gradients"], strict=True):
        size = torch.nn.utils.get_total_norm(expected.values())
        assert distance(ours, expected) <= tolerance * size
    for ours, expected in zip(first["updates"], alone["updates"], strict=True):
        numbers = [
            {"loss": x["loss"], "norm": x["grad_norm"], **x["metrics"]} for x in (ours, expected)
        ]
        assert numbers[0] == pytest.approx(numbers[1], rel=tolerance, abs=tolerance)
    assert len({repr(run.load(case, rank)["updates"]) for rank in run.ranks}) == 1  # NaN too
    assert first["updates"][0]["metrics"].get("adpo/anchor_kl", 0) == 0

    untrained = AutoModelForCausalLM.from_pretrained(run.folder / "model").state_dict()
    moved = distance(alone["weights"], {name: untrained[name] for name in alone["weights"]})
    assert distance(first["weights"], alone["weights"]) < 4 * max(tolerance, 0.002) * moved


@on_each_run("adpo_bf16")
def test_in_bf16_the_anchor_rounds_as_the_policy_does(run, case):
    """Later steps can't be compared: updates this small are mostly rounding to a bf16 pass."""
    alone, first = run.load(case, "alone"), run.load(case, 0)
    gaps = [update["metrics"]["adpo/anchor_kl"] for update in first["updates"]]
    assert gaps[0] == 0 < gaps[1]
    size = torch.nn.utils.get_total_norm(alone["gradients"][0].values())
    assert distance(first["gradients"][0], alone["gradients"][0]) < 0.05 * size


@on_each_run("ppo")
def test_each_rank_writes_its_share_of_a_checkpoint_in_small_files(run, case):
    def written(folder, rank):
        files = (run.folder / folder).glob(f"shards/*/shard-{rank + 1:05}-*.safetensors")
        return [sum(x.nbytes for x in load_file(file).values()) for file in files]

    whole = sum(written(f"{case}.alone", 0))
    shares = [written(f"{case}.ranks", rank) for rank in run.ranks]
    assert sum(map(sum, shares)) == whole
    assert max(map(sum, shares)) < 1.1 * whole / len(run.ranks)
    assert max(map(max, shares)) <= 20_000


@on_each_run("ppo", "lora")
def test_the_saved_model_is_whole(run, case):
    expected = AutoModelForCausalLM.from_pretrained(run.folder / "model")
    assert not expected.load_state_dict(run.load(case, 0)["weights"], strict=False).unexpected_keys
    saved = AutoModelForCausalLM.from_pretrained(run.folder / case)
    assert_identical(saved.state_dict(), expected.state_dict())
    assert saved.config.architectures == ["LlamaForCausalLM"]


@on_each_run(*RESUMED)
def test_a_state_moves_between_numbers_of_ranks(run, case):
    """The ranks have also checked that they go on from their own state bit for bit."""
    assert_identical(run.load("extras", 0)[case], run.load(case, "alone")["state"])
    alone, state = learner_ranks.make(run.folder, case), run.load(case, 0)["state"]
    learner_ranks.load(alone, run.folder / f"{case}.ranks")
    assert_identical(state_of(alone), state)


@pytest.mark.parametrize("count", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_one_ranks_infinite_gradient_skips_the_step_on_all(run):
    for rank in run.ranks:
        update = run.load("extras", rank)["poisoned"]
        assert (update["grad_norm"], update["metrics"]["skipped_updates"]) == (math.inf, 1)
        assert "wasn't finite" in update["notes"][0]
