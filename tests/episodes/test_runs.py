"""Episodes in the real loop, with a tiny model."""

import math
import re
import sys
from contextlib import closing

import pytest
import torch

from rlfuse.config import ALGORITHMS, EnvSection, EpisodeSection
from rlfuse.rollout import EnvironmentServers
from rlfuse.train._reports._writers import open_writers
from support.agentgym_server import serving
from support.episodes import OWN, PLAIN, REWRITING, SUPPORT, chat_tokenizer, has_ended
from support.in_process import make_job, run_here
from support.tiny_models import own_scores, tiny_model

ROWS = [{"prompt": f"Play {n}", "item_id": f"textcraft_{n}"} for n in range(8)]
STAND_IN = [sys.executable, str(SUPPORT / "agentgym_server.py"), "{port}"]
GYM = {"env.name": "textcraft", "env.url": "http://127.0.0.1:1"}  # refused before any request


def save_model(folder, template):
    model = tiny_model()
    with torch.no_grad():  # so that some turns end by themselves, and others are cut
        model.lm_head.weight[2] *= 3
    model.save_pretrained(folder)
    chat_tokenizer(template).save_pretrained(folder)
    return model


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_model(folder, PLAIN)
    return {
        "model.path": str(folder),
        "episode.max_turns": 3,
        "rollout.max_new_tokens": 4,
        "algorithm.num_generations": 3,
        "train.prompts_per_step": 2,
        "train.steps": 1,
    }


@pytest.fixture(scope="module")
def gym():
    with serving() as server:
        yield {"env.name": "textcraft", "env.url": server.url}


@pytest.mark.parametrize("template", [PLAIN, REWRITING], ids=["plain", "rewriting"])
def test_the_learners_logprobs_equal_the_samplers(settings, gym, tmp_path, template):
    model, tokenizer = save_model(tmp_path, template), chat_tokenizer(template)
    keys = {"model.path": tmp_path, "rollout.temperature": 0.7, "rollout.max_new_tokens": 12}
    job = make_job({**settings, **gym, **keys}, train_data=ROWS)
    with job.services(tmp_path), closing(job.make_worker(device="cpu")) as worker:
        groups, _ = job.plan.collect(worker.rollout)
    assert job.make_learner(device="cpu").update(groups).metrics["logprob_gap"] < 1e-4

    for one in (one for group in groups for one in group.trajectories):
        (segment,) = one.segments
        ids, sampled = torch.tensor([segment.tokens]), torch.tensor([segment.sampled])
        plain, _ = own_scores(model, ids, torch.ones_like(ids), sampled, temperature=0.7)
        torch.testing.assert_close(torch.tensor([segment.logprobs]), plain, rtol=0, atol=1e-4)
        assert one.metrics["episode/turns"] == 3
        assert tokenizer.decode(ids[~sampled]).count("<s>user:did ") == 2
        rendered = tokenizer.apply_chat_template(list(one.transcript), tokenize=False)
        assert (":said " in rendered) == (template == REWRITING)
        assert ":said " not in tokenizer.decode(segment.tokens)


def test_the_learner_replays_the_sets_that_the_sampler_kept(settings, gym):
    keys = {**settings, **gym, "rollout.top_k": 3, "rollout.replay_support": True}
    (step,) = run_here(make_job(keys, train_data=ROWS)).metrics
    assert step["logprob_gap"] < 1e-4
    assert 0 < step["entropy"] <= math.log(3)
    assert step["grad_norm"] > 0


@pytest.mark.parametrize("name", ALGORITHMS)
def test_every_algorithm_learns_from_episodes(settings, gym, name):
    rows = [{**row, "data_source": "ab"[n % 2]} for n, row in enumerate(ROWS)]
    keys = {**settings, **gym, "algorithm.name": name}
    if name == "distill":
        keys |= {"algorithm.teacher": settings["model.path"], "algorithm.advantage": "grpo"}
    job = make_job(keys, train_data=rows)
    (step,) = run_here(job).metrics
    assert 0 < step["grad_norm"] < float("inf")
    assert (step["episode/turns"], step["answer/errors"]) == (3, 0)


def test_the_placement_reaches_ppo(settings, gym):
    def loss(placement):
        keys = {"algorithm.name": "ppo", "episode.placement": placement}
        return run_here(make_job({**settings, **gym, **keys}, train_data=ROWS)).metrics[0]["loss"]

    assert len({loss("per_turn"), loss("last_token"), loss("uniform_positive")}) == 3


def test_a_run_in_ones_own_environment_saves_its_episodes(settings, tmp_path, monkeypatch):
    monkeypatch.chdir(SUPPORT)
    keys = {"env.name": f"{OWN.name}:Obedient", "env.kwargs.greeting": "Welcome"}
    job = make_job({**settings, **keys})
    monkeypatch.chdir(tmp_path)
    with open_writers(job.config, tmp_path) as writers:
        run_here(job, writers)
    text = (tmp_path / "samples" / "train-000001.txt").read_text()
    assert re.search(r"Welcome\nassistant:.*?\[reward\].*?user:\n +step 1\n", text, re.DOTALL)


