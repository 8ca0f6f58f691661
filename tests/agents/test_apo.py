"""The search, against models whose answers are scripted."""

import itertools
import random
import re
import time
from functools import partial

import pytest
from openai import AsyncOpenAI

from rlfuse.agents import APO, LLM, PromptTemplate, Trainer, VersionedPromptTemplate
from rlfuse.agents._algorithms._apo import revised
from rlfuse.agents._algorithms._base import block_on
from support.agents import ask, scripted_endpoint

pytestmark = pytest.mark.usefixtures("local_workers")

SEED = PromptTemplate(template="level 0: {question}")


def level_of(text):
    return int(re.search(r"level (-?\d+)", text)[1])


def search(apo_options, edit, agent, train=range(6), val=range(10, 16), **options):
    """`edit(level)` is the editor's answer about a parent of that level."""

    def script(body):
        text = body["messages"][0]["content"]
        if body["model"] == "editor":
            return edit(level_of(text))
        return f"too vague at level {level_of(text)}" if body["model"] == "critic" else "my answer"

    with scripted_endpoint(script) as endpoint:
        llm = {name: LLM(model=name, endpoint=endpoint.url) for name in ("critic", "editor", "own")}
        apo = APO(gradient_model=llm["critic"], apply_edit_model=llm["editor"], **apo_options)
        resources = {"main_llm": llm["own"], "prompt": SEED}
        options = {"concurrency": 3, **options}
        trainer = Trainer(algorithm=apo, initial_resources=resources, **options)
        assert trainer.fit(agent, train, val) == apo.get_best_prompt()
    return apo, [body for _, body in endpoint.requests]


def by_level(task, resources):
    return level_of(resources["prompt"].format(question=task))


def test_the_beam_climbs_and_keeps_its_best(store):
    def agent(task, resources):
        if task < 10:
            ask(resources, resources["prompt"].format(question=f"q{task}"))
        return by_level(task, resources)

    counter = itertools.count()

    def edit(level):
        number = next(counter)
        return (
            f"<template>level {level + (1, -5)[number % 2]}, take {number}: {{question}}</template>"
        )

    options = {"beam_width": 1, "branch_factor": 2, "beam_rounds": 3, "diversity_temperature": 0.6}
    options |= {"gradient_batch_size": 2, "val_batch_size": 3}
    apo, requests = search(options, edit, agent, store=store)

    assert level_of(apo.get_best_prompt().template) == 3
    assert [one.round for one in apo.history] == [0, 1, 1, 2, 2, 3, 3]
    assert [one.score for one in apo.history if one.score is not None] == [0, 1, 2, 3]
    for child in apo.history[1:]:
        assert apo.history[child.parent].score == child.round - 1
        assert child.critique == f"too vague at level {child.round - 1}"
        assert child.batch_score == level_of(child.prompt.template)
    critic = next(body for body in requests if body["model"] == "critic")
    text = critic["messages"][0]["content"]
    assert (
        len(re.findall(r'reward="0">\ntask: (\d)\nuser: level 0: q\1\nassistant: my answer', text))
        == 2
    )
    editor = next(body for body in requests if body["model"] == "editor")
    assert "too vague at level 0" in editor["messages"][0]["content"]
    assert critic["temperature"] == editor["temperature"] == 0.6

    rollouts = block_on(store.query_rollouts())
    assert all((one.mode == "train") == (one.input < 10) for one in rollouts)
    val = [one.input for one in rollouts if one.mode == "val"]
    assert len(val) == 6 + 3 * (3 * 3 + 6)
    assert val[6:9] == val[9:12] == val[12:15]  # old and new prompts meet one batch
    assert block_on(store.get_latest_resources()).resources["prompt"] == apo.get_best_prompt()


def test_a_wide_beam_branches_from_each_of_its_prompts():
    counter = itertools.count(1)
    options = {"beam_width": 2, "branch_factor": 2, "beam_rounds": 2, "gradient_batch_size": 1}
    apo, _ = search(options, lambda _: f"level {next(counter)}: {{question}}", by_level, val=[10])
    parents = [apo.history[one.parent].prompt.template for one in apo.history[1:]]
    assert sorted(map(level_of, parents)) == [0, 0, 0, 0, 3, 3, 4, 4]


@pytest.mark.parametrize(("validated", "best"), [(True, 0), (False, 1)])
def test_a_lucky_batch_does_not_beat_the_validated_seed(validated, best):
    def agent(task, resources):
        """The child wins the batch of one, on which it is seen first, and loses after it."""
        seen.append(level := by_level(task, resources))
        return 0.5 if level == 0 else float(seen.count(1) == 1)

    seen = []
    options = {"beam_width": 1, "branch_factor": 1, "beam_rounds": 1, "val_batch_size": 1}
    options["run_initial_validation"] = validated
    apo, _ = search(options, lambda _: "level 1: {question}", agent, concurrency=1)
    assert (apo.history[1].batch_score, apo.history[1].score) == (1, 0)
    assert apo.history[0].score == (0.5 if validated else None)
    assert level_of(apo.get_best_prompt().template) == best


