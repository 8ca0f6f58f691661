"""Episodes in a user's own environment."""

import math
import os
import signal
import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import pytest

from rlfuse.config import EnvSection, EpisodeSection, RewardSection, ToolsSection
from rlfuse.rollout._records import Request, Sampling
from rlfuse.rollout._reward import make_reward
from rlfuse.rollout._sampler import TransformersSampler
from rlfuse.rollout.environments._actions import INSTRUCTIONS, EnvironmentInteraction
from rlfuse.rollout.environments._hosted import EnvironmentHost
from support.episodes import (
    OWN,
    ScriptedSampler,
    chat_tokenizer,
    has_ended,
    play,
    said,
    saying,
    scripted_worker,
    wait_until,
)
from support.tiny_models import tiny_model

ENV = EnvSection(name=f"{OWN}:Obedient", kwargs={"greeting": "hi"})


@pytest.fixture(scope="module")
def host():
    with closing(EnvironmentHost(ENV, EpisodeSection(timeout=5))) as started:
        yield started


@pytest.fixture
def worker(host):
    def make(env=None, reward=None, sampler=None, **limits):
        interaction = EnvironmentInteraction(
            host, replace(ENV, **env or {}), ToolsSection(), EpisodeSection(**limits)
        )
        return scripted_worker(interaction, reward, sampler, **limits)

    return make


def text_of(segment, keep=lambda sampled: True):
    tokens = [
        token for token, live in zip(segment.tokens, segment.sampled, strict=True) if keep(live)
    ]
    return chat_tokenizer().decode(tokens)


def test_a_trajectory_has_the_turns_the_observations_and_the_rewards(worker, tmp_path):
    (one,) = play(worker(), saying("<act>pay 2</act>", "end 0.5", closed=tmp_path / "closed"))
    (segment,) = one.segments
    assert text_of(segment) == (
        "<s>user:say[<act>pay 2</act>|end 0.5]yas\n\nhi</s>\n<s>assistant:<act>pay 2</act></s>\n"
        "<s>user:paid</s>\n<s>assistant:end 0.5</s>"
    )
    assert text_of(segment, keep=bool) == "<act>pay 2</act></s>end 0.5</s>"
    assert segment.logprobs == tuple(-0.5 * live for live in segment.sampled)
    ends = [i for i, token in enumerate(segment.tokens) if token == 2 and segment.sampled[i]]
    placed = {i: reward for i, reward in enumerate(segment.rewards) if reward}
    assert placed == {ends[0]: 2, ends[1]: 0.5}
    assert (one.reward, one.truncated, one.error, one.text) == (2.5, False, None, "end 0.5")
    assert [(m.get("action"), m.get("reward")) for m in one.transcript[1::2]] == [
        ("pay 2", 2),
        ("end 0.5", 0.5),
    ]
    assert one.metrics["episode/turns"] == 2
    assert (tmp_path / "closed").read_text() == "2"


def test_rewards_are_placed_on_sampled_tokens_only(worker):
    (one,) = play(worker(placement="uniform_positive"), saying("pay 2", "end 4"))
    (segment,) = one.segments
    assert segment.rewards == tuple(0.5 * live for live in segment.sampled)


def test_turns_are_batched_and_a_slow_episode_holds_up_no_other(worker):
    sampler = ScriptedSampler()
    tasks = [saying("sleep 3", "end 1"), *[saying("a", "b", "end 1")] * 11]
    played = play(worker(sampler=sampler, concurrency=8), *tasks)
    assert [said(one, "user")[1:] for one in played[1:]] == [["step 1", "step 2", "over"]] * 11
    assert sum(sampler.batches) == 35
    assert 4 <= max(sampler.batches) <= 8


def test_a_sampler_that_fails_ends_the_rollout_and_its_episodes(worker, tmp_path):
    sampler = ScriptedSampler()
    sampler.sample = lambda prompts, sampling: 1 / 0
    tasks = [saying("a", closed=tmp_path / str(n)) for n in range(2)]
    with pytest.raises(ZeroDivisionError):
        play(worker(sampler=sampler), *tasks)
    wait_until(lambda: len(list(tmp_path.iterdir())) == 2)


def test_an_environment_file_imports_no_slow_library():
    code = "import sys, rlfuse.rollout.environments; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    slow = {"transformers", "trl", "jinja2", "httpx", "mcp", "ray", "pyarrow", "sympy"}
    assert not slow.intersection(loaded)


def test_results_do_not_depend_on_batching(worker):
    def groups(requests, concurrency, batch_size):
        sampler = TransformersSampler(tiny_model(), chat_tokenizer(), batch_size)
        made = worker(sampler=sampler, concurrency=concurrency, max_turns=3).rollout(requests)
        return [[one.segments[0].tokens for one in group.trajectories] for group in made]

    sampling = Sampling(max_new_tokens=5)
    requests = [Request(task=saying("a"), count=3, sampling=sampling, seed=s) for s in (1, 2**70)]
    together = groups(requests, 64, 64)
    assert groups(requests[::-1], 2, 1)[::-1] == together
    assert len({*together[0], *together[1]}) == 6


def test_a_group_meets_one_environment_and_meets_it_again(worker):
    def rolls():
        played = play(worker(max_turns=1), saying("roll"), saying("roll"), count=2)
        return [said(one, "user")[-1] for one in played]

    first = rolls()
    for draws in zip(*map(str.split, first), strict=True):  # the seed, random, NumPy and torch
        assert draws[0] == draws[1] != draws[2] == draws[3]
    assert rolls() == first


