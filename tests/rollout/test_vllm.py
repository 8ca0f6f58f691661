"""Against a real vLLM. `make test-slow` runs these in an environment that has one."""

import ipaddress
import math
from contextlib import closing
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from rlfuse.config import ModelSection, RolloutSection
from rlfuse.rollout._checkpoint import load_model
from rlfuse.rollout._records import Prompt, Sampling
from rlfuse.rollout._weights import Adapters
from rlfuse.rollout._worker import make_sampler
from rlfuse.train import fit
from support.learners import learner_of, single_turns
from support.runs import digit_task, metrics_of, survivors, training
from support.tiny_models import (
    VOCAB,
    assert_replayable,
    narrowed,
    own_scores,
    save_checkpoint,
    tiny_model,
)

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(find_spec("vllm") is None, reason="needs vLLM"),
]

END_IDS = {2, 3, 20}
# The first fills a block of vLLM's cache, so that a prefix kept from old weights would show.
PROMPTS = [Prompt([4 + n % 90 for n in range(150)], 4, seed=2**70), Prompt([12, 13], 12, seed=2)]
CLOSE, FAR = 2e-4, 0.02
# Heads of the least size that vLLM's CPU attention takes.
SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}


def policy():
    model = tiny_model(**SIZES, tie_word_embeddings=True, attention_bias=True)
    model.generation_config.update(
        do_sample=True, top_k=2, temperature=0.1, repetition_penalty=3.0, eos_token_id=[3, 20]
    )
    return model


@pytest.fixture(scope="module", autouse=True)
def _modest():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_CPU_KVCACHE_SPACE", "1")
        patch.setenv("VLLM_CPU_OMP_THREADS_BIND", "nobind")  # else it wants a socket per rank
        patch.setenv("TORCH_COMPILE_DISABLE", "1")
        yield


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("policy"), policy())


@pytest.fixture(scope="module")
def engine(path):
    config = RolloutSection(engine="vllm", gpu_memory_utilization=0.1, replay_support=True)
    with closing(make_sampler(ModelSection(path=path), config, device="cpu")) as sampler:
        yield sampler


@pytest.fixture
def sampler(engine):
    engine.load_weights(arrays(policy()))
    return engine


def arrays(model):
    return {name: parameter.detach().numpy() for name, parameter in model.named_parameters()}


def answers(sampler, prompts=PROMPTS, **sampling):
    groups = sampler.sample(prompts, Sampling(**{"max_new_tokens": 12, **sampling}))
    assert [len(group) for group in groups] == [prompt.count for prompt in prompts]
    return [(prompt, one) for prompt, group in zip(prompts, groups, strict=True) for one in group]


@torch.no_grad()
def gap(model, answered, temperature=1.0):
    """The largest difference between the sampler's log-probs and those of plain transformers."""
    gaps = []
    for prompt, one in answered:
        ids = torch.tensor([[*prompt.tokens, *one.tokens]])
        ones = torch.ones_like(ids)
        expected = own_scores(model, ids, ones, ones, temperature)[0][0, len(prompt.tokens) :]
        gaps.append((expected - torch.tensor(one.logprobs)).abs().max())
    return float(torch.stack(gaps).max())


@pytest.mark.parametrize(("temperature", "top_p"), [(1.0, 1.0), (0.6, 1.0), (1.3, 0.5), (0, 1.0)])
def test_logprobs_are_after_temperature_and_before_top_p(sampler, temperature, top_p):
    answered = answers(sampler, temperature=temperature, top_p=top_p)
    assert gap(policy(), answered, temperature or 1.0) < CLOSE


@pytest.mark.parametrize(
    ("temperature", "narrowing", "with_support"),
    [
        (1.0, {}, False),
        (0.5, {"top_p": 0.6}, False),
        (1.0, {"top_k": 9, "top_p": 0.6}, False),
        (1.0, {"top_k": 9, "top_p": 0.6}, True),
        (0, {}, False),
        (0, {"top_p": 0.6}, True),
    ],
)
def test_tokens_follow_the_model_and_not_the_checkpoints_defaults(
    sampler, temperature, narrowing, with_support
):
    count = 600 if temperature else 2
    logits = policy()(torch.tensor([[5, 6]])).logits[0, -1].detach()
    expected = count * narrowed(logits / (temperature or 1e-4), **narrowing)

    options = {"max_new_tokens": 1, "temperature": temperature, "with_support": with_support}
    options |= narrowing
    drawn = [one.tokens[0] for _, one in answers(sampler, [Prompt([5, 6], count, 0)], **options)]
    seen = torch.bincount(torch.tensor(drawn), minlength=VOCAB)
    assert not seen[expected == 0].any()
    assert ((seen - expected).abs() <= 4 * expected.sqrt() + 2).all()


