"""Episodes whose model follows a script, and what tests of their servers share."""

import copy
import math
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import psutil

from rlfuse.config import DataSection, EnvSection, EpisodeSection, ToolsSection
from rlfuse.data import Task
from rlfuse.rollout import EnvironmentServers
from rlfuse.rollout._episode import EpisodeWorker, make_interaction
from rlfuse.rollout._records import Completion, Request, Sampling
from support.tiny_models import tiny_tokenizer

SUPPORT = Path(__file__).parent
EXAMPLES = SUPPORT.parents[1] / "examples"
OWN = SUPPORT / "own_environment.py"

PLAIN = (
    "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{% endif %}"
)
# As reasoning models' templates do, it drops most of what the assistant said in earlier turns.
REWRITING = PLAIN.replace(
    "{{ m.content }}",
    "{{ 'said ' + m.content.split('e\t')[-1] | trim if m.role == 'assistant' else m.content }}",
)


def chat_tokenizer(template=PLAIN):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = template
    return tokenizer


class ScriptedSampler:
    """Says the parts of `say[first|second|...]`, found in the prompt, and then the last again."""

    def __init__(self):
        self.tokenizer = chat_tokenizer()
        self.end_ids = {self.tokenizer.eos_token_id}
        self.batches = []

    def sample(self, prompts, sampling):
        self.batches.append(len(prompts))
        return [[self._answer(prompt, sampling.max_new_tokens)] for prompt in prompts]

    def close(self):
        pass

    def _answer(self, prompt, limit):
        text = self.tokenizer.decode(list(prompt.tokens))
        lines = text.partition("say[")[2].partition("]yas")[0].split("|")
        line = lines[min(text.count("<s>assistant:"), len(lines)) - 1]
        tokens = self.tokenizer(line + "</s>")["input_ids"]
        kept = tokens[:limit]
        return Completion(kept, [-0.5] * len(kept), truncated=kept != tokens)


def saying(*lines, answer="", **extra):
    prompt = ({"role": "user", "content": f"say[{'|'.join(lines)}]yas"},)
    return Task(prompt=prompt, answer=answer, extra=extra)


def scripted_worker(interaction, reward=None, sampler=None, **limits):
    sampler = sampler or ScriptedSampler()
    return EpisodeWorker(sampler, interaction, EpisodeSection(**limits), DataSection(), reward)


@contextmanager
def interaction_of(env=None, tools=None, **limits):
    interaction = make_interaction(
        EnvSection(**env or {}), ToolsSection(**tools or {}), EpisodeSection(**limits)
    )
    with closing(interaction):
        yield interaction


@contextmanager
def served_workers(env, workers=1, **limits):
    """Workers that play on servers, and divide the requests as those on Ray do."""
    servers = EnvironmentServers(EnvSection(**env), EpisodeSection(**limits), workers)
    with ExitStack() as stack:
        stack.enter_context(servers.running(Path(stack.enter_context(TemporaryDirectory()))))
        env = {**env, "url": servers.urls}
        made = [stack.enter_context(interaction_of(env, **limits)) for _ in range(workers)]
        made = [scripted_worker(interaction, **limits) for interaction in made]
        threads = stack.enter_context(ThreadPoolExecutor(workers))

        def rollout(requests):
            size = math.ceil(len(requests) / workers)
            shares = [copy.deepcopy(requests[i : i + size]) for i in range(0, len(requests), size)]
            return list(chain(*threads.map(EpisodeWorker.rollout, made, shares)))

        yield SimpleNamespace(rollout=partial(servers.rollout, rollout))


def play(worker, *tasks, count=1, max_new_tokens=400):
    """Return the trajectories of all tasks, in order."""
    sampling = Sampling(max_new_tokens=max_new_tokens)
    requests = [
        Request(task=t, count=count, sampling=sampling, seed=i) for i, t in enumerate(tasks)
    ]
    return [one for group in worker.rollout(requests) for one in group.trajectories]


def said(trajectory, role):
    return [message["content"] for message in trajectory.transcript if message["role"] == role]


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
