"""OpenEnv's own server and client."""

import pytest

pytest.importorskip("openenv")

from rlfuse.rollout._chat import ToolCall, write_call
from rlfuse.rollout._interaction import EpisodeError
from rlfuse.rollout._records import Instance
from support.episodes import chat_tokenizer, interaction_of, play, said, saying, served_workers
from support.in_process import make_job, run_here
from support.openenv_server import Range, guessing, till
from support.servers import serving_app
from support.tiny_models import tiny_model


@pytest.fixture(scope="module")
def url():
    with serving_app(guessing(sessions=3)) as address:
        yield address


def play_on(urls, *tasks, count=1, **options):
    env = {"name": "openenv", "url": urls, **options.pop("env", {})}
    with served_workers(env, **options) as workers:
        return play(workers, *tasks, count=count)


def test_episodes_share_servers_that_take_few_sessions(url):
    tasks = [saying("Action: 50.", str(n), reset={"secret": n, "seed": None}) for n in range(1, 7)]
    env = {"kwargs": {"greeting": "Welcome", "secret": 99}}
    with serving_app(guessing(sessions=1)) as single:
        played = play_on([url, single], *tasks, count=2, workers=2, env=env)
    assert [(one.error, one.reward) for one in played] == [(None, n // 2) for n in range(2, 14)]
    first, *later = said(played[0], "user")
    assert first.endswith("\n\nhint: Welcome\nguesses: 0")
    assert later == ["hint: Not 1\nguesses: 1", "hint: Right\nguesses: 2"]


def test_a_group_shares_its_seed(url):
    env = {"observation_keys": ["hint"]}
    played = play_on([url], saying("1"), saying("1"), count=2, max_turns=1, env=env)
    a, b, c, d = (said(one, "user")[1] for one in played)
    assert a == b != c == d
    assert a.startswith("Not ")


def test_the_model_reads_that_an_action_is_invalid_and_a_fault_costs_one_episode(url):
    lines = [("many", '{"number": 7}'), ("0",), ("-3",)]
    tasks = [saying(*one, reset='{"secret": 7}') for one in lines]
    good, broken, late = play_on([url], *tasks, timeout=2)
    assert "isn't a valid action" in said(good, "user")[1]
    assert (good.reward, said(good, "user")[2]) == (7, "hint: Right\nguesses: 1")
    assert "the game is broken" in broken.error
    assert "step didn't answer within episode.timeout=2 s" in late.error


def test_an_action_of_several_fields_is_json():
    turns = "7", '{"number": 7}', '<action>{"number": 7, "confident": true}</action>'
    with serving_app(guessing(action=Range)) as address:
        (one,) = play_on([address], saying(*turns, reset={"secret": 7}))
    assert 'An action is a JSON object: {"properties": {"number"' in said(one, "user")[0]
    assert ["valid action" in text for text in said(one, "user")[1:]] == [True, True, False]
    assert one.reward == 7


def test_an_environment_of_tools_takes_calls():
    def pay(coins):
        return write_call(ToolCall("pay", {"coins": coins}))

    with serving_app(till()) as address:
        rich, poor = play_on(
            [address], saying(pay(4) + pay("x"), pay(6) + pay(1)), saying(pay(1), "No more")
        )
    assert "Pays coins in." in chat_tokenizer().decode(list(rich.segments[0].tokens))
    first, refusal, last = said(rich, "tool")
    assert (first, last, rich.reward, poor.reward) == ("4 so far", "10 so far", 10, 1)
    assert "valid integer" in refusal
    assert (rich.metrics["tools/calls"], rich.metrics["tools/errors"]) == (3, 1)


def test_a_session_that_was_lost_is_not_taken_for_its_successor():
    with serving_app(till()) as address:
        env = {"name": "openenv", "url": [address]}
        with interaction_of(env) as interaction:
            environment = interaction._provider.environment(Instance(address, 0))
        environment.reset(saying(), 0)
    with serving_app(till(), int(address.rpartition(":")[2])):
        with pytest.raises(EpisodeError, match="closed the episode's session"):
            environment.call(ToolCall("pay", {"coins": 1}))
        environment.close()


def test_a_run_trains_on_it(url, tmp_path):
    tiny_model().save_pretrained(tmp_path)
    chat_tokenizer().save_pretrained(tmp_path)
    settings = {
        "model.path": str(tmp_path),
        "env": {"name": "openenv", "url": url},
        "episode": {"max_turns": 2, "max_observation_chars": 20},
        "rollout.max_new_tokens": 2,
        "algorithm.num_generations": 2,
        "train": {"prompts_per_step": 2, "steps": 1},
    }
    rows = [{"prompt": f"Play {n}"} for n in range(4)]
    (step,) = run_here(make_job(settings, train_data=rows)).metrics
    assert (step["episode/turns"], step["answer/errors"]) == (2, 0)
    with pytest.raises(ValueError, match=r"tools\.format doesn't apply: the environment has no"):
        run_here(make_job(settings | {"tools.format": "json"}, train_data=rows))