@pytest.mark.parametrize("narrowing", [{"top_p": 0.6}, {"top_k": 20, "top_p": 0.8}], ids=str)
def test_each_answer_gets_its_own_kept_sets(sampler, narrowing, monkeypatch):
    """More answers than fit in a batch, with more prompt tokens than fit in a step."""
    parameters = sampler._parameters  # On a CPU, vLLM can't split the prompt of a seeded request.
    monkeypatch.setattr(sampler, "_parameters", lambda how, _, n: parameters(how, None, n))
    random, model = np.random.default_rng(0), policy()
    prompts = [Prompt(random.integers(4, VOCAB, 100 + n).tolist(), 2, n) for n in range(48)]
    step = sampler._llm.llm_engine.vllm_config.scheduler_config.max_num_batched_tokens
    assert sum(len(prompt.tokens) for prompt in prompts) > step
    answered = answers(sampler, prompts, temperature=1.3, with_support=True, **narrowing)
    assert len({len(one.tokens) for _, one in answered}) > 2
    for prompt, one in answered:
        assert_replayable(model, prompt, one, 1.3, **narrowing)


def test_kept_sets_are_recorded_through_the_v2_runners_interface(engine):
    """That runner needs Triton, so this makes its calls."""
    from vllm import SamplingParams
    from vllm.v1.worker.gpu.sample.logits_processor import build_custom_logits_processors

    from rlfuse.rollout._vllm_support import SupportRecorder

    unused = ("device", "max_num_reqs", "vocab_size", "all_token_ids", "prompt_len", "total_len")
    prefill = SimpleNamespace(np=np.array([3, 3, 5]))
    states = SimpleNamespace(prefill_len=prefill, **dict.fromkeys(unused))
    (recorder,) = build_custom_logits_processors(None, states, False, [SupportRecorder])
    assert recorder.add_request(2, SamplingParams(extra_args={"answer": 0}))
    assert recorder.add_request(0, SamplingParams(extra_args={"answer": 1}))
    assert not recorder.add_request(1, SamplingParams())

    def step(slots, positions):
        """Each row keeps the id that is its number."""
        context = SimpleNamespace(idx_mapping_np=np.array(slots), pos=torch.tensor(positions))
        recorder.apply(torch.full((len(slots), 4), -math.inf).fill_diagonal_(0), context)

    step([1, 0, 2], [2, 2, 4])
    step([2, 0], [5, 3])
    prefill.np[0] = 5  # preempted, and now halfway through its tokens again
    step([0], [2])
    first, second = SupportRecorder.take([range(5, 7), range(3, 5)])
    assert (first.ids.tolist(), second.ids.tolist()) == ([2, 0], [1, 1])
    with pytest.raises(ValueError, match="without calling its logits processors"):
        SupportRecorder.take([range(5, 7)])


def test_every_end_id_ends_an_answer(sampler):
    completions = [one for _, one in answers(sampler, [Prompt([5], 96, 0)], temperature=3.0)]
    assert sampler.end_ids == END_IDS
    assert {one.tokens[-1] for one in completions if not one.truncated} == END_IDS
    assert not any(END_IDS & set(one.tokens[:-1]) for one in completions)
    assert {len(one.tokens) for one in completions if one.truncated} == {12}


def test_answers_depend_on_the_seed_and_not_on_the_other_prompts(sampler):
    def tokens(prompts):
        return [tuple(one.tokens) for _, one in answers(sampler, prompts)[-12:]]

    assert tokens(PROMPTS) == tokens(PROMPTS[1:]) != tokens([Prompt([12, 13], 12, seed=3)])
    assert len(set(tokens(PROMPTS))) > 9


@pytest.mark.parametrize("limit", [6, 12])
def test_a_stop_text_ends_the_answer_and_is_kept(sampler, limit):
    free = next(one.tokens for _, one in answers(sampler) if one.truncated and min(one.tokens) > 3)
    stop = sampler.tokenizer.decode(free[3:6])
    answered = answers(sampler, stop=(stop,), max_new_tokens=limit)
    (stopped,) = [one for _, one in answered if one.tokens[:6] == free[:6]]
    assert (stopped.tokens, stopped.truncated) == (free[:6], False)
    assert sampler.tokenizer.decode(stopped.tokens).endswith(stop)
    assert gap(policy(), answered) < CLOSE


