import math
import random
from dataclasses import replace

import pytest

from rlfuse.agents import Attempt, MessagesAdapter, Rollout, RolloutConfig, Span, TrajectoryAdapter


def rollout(status="succeeded", error=None):
    times = {"start_time": 0, "end_time": 1}
    attempt = Attempt(
        attempt_id="a",
        rollout_id="r",
        sequence_id=2,
        status=status,
        error=error,
        last_heartbeat_time=0,
        **times,
    )
    rest = dict.fromkeys(["input", "mode", "resources_id", "resources_version"])
    return Rollout(
        rollout_id="r",
        status=status,
        config=RolloutConfig(),
        metadata={},
        attempt=attempt,
        **times,
        **rest,
    )


def call(prompt, answer, finish="stop", **facts):
    """A token's log-prob is minus its id, and each token is a message."""
    choice = {
        "message": {"role": "any", "content": str(answer[0])},
        "finish_reason": finish,
        "token_ids": answer,
        "logprobs": [-token for token in answer],
    }
    attributes = {
        "resource": "main_llm",
        "main": True,
        "agent": None,
        "messages": [{"role": "any", "content": str(token)} for token in prompt],
        "prompt_token_ids": prompt,
        "choices": [choice],
    }
    return Span(rollout_id="r", attempt_id="a", name="rlfuse.chat", attributes=attributes | facts)


def earned(reward):
    return Span(rollout_id="r", attempt_id="a", name="rlfuse.reward", attributes={"reward": reward})


def test_calls_that_extend_one_another_merge_and_the_rest_stay_apart():
    spans = [
        call([1, 2], [3]),
        call([7], [8]),  # another conversation, in between
        earned(0.25),
        call([1, 2, 3, 4], [5], "length"),
        call([1, 2, 3, 6], [9]),  # a second branch: 3 must not train twice
        earned(0.75),
        replace(earned(9.0), attempt_id="superseded"),
        replace(call([1], [2]), attempt_id="superseded"),
    ]
    trajectory = TrajectoryAdapter().adapt(rollout(), spans)
    assert [(one.tokens, one.logprobs) for one in trajectory.segments] == [
        ((1, 2, 3, 4, 5), (0, 0, -3, 0, -5)),
        ((7, 8), (0, -8)),
        ((1, 2, 3, 6, 9), (0, 0, 0, 0, -9)),
    ]
    assert trajectory.segments[0].sampled == (False, False, True, False, True)
    assert (trajectory.reward, trajectory.error, trajectory.text) == (0.75, None, "9")
    assert trajectory.truncated
    talks = MessagesAdapter().adapt(rollout(), spans).messages
    assert ["".join(one["content"] for one in talk) for talk in talks] == ["12345", "78", "12369"]
    assert trajectory.transcript == sum(talks, ())


@pytest.mark.parametrize("seed", range(20))
def test_every_sampled_token_trains_once_after_the_tokens_that_it_saw(seed):
    generator, texts, spans, expected = random.Random(seed), [[1]], [earned(1.0)], []
    for _ in range(12):
        earlier = generator.choice(texts)
        kept = earlier[: generator.choice([len(earlier), len(earlier), 1])]
        prompt = kept + generator.choices([1, 2], k=generator.randrange(3))
        answer = generator.choices([1, 2], k=generator.randint(1, 3))
        texts.append(prompt + answer)
        spans.append(call(prompt, answer))
        expected += [tuple(texts[-1][: end + 1]) for end in range(len(prompt), len(texts[-1]))]
    segments = TrajectoryAdapter().adapt(rollout(), spans).segments
    trained = [one.tokens[: at + 1] for one in segments for at, on in enumerate(one.sampled) if on]
    assert sorted(trained) == sorted(expected)
    assert len(segments) < 12


def test_only_the_chosen_sub_agents_of_the_main_model_train():
    spans = [
        call([1], [2], agent="writer"),
        call([1, 2], [3], agent="writer-aide"),
        call([1, 2, 3], [4], agent="editor"),
        call([5], [6], agent="writer", resource="judge", main=False),
        earned(1.0),
    ]
    [segment] = TrajectoryAdapter(agents="writer|editor").adapt(rollout(), spans).segments
    assert (segment.tokens, segment.sampled) == ((1, 2, 3, 4), (False, True, False, True))


@pytest.mark.parametrize(
    ("status", "spans"), [("failed", [earned(1.0)]), ("succeeded", []), ("running", [earned(1.0)])]
)
def test_a_failure_is_missing_or_zero_by_choice(status, spans):
    given = rollout(status, "boom" if status == "failed" else None), [call([1], [2]), *spans]
    missing = TrajectoryAdapter().adapt(*given)
    zero = TrajectoryAdapter(on_failure="zero").adapt(*given)
    assert math.isnan(missing.reward)
    assert (zero.reward, len(zero.segments)) == (0, 1)
    reasons = {"failed": "boom", "succeeded": "neither returned nor", "running": "still running"}
    assert reasons[status] in zero.error


@pytest.mark.parametrize(
    ("spans", "reason"),
    [
        ([], "made no model call"),
        ([call([1], [2], resource="judge", main=False)], "never called main_llm, only judge"),
        ([call([1], [2], agent="critic")], "matches 'w.*'; the calls came from ['critic']"),
        ([replace(call([1], [2], agent="w"), error="gone")], "every model call failed: gone"),
        ([call([1], [2], agent="w", prompt_token_ids=None)], "didn't return token ids"),
    ],
)
def test_a_rollout_that_yields_nothing_says_why(spans, reason):
    given = rollout(), [*spans, earned(1.0)]
    trajectory = TrajectoryAdapter(agents="w.*").adapt(*given)
    assert (trajectory.segments, trajectory.reward) == ((), 1.0)
    assert reason in trajectory.error
    talks = MessagesAdapter(agents="w.*").adapt(*given)
    assert talks.messages if "token" in reason else reason in talks.error