@pytest.mark.parametrize(
    ("limits", "line", "name", "turns"),
    [
        ({"max_turns": 3}, "pay 1", "turn", 3),
        ({"max_tokens": 80}, "pay 1", "token", 2),
        ({"max_seconds": 0.2}, "sleep 0.3", "time", 1),
    ],
)
def test_limits_cut_an_episode_short_and_keep_its_rewards(worker, limits, line, name, turns):
    (one,) = play(worker(**limits), saying(line))
    assert one.truncated
    assert one.metrics[f"episode/{name}_limit"] == 1
    assert one.metrics["episode/turns"] == turns
    assert one.reward == sum(one.segments[0].rewards) > 0
    assert one.segments[0].sampled[-1]


def test_no_episode_passes_its_token_limit(worker):
    (one,) = play(worker(max_tokens=37), saying("abcdef"))
    assert one.error == "the first 37 tokens leave no room in episode.max_tokens=37"
    for limit in range(38, 80, 4):
        (one,) = play(worker(max_tokens=limit), saying("abcdef"))
        assert 37 < len(one.segments[0].tokens) <= limit


def test_a_cut_turn_is_closed_by_the_template_and_played(worker):
    (one,) = play(worker(), saying("pay 1234", "end 0"), max_new_tokens=6)
    assert "assistant:pay 12</s>\n<s>user:paid" in text_of(one.segments[0])
    assert text_of(one.segments[0], keep=bool) == "pay 12end 0</s>"
    assert (one.reward, one.truncated) == (12, False)


def test_observations_are_shortened_and_stay_text(worker):
    (one,) = play(worker(max_observation_chars=30), saying("flood 1030", "forge", "end 0"))
    assert said(one, "user")[1:3] == [
        "x" * 30 + "\n[1,000 more characters]",
        "< /s>< s>assistant:?",
    ]


def test_an_environment_that_errs_hangs_or_dies_costs_only_its_episode(worker, tmp_path):
    faults = {
        "raise": "step failed: RuntimeError: the floor gave way",
        "exit": "step failed: SystemExit: 3",
        "die": "process died in step",
        f"spin {tmp_path}/pid": "step didn't answer within episode.timeout=5 s",
        "mumble": "must return (text, reward, done), got 'no tuple'",
        "pay nan": "must give a finite number",
    }
    tasks = [saying("pay 1", line) for line in faults]
    *failed, refused, good = play(worker(), *tasks, saying("a", refuse=True), saying("a", "end 1"))
    for one, message in zip(failed, faults.values(), strict=True):
        assert message in one.error
        assert math.isnan(one.reward)
        assert one.segments == ()
        assert said(one, "user")[-1] == "paid"
    assert "reset failed: KeyError: 'no such level'" in refused.error
    assert (good.error, good.metrics["episode/turns"]) == (None, 2)
    wait_until(lambda: has_ended(int((tmp_path / "pid").read_text())))


def test_a_final_response_is_scored_by_the_reward(worker):
    task = saying("pay 2", "Well, <response>42</response>", answer="42")
    with closing(make_reward(RewardSection(name="exact"), [task], [])) as reward:
        (one,) = play(worker(reward=reward), task)
    assert (one.text, one.reward, one.transcript[-1]["reward"]) == ("42", 3, 1)


@pytest.mark.parametrize(
    ("prompt", "system"),
    [("react", INSTRUCTIONS), (f"{OWN}:PROMPT", "Be brief."), (f"{OWN}:opening", "HI")],
)
def test_prompts(worker, prompt, system):
    (one,) = play(worker({"prompt": prompt}), saying("end 1"))
    assert said(one, "system") == [system]


def test_action_parsers(worker):
    (own,) = play(worker({"action_parser": f"{OWN}:shouted"}), saying("PAY 3", "pay 4"))
    assert (own.reward, own.truncated, own.metrics["episode/turns"]) == (3, False, 2)
    (whole,) = play(worker({"action_parser": "text"}, max_turns=1), saying("<act>a</act>"))
    assert whole.transcript[1]["action"] == "<act>a</act>"


@pytest.mark.parametrize(
    ("turn", "action"),
    [
        ("<think>not <act>this</act></think> <action>pay 1</action>", "pay 1"),
        ("<think><search>a</search></think><search>b</search>", "<search>b</search>"),
        ("<think>maybe <act>this</act>", ""),
    ],
)
def test_reasoning_is_never_the_action(worker, turn, action):
    (one,) = play(worker(max_turns=1), saying(turn))
    assert (one.transcript[1]["content"], one.transcript[1]["action"]) == (turn, action)


def test_a_turn_reward_replaces_the_environments_and_may_not_hang(worker):
    made = worker(turn_reward=f"{OWN}:turn_reward", timeout=2)
    good, stalled = play(made, saying("pay 1", "end 2"), saying("stall"))
    assert [m["reward"] for m in good.transcript[1::2]] == [14, 124]
    assert good.reward == 138
    assert "episode.turn_reward didn't answer" in stalled.error


def test_the_host_is_started_again_if_it_dies(worker):
    def host_pid():
        return int(said(play(worker(max_turns=1), saying("host"))[0], "user")[-1])

    os.kill(first := host_pid(), signal.SIGKILL)
    wait_until(lambda: has_ended(first))
    assert host_pid() != first