@pytest.mark.parametrize(
    ("fault", "fate"), [("die", "ended with status -9"), ("freeze", "stopped answering")]
)
def test_the_run_outlives_its_server_and_says_so(settings, tmp_path, fault, fate):
    server = [*STAND_IN, str(tmp_path / "pids"), fault, "8"]  # validation takes 6 steps
    keys = {"env.name": "textcraft", "env.server": server, "env.retries": 0, "train.steps": 2}
    keys |= {"episode.timeout": 3} if fault == "freeze" else {}
    run = run_here(make_job({**settings, **keys}, train_data=ROWS))
    first, second = run.metrics
    assert (first["answer/errors"], first["env/restarts"]) == (6, 1)
    assert (second["answer/errors"], second["env/restarts"]) == (0, 0)
    assert first["grad_norm"] > 0
    notes = "\n".join(run.steps[0].rollouts.notes)
    assert "6 of 12 attempts failed" in notes
    assert f"the environment server {fate} and was started again" in notes
    pids = (tmp_path / "pids").read_text().split()
    assert [has_ended(int(pid)) for pid in pids] == [True, True]


def test_a_run_starts_several_servers_in_a_folder(settings, tmp_path):
    server = [*STAND_IN, "pids"]
    env = {"name": "textcraft", "server": server, "server_count": 2, "server_dir": tmp_path}
    (step,) = run_here(make_job({**settings, "env": env}, train_data=ROWS)).metrics
    assert step["answer/errors"] == 0
    assert [has_ended(int(pid)) for pid in (tmp_path / "pids").read_text().split()] == [True] * 2


def refusal(folder, **env):
    config = EnvSection(name="textcraft", **env)
    server = EnvironmentServers(config, EpisodeSection(start_timeout=3), 1)
    with pytest.raises(ValueError, match="env") as caught, server.running(folder):
        pass
    return str(caught.value)


def test_servers_that_cannot_be_used(tmp_path):
    failing = [sys.executable, "-c", "raise SystemExit('no recipes')", "{port}"]
    assert "ended with status 1; its output ends: no recipes" in refusal(tmp_path, server=failing)
    assert "within episode.start_timeout=3 s" in refusal(tmp_path, server=["sleep", "{port}"])
    with serving() as other:
        assert "already answers" in refusal(tmp_path, server=STAND_IN, url=[other.url])
    assert "no server answers" in refusal(tmp_path, url=[other.url])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"env.name": "chess"}, "env.name must be textcraft, .* or file.py:name"),
        ({"env.name": "maze"}, "env.name=maze needs env.url"),
        ({"env.name": "maze", "env.server": ["serve"]}, "env.server needs {port}"),
        ({"env.name": "textcraft", "env.server": "serve {port}"}, "an item of its own"),
        ({**GYM, "env.url": "localhost:80"}, "env.url must be an address"),
        ({**GYM, "env.url": [GYM["env.url"]] * 2}, "env.url names a server twice"),
        ({**GYM, "env.server_dir": "."}, "env.server_dir applies only with env.server"),
        ({**GYM, "env.server": STAND_IN, "env.server_dir": "absent"}, "absent isn't a folder"),
        ({**GYM, "env.server": STAND_IN, "env.server_count": 2}, "doesn't apply with env.url"),
        ({**GYM, "env.observation_keys": "a"}, "applies only with env.name=openenv"),
        ({**GYM, "tools.servers.a.url": GYM["env.url"]}, "tools.servers.a can't both be set"),
        ({**GYM, "env.name": "maze"}, "row .: textcraft_. isn't a task of env.name=maze"),
        ({**GYM, "tools.command": ["python"]}, "can't both be set"),
        ({**GYM, "tools.format": "json"}, "tools.format applies only with tools.command"),
        ({**GYM, "episode.placement": "last_token"}, "placement applies only with a critic"),
        ({**GYM, "episode.discount": 0.5}, "applies only with episode.placement=discounted"),
        ({**GYM, "episode.max_tokens": 513}, "exceeds the model's 512 positions"),
        ({**GYM, "reward.kwargs.a": 1}, "reward.kwargs applies .* only with reward.name"),
        ({**GYM, "env.action_parser": f"{OWN}:opening"}, r"must be callable with \(text\)"),
        ({**GYM, "episode.turn_reward": f"{OWN}:shouted"}, r"callable with \(task=, messages="),
        ({"env.name": f"{OWN}:Obedient", "env.kwargs.size": 1}, "unexpected keyword .*size"),
        ({"env.name": f"{OWN}:Obedient", "env.retries": 1}, "applies only to AgentGym"),
        ({"env.name": f"{OWN}:Missing"}, "has no 'Missing'"),
        ({"env.prompt": "react"}, "env.prompt applies only with env.name"),
    ],
)
def test_bad_settings(settings, keys, message):
    with pytest.raises(ValueError, match=message):
        make_job({**settings, **keys}, train_data=ROWS)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "episode.max_turns applies only with env.name or tools.command"),
        (GYM, "needs an item_id such as textcraft_7, got None"),
        ({"tools.command": ["no-such-server"]}, "there is no program 'no-such-server'"),
        ({"tools.servers.a.command": "absent"}, "tools.servers.a: there is no program 'absent'"),
        ({"tools.servers.a.command": ["python", 1.10]}, "command must be a list of text"),
        ({"tools.servers.a": "python"}, "tools.servers.a takes a command, or a url"),
        ({"tools.servers.a.url": "mcp"}, "tools.servers.a.url must be an address"),
        ({"tools.servers.a": {"url": GYM["env.url"], "token_env": "NO_SUCH"}}, "NO_SUCH isn't set"),
        ({"tools.command": ["python"], "tools.pass_env": "NO_SUCH"}, "NO_SUCH isn't set"),
    ],
)
def test_bad_settings_for_the_built_in_sums(settings, keys, message):
    with pytest.raises(ValueError, match=message):
        make_job({**settings, **keys})