def test_an_unfinished_rollout_counts_as_a_failure(store, skip_ahead):
    def agent(task, resources):
        if by_level(task, resources) == 0:
            return 0.5
        return time.sleep(600) if task == 11 else 1 / (12 - task)

    options = {"beam_width": 1, "branch_factor": 1, "beam_rounds": 1, "gradient_batch_size": 1}
    options |= {"rollout_batch_timeout": 100, "failure_reward": -1}
    # All but one of the seed's validation, the training task, and both prompts' batches.
    ended = partial(store.query_rollouts, status=["succeeded", "failed"])
    skip_ahead(100, lambda: len(block_on(ended())) == 3 + 1 + 2 * 3 - 1)
    apo, _ = search(options, lambda _: "level 1: {question}", agent, val=[10, 11, 12], store=store)
    assert apo.history[1].batch_score == (0.5 - 1 - 1) / 3
    assert apo.get_best_prompt() == SEED
    assert [one.input for one in block_on(store.query_rollouts(status=["cancelled"]))] == [11]


def test_useless_rewrites_are_recorded_and_a_dead_editor_stops_the_search():
    answers = iter(["", SEED.template, (500, {"error": "down"})])
    options = {"beam_width": 1, "branch_factor": 3, "beam_rounds": 1, "gradient_batch_size": 1}
    apo, _ = search(options, lambda _: next(answers), by_level, val=[10])
    errors = " ".join(one.error for one in apo.history[1:])
    assert all(part in errors for part in ("is empty", "repeats version 0", "answered 500"))
    assert apo.get_best_prompt() == SEED
    with pytest.raises(RuntimeError, match=r"APO can't go on, as the call to editor failed"):
        search(options, lambda _: None, by_level, val=[10])


def test_a_client_and_the_steps_of_the_search_are_used_as_in_agent_lightning():
    class ByHand(APO):
        async def run(self, train_dataset=None, val_dataset=None):
            first = VersionedPromptTemplate("v0", SEED)
            runs, mean = await self.evaluate_prompt_on_batch(first, "prompt", [1, 2, 0], "train")
            assert (mean, [one["final_reward"] for one in runs]) == (0.5, [1, 0.5, None])
            assert await self.compute_textual_gradient(first, runs) == "vague"
            text = await self.textual_gradient_and_apply_edit(first, runs, prefix="[1]")
            assert text == "level 1: {question}"
            return await super().run([1], [1])

        async def compute_textual_gradient(self, current_prompt, rollout_results, *, prefix=None):
            criticised.append(current_prompt.prompt_template)
            return await super().compute_textual_gradient(current_prompt, rollout_results)

    criticised = []
    answers = {"critic": "vague", "editor": "<template>level 1: {question}</template>"}
    with scripted_endpoint(lambda body: answers[body["model"]]) as endpoint:
        client = AsyncOpenAI(base_url=endpoint.url, api_key="k")
        options = {"beam_width": 1, "branch_factor": 1, "beam_rounds": 1, "gradient_batch_size": 2}
        apo = ByHand[int](client, gradient_model="critic", apply_edit_model="editor", **options)
        apo.set_initial_resources({"prompt": SEED})
        best = Trainer(algorithm=apo).fit(lambda n, given: by_level(n, given) + 1 / n, [1], [1])
    assert (level_of(best.template), apo.history[1].critique) == (1, "vague")
    assert criticised == [SEED] * 3  # the search goes through an override too
    assert endpoint.requests[0][1]["messages"][0]["content"].count("<run ") == 2
    with pytest.raises(TypeError, match="a name along with an async_openai_client"):
        APO(gradient_model="critic")


def test_what_the_search_lacks_is_named():
    with pytest.raises(ValueError, match="no prompt has been scored"):
        APO().get_best_prompt()
    for resources, val, message in [
        ({"prompt": SEED}, None, "needs a val_dataset"),
        ({}, [1], "needs a PromptTemplate"),
        ({"prompt": SEED}, [1], "needs a gradient_model"),
        ({"prompt": PromptTemplate(template="{a")}, [1], "'prompt' is malformed"),
    ]:
        with pytest.raises(ValueError, match=message):
            Trainer(algorithm=APO(), initial_resources=resources).fit(by_level, [1], val)


@pytest.mark.parametrize(
    ("answer", "filled"),
    [
        ('```text\nReply as {"a": 1}: {question}\n```', 'Reply as {"a": 1}: Q'),
        ("<think>hm</think>Be brief.", "Be brief.\nQ"),
        ("{question.__class__} {{kept}} {question}", "{question.__class__} {kept} Q"),
    ],
)
def test_a_rewrite_keeps_its_placeholders_and_gains_none(answer, filled):
    assert revised(SEED, answer).format(question="Q") == filled


def test_any_answer_gives_a_usable_template_or_is_refused():
    generator = random.Random(0)
    parts = [
        "{",
        "}",
        "{q}",
        "{{ q }}",
        "{{ 6*7 }}",
        "{% if q %}",
        "{#",
        "#}",
        "%}",
        "a",
        "\n",
        "```",
    ]
    for seed in (PromptTemplate(template="{q}"), PromptTemplate(template="{{q}}", engine="jinja")):
        usable = 0
        for _ in range(500):
            try:
                prompt = revised(seed, "".join(generator.choices(parts, k=generator.randrange(6))))
            except ValueError:
                continue
            text = prompt.format(q="VALUE")
            assert ("VALUE" in text, "42" in text) == (True, False), prompt
            usable += 1
        assert usable > 10
    with pytest.raises(ValueError, match="longer than 50000"):
        revised(SEED, "x" * 50_001)
