import re
from dataclasses import asdict, replace
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig

from rlfuse.train._dry_run import describe
from rlfuse.train._memory import estimate
from rlfuse.train._placement import ActorLayout
from support.in_process import make_job
from support.learners import PROMPT, attempt, config_of, learner_of, segment, task_group
from support.tiny_models import VOCAB, save_checkpoint, tiny_tokenizer

SEVEN_BILLION = {
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "vocab_size": 32000,
}
PARAMETERS = 6_738_415_616
VLLM = {"rollout.engine": "vllm", "model.dtype": "bfloat16"}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """A checkpoint without weights."""
    folder = tmp_path_factory.mktemp("large")
    AutoConfig.for_model("llama", **SEVEN_BILLION).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return lambda settings: make_job({"model.path": str(folder), **settings})


def nbytes(tensors):
    return sum(tensor.nbytes for tensor in tensors)


def lesson(tokens=2):
    answers = [tuple((first + n) % VOCAB for n in range(tokens)) for first in (10, 20)]
    return [task_group(*(attempt(n, segment(PROMPT, x)) for n, x in enumerate(answers)))]


@pytest.mark.parametrize("lora_rank", [0, 4])
@pytest.mark.parametrize(
    "keys",
    [{}, {"name": "ppo", "kl_coef": 0.1}, {"name": "adpo", "anchor_update_mode": "ema"}],
    ids=["grpo", "ppo", "adpo"],
)
def test_state_bytes_are_a_real_learners(tiny, keys, lora_rank):
    learner = learner_of(tiny, lora_rank=lora_rank, **keys)
    learner.update(lesson())

    def held(network):
        parameters = list(network.model.parameters())
        gradients = [p.grad for p in parameters if p.grad is not None]
        return nbytes(parameters), nbytes(gradients), nbytes(network.optimizer.tensors())

    critic, anchor = (getattr(learner._algorithm, name, None) for name in ("_critic", "_anchor"))
    value_head = 4 * nbytes([critic.model.weight, critic.model.bias]) if critic else 0
    actual = dict(zip(["weights", "gradients", "optimizer"], held(learner._policy), strict=True))
    actual["critic"] = sum(held(critic)) - value_head if critic else 0
    for name, copy in {"anchor": anchor, "reference": learner._reference}.items():
        actual[name] = nbytes(copy.weights.values()) if copy else 0

    sizes = estimate(config_of(tiny, lora_rank=lora_rank, **keys))
    assert asdict(sizes.state) == actual | {"teacher": 0}
    assert sizes.handed_over == nbytes(learner.weights().values())


def test_activations_are_near_what_autograd_keeps(tiny):
    learner, kept = learner_of(tiny), {}
    model = learner._policy.model
    weights = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        model(torch.ones(4, 512, dtype=torch.long)).logits.log_softmax(-1)
    actual = sum(size for address, size in kept.items() if address not in weights)
    assert estimate(config_of(tiny)).activations == pytest.approx(actual, rel=0.15)


def gib(text, title, row):
    return float(re.search(rf"{title}\n(?:    .*\n)*?    {row}.*? ([\d.]+) GiB", text)[1])


def test_a_plan_for_gpus_that_are_not_here(large, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = {"train.learners": 8, "rollout.workers": 4, "rollout.tensor_parallel_size": 2}
    text = describe(large(VLLM | settings | {"algorithm.kl_coef": 0.1}), "8", 80)

    assert "node 0: 8 learners on GPUs 0-7; 4 workers on GPUs 0-7, 2 each" in text
    assert "take turns" in text
    assert f"{PARAMETERS:,} parameters" in text
    shard = PARAMETERS * 4 / 8 / 2**30
    for row, copies in {"weights": 1, "gradients": 1, "optimizer": 2, "reference": 1}.items():
        assert gib(text, "Each learner", row) == round(copies * shard, 1)
    assert gib(text, "vllm worker", "weights") == round(PARAMETERS * 2 / 2 / 2**30, 1)
    assert "The fullest GPU holds about 56.0 GiB of 80.0 GiB." in text
    assert not list(tmp_path.iterdir())


def test_many_nodes_take_few_lines(large):
    settings = {"train.learners": 64, "rollout.workers": 48, "rollout.tensor_parallel_size": 4}
    text = describe(large(VLLM | settings | {"train.max_staleness": 1}), "32x8")
    assert "nodes 0-7: 8 learners on GPUs 0-7\n  nodes 8-31: 2 workers on GPUs 0-7, 4 each" in text
    assert "take turns" not in text


def test_what_does_not_fit_is_said_and_the_savings_count(large):
    def learner(**keys):
        text = describe(large({f"model.{name}": value for name, value in keys.items()}), "2", 80)
        return gib(text, "Each learner", "total"), "NOT fit" in text

    adapters = {"lora_rank": 8, "lora_targets": ["q_proj"]}
    full, lora = learner(), learner(**adapters)
    recomputed = learner(**adapters, gradient_checkpointing=True)
    offloaded = learner(offload=True, gradient_checkpointing=True)
    assert full[0] > 100 > lora[0] > recomputed[0] > 25 > offloaded[0]
    assert [full[1], lora[1]] == [True, False]
    assert "cache do NOT fit in 11.2 GiB" in describe(large(VLLM), "2", 16)


def test_a_job_without_a_language_model_gets_its_placement(large):
    layout = ActorLayout(workers=3, worker_gpus=0, learner_gpus=0)
    job = replace(large({}), config=SimpleNamespace(), layout=layout)
    assert describe(job, "8").endswith("node 0: 1 learner on the CPU; 3 workers on the CPU")


@pytest.mark.parametrize(
    ("settings", "gpus", "memory", "message"),
    [
        ({}, "8x", None, "--gpus must be like"),
        ({}, "0x8", None, "--gpus must be like"),
        ({}, "8", float("nan"), "--gpu-memory must be above 0"),
        ({}, "0", 80, "--gpu-memory needs GPUs"),
        ({"train.learners": 9}, "8", None, "train.learners=9 needs a GPU for each"),
        (VLLM | {"rollout.tensor_parallel_size": 3}, "8", None, "must divide the model's 32"),
    ],
)
def test_errors(large, settings, gpus, memory, message):
    with pytest.raises(ValueError, match=message):
        describe(large(settings), gpus, memory)


@pytest.mark.parametrize(
    ("data", "episode", "tokens"),
    [({}, None, 512), ({"max_prompt_length": 30}, None, 37), ({}, 90, 90)],
)
def test_a_rows_length_follows_the_limits(tiny, data, episode, tokens):
    config = config_of(tiny, max_new_tokens=7)
    config.data = replace(config.data, **data)
    if episode:
        config.env.name, config.episode.max_tokens = "any", episode
    assert estimate(config).row_tokens == tokens