def changed(ending=""):
    """Return a policy with other values in some parameters, and just those."""
    model = policy()
    weights = {name: array for name, array in arrays(model).items() if name.endswith(ending)}
    for array in weights.values():
        array += np.random.default_rng(0).normal(0, 0.05, array.shape)
    return model, weights


@pytest.mark.parametrize("ending", ["", "q_proj.weight", "embed_tokens.weight"])
def test_weights_are_replaced_and_the_rest_kept(sampler, ending):
    answers(sampler)  # fills the prefix cache, which no sleep clears here
    model, weights = changed(ending)
    sampler.load_weights(weights)
    answered = answers(sampler)
    assert gap(model, answered) < CLOSE < FAR < gap(policy(), answered)


@pytest.mark.parametrize("keys", [{}, {"lora_rank": 4, "lora_targets": ["q_proj", "v_proj"]}])
def test_logprobs_follow_the_learner(sampler, path, tmp_path, keys, monkeypatch):
    learner, old = learner_of(path, lr=0.02, **keys), policy()
    if keys:
        monkeypatch.setattr(sampler, "_adapters", Adapters(learner._config.model, "cpu"))
    for step in ("first", "second"):
        answers(sampler)
        sampler.sleep()
        learner.update(single_turns())
        sampler.load_weights(learner.weights())
        learner.save(tmp_path / step)
        new, answered = load_model(str(tmp_path / step), "cpu"), answers(sampler)
        assert gap(new, answered) < CLOSE < FAR < gap(old, answered)
        old = new


def test_a_reload_that_spoils_the_model_is_an_error(sampler, monkeypatch):
    sampler._check_reloading()
    spoiled, load = changed()[1], sampler.load_weights
    monkeypatch.setattr(sampler, "load_weights", lambda _: load(spoiled))
    with pytest.raises(ValueError, match="can't update this model's weights"):
        sampler._check_reloading()


def two_learners(folder, path):
    keys = {"rollout.engine": "vllm", "rollout.temperature": 0.8, "rollout.top_p": 0.9}
    fixed = {"model.path": path, "train.learners": 2, "run.dir": folder / "run"}
    return digit_task(folder) | keys | fixed


def assert_followed(metrics):
    """Each step's answers are scored by the learners as they were after the step before."""
    assert all(step["grad_norm"] > 0 for step in metrics)
    assert max(step["logprob_gap"] for step in metrics) < CLOSE
    assert not any(step["logprobs_missing"] for step in metrics)


def test_a_run_on_ray_with_sharded_experts(tmp_path):
    old = tiny_model("qwen3_moe", **SIZES, head_dim=32, moe_intermediate_size=32)
    result = fit(
        two_learners(tmp_path, save_checkpoint(tmp_path / "old", old)) | {"train.steps": 2}
    )

    assert_followed(metrics_of(result.run_dir))
    ids = torch.tensor([PROMPTS[0].tokens])
    moved = load_model(str(result.model_dir), "cpu")(ids).logits - old(ids).logits
    assert moved.std(-1).mean() > FAR


def test_a_tensor_parallel_worker_follows_sharded_adapters_and_dies_whole(tmp_path, path):
    keys = {"rollout.tensor_parallel_size": 2, "model.lora_rank": 4, "train.steps": 10_000}
    keys |= {"rollout.replay_support": True}
    with training(two_learners(tmp_path, path) | keys, tmp_path / "log") as run:
        run.until(lambda: any(map(_has_vllm_workers, run.actors("Worker"))))
        run.until(lambda: len(metrics_of(tmp_path / "run")) >= 4)
        with run.paused():
            (worker,) = (process for process in run.actors("Worker") if _has_vllm_workers(process))
            children = worker.children(recursive=True)
            sockets = [one for process in (worker, *children) for one in process.net_connections()]
            worker.kill()
            assert survivors(children) == []
            run.process.kill()

    assert_followed(metrics_of(tmp_path / "run")[:4])
    addresses = [ipaddress.ip_address(one.laddr.ip) for one in sockets]
    assert addresses
    assert all((getattr(ip, "ipv4_mapped", None) or ip).is_loopback for ip in addresses)


def _has_vllm_workers(process):
    """Whether they get their title depends on the order of the environment's variables."""
    titles = ["".join(child.cmdline()) for child in process.children()]
    return sum("VLLM::Worker" in title or "spawn_main" in title for title in titles) == 2
