import math
import pickle

import pytest

from rlfuse.config import RewardSection, build_config, read_settings
from rlfuse.data import Task, read_tasks
from rlfuse.rewards import _custom, register
from rlfuse.rollout._reward import Reward, default_reward, make_reward
from rlfuse.train._eval import read_eval
from support.in_process import make_job, run_here, train_in_folder
from support.runs import metrics_of
from support.tiny_models import save_checkpoint


def task(answer, **fields):
    prompt = ({"role": "user", "content": "?"},)
    return Task(prompt=prompt, answer=answer, origin="t.jsonl, line 4", **fields)


def configured(*words, function=None, tasks=None):
    config = build_config(read_settings(None, [f"reward.{word}" for word in words]))
    return make_reward(config.reward, tasks or [task("1")], [], function)


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    monkeypatch.setattr(_custom, "_registered", {})


@pytest.mark.parametrize(
    ("answers", "name"),
    [
        (["1", "-2.5", "1,200", "n/a"], "numeric"),
        (["9 (apples)", "$18", "25%"], "numeric"),
        (["1", "yes", "no"], "exact"),
        (["2024-01-02", "3, 1, 2", "Apollo 11", "H2O", "(3+4)*2"], "exact"),
        (["1", "2", "Mrs. Lee"], "equivalent"),
        (["A", "(D)"], "equivalent"),
        (["1", "2", "A"], "equivalent"),
        (["A", "Ann"], "exact"),
        (["9 (apples)", "yes", "no"], "equivalent"),
        (["x^2 + 1", "(1, 2)", "none"], "equivalent"),
        ([r"\frac{1}{4}", "6", "10"], "equivalent"),
        ([r"$\frac{3}{4}$", "yes", "no"], "equivalent"),
    ],
)
def test_the_default_suits_the_answers(answers, name):
    assert default_reward(list(map(task, answers)))[0] == name


def test_the_default_suits_the_layout():
    assert default_reward([task("1", source="openai/gsm8k")])[0] == "gsm8k"
    assert default_reward([task(gold, extra={"chain": ""}) for gold in "12C"])[0] == "calc_x"
    listed = read_tasks([{"prompt": "?", "reward_model": {"ground_truth": ["2"]}}])
    assert default_reward(list(listed))[0] == "numeric"


def test_the_run_says_what_it_chose_and_a_named_reward_that_pays_nothing():
    tasks = [task(gold) for gold in (r"$\frac{3}{4}$", "$x=3$ or $x=5$", "9 (apples)", "none")]
    (note,) = configured("workers=0", tasks=tasks).notes
    assert note.startswith(r"Chose reward equivalent: some right answers are LaTeX, such as $\frac")
    (note,) = configured("name=exact", tasks=tasks).notes
    assert "exact gives nothing for 3 of 4" in note
    assert "t.jsonl, line 4" in note
    assert not configured("name=exact", "check_answers=false", tasks=tasks).notes


def test_a_chosen_reward_that_pays_nothing_is_refused():
    with pytest.raises(ValueError, match=r"exact gives nothing for 1 of 1 .*with reward\.name"):
        configured(tasks=[task("<think>So.</think>Paris")])


@pytest.mark.parametrize("released", [False, True])
def test_a_run_resumes_and_is_scored_with_the_reward_that_it_chose(tmp_path, released):
    rows = "".join(f'{{"prompt": "{n}", "answer": "$\\\\sqrt{{{n}}}$"}}\n' for n in range(4))
    (tmp_path / "t.jsonl").write_text(rows)
    given = {"model.path": save_checkpoint(tmp_path), "data.train": str(tmp_path / "t.jsonl")}
    given |= {"run.dir": str(tmp_path / "run"), "rollout.max_new_tokens": 2, "train.steps": 1}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rlfuse.rollout._reward.default_reward", lambda *_: ("exact", None))
        train_in_folder(given)
    if released:
        (tmp_path / "run/resolved.yaml").rename(tmp_path / "run/config.yaml")

    assert read_eval(given["run.dir"], [])[0].reward.name == "exact"
    train_in_folder(given | {"train.steps": 2, "reward.name": None})
    assert len(metrics_of(tmp_path / "run")) == 2
    assert "Warning: reward exact gives nothing" in make_job(given).description


@pytest.mark.parametrize(("answer", "message"), [("n/a", "isn't a number"), ("", "answer_key")])
def test_an_unreadable_gold_answer_is_reported_with_its_row(answer, message):
    with pytest.raises(ValueError, match=f"t.jsonl, line 4: .*{message}"):
        Reward("numeric").check([task("1"), task(answer)])


def test_a_function_from_a_file_gets_verls_arguments(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(
        "def compute_score(data_source, solution_str, ground_truth, extra_info=None, bonus=0):\n"
        "    seen = (data_source, solution_str, ground_truth, extra_info)\n"
        "    return {'score': bonus + (seen == ('set', 'text', 'gold', {'id': 1}))}\n"
    )
    monkeypatch.chdir(tmp_path)
    pickled = pickle.dumps(Reward("mine.py:compute_score", {"bonus": 0.5}))
    monkeypatch.chdir(tmp_path.parent)
    assert pickle.loads(pickled)(task("gold", source="set", extra={"id": 1}), "text") == 1.5


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "doesn't exist"),
        ("def other(): pass", r"no 'score'; it has \['other'\]"),
        ("def score(text): pass", "must take the keywords data_source, solution_str"),
        ("import absent_module", "failed to import: ModuleNotFoundError.*line 1"),
        ("def score(**_):\n  return 1 / 0", "line 4: .*ZeroDivisionError.*mine.py, line 2"),
        ("def score(**_): return '1'", "must return a number"),
        ("def score(**_): return {'acc': 1}", "a dict with 'score'"),
    ],
)
def test_a_bad_reward_file_is_explained(tmp_path, source, message):
    if source is not None:
        (tmp_path / "mine.py").write_text(source)
    with pytest.raises(ValueError, match=message):
        Reward(f"{tmp_path}/mine.py:score")(task("1"), "1")


def test_bad_names_and_options_are_explained():
    with pytest.raises(
        ValueError, match=r"gsm8k, numeric.* or file\.py:function.*did you mean numeric"
    ):
        Reward("numerik")
    with pytest.raises(ValueError, match="tolerence"):
        Reward("numeric", {"tolerence": 0.1})
    with pytest.raises(ValueError, match="tolerance must be"):
        Reward("numeric", {"tolerance": -1}).check([task("1")])


def test_none_is_a_missing_reward():
    assert math.isnan(Reward(lambda **_: None)(task("1"), "1"))


def test_good_accuracy_reports_unreadable_gold_answers_and_stops_on_time():
    tasks = list(read_tasks({"prompt": "?", "answer": a} for a in ("0.5", "no idea", "x^2", "?")))
    with pytest.raises(ValueError, match=r"row 2: .*can't read .*'no idea'\n.*row 4: .*\nCorrect"):
        configured("name=good_accuracy", "workers=1", tasks=tasks)

    reward = Reward("good_accuracy", config=RewardSection(timeout=4, workers=1))
    texts = [(0, "1/2"), (1, "no idea"), (0, "$9^{9^{9^{9^{9}}}}$")]
    right, unreadable, slow = reward.score([(tasks[row], text) for row, text in texts])
    reward.close()
    assert right.value == 1
    assert math.isnan(unreadable.value)
    assert "can't read" in unreadable.error
    assert "timed out" in slow.error


def test_without_the_check_an_unreadable_gold_answer_is_a_missing_reward():
    reward = configured("name=numeric", "check_answers=false", tasks=[task("n/a")])
    (score,) = reward.score([(task("n/a"), "n/a")])
    assert math.isnan(score.value)
    assert "isn't a number" in score.error


def test_a_registered_function_travels_with_the_reward():
    @register("length")
    async def length(solution_str, scale, **_):
        return scale * len(solution_str)

    pickled = pickle.dumps(configured("name=length", "kwargs.scale=2"))
    _custom._registered.clear()
    assert pickle.loads(pickled)(task("1"), "abc") == 6
    with pytest.raises(ValueError, match="built-in"):
        register("exact")


def test_a_file_registers_names(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import threading\nfrom rlfuse.rewards import register\nlock = threading.Lock()\n"
        "@register('seven')\ndef score(**_):\n    with lock: return 7\n"
    )
    assert configured(f"files=[{tmp_path}/mine.py]", "name=seven")(task("1"), "") == 7


def test_parts_are_weighted_and_each_is_a_metric(tmp_path):
    (tmp_path / "mine.py").write_text(
        "def size(solution_str, unit, **_):\n"
        "    return {'score': len(solution_str) / unit, 'first': solution_str[0] == '<'}\n"
    )
    reward = configured(
        "name=numeric",
        "parts.format=0.25",
        f"parts.long.name={tmp_path}/mine.py:size",
        "parts.long.weight=-0.5",
        "parts.long.kwargs.unit=17",
    )
    texts = ["<think></think><answer>1</answer>.", "<think>!</think><answer>1</answer>", ""]
    plain, formed, broken = reward.score([(task("1"), text) for text in texts])
    assert (plain.value, formed.value) == (1 - 0.5 * 2, 1 + 0.25 - 0.5 * 2)
    assert formed.metrics == {
        "reward/part/numeric": 1,
        "reward/part/format": 1,
        "reward/part/long": 2,
        "reward/part/long/first": 1,
        "reward/timed_out": 0,
    }
    assert math.isnan(broken.value)
    assert "mine.py:size failed: IndexError" in broken.error
    assert "reward/part/long" not in broken.metrics


def test_a_structured_ground_truth_reaches_the_function_as_it_was():
    (row,) = read_tasks([{"prompt": "?", "reward_model": {"ground_truth": {"target": ["a"]}}}])
    reward = configured("workers=0", function=lambda ground_truth, **_: len(ground_truth["target"]))
    assert reward(row, "") == 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("parts.format=high", "parts.format.weight must be a finite number"),
        ("parts.format.wieght=1", "not 'wieght'"),
        ("parts.fromat=1", "did you mean format"),
        ("name=numeric parts.numeric=1", "has the label of reward.name"),
        ("parts.numeric=1 kwargs.tolerance=1", "reward.kwargs are for reward.name"),
        ("cache_ttl=5", "cache_ttl needs reward.cache"),
        ("workers=0 timeout=5", "workers can't be 0"),
        ("timeout=5", "timeout would do nothing"),
        ("files=[mine.txt]", "must name Python files"),
    ],
)
def test_bad_reward_keys(words, message):
    with pytest.raises(ValueError, match=message):
        configured(*words.split())


@pytest.mark.parametrize("policy", ["lru", "lfu", "fifo", "random", "adaptive"])
def test_the_cache_is_keyed_by_all_that_the_function_sees_and_keeps_no_failure(policy):
    calls = []

    def counted(solution_str, **_):
        calls.append(solution_str)
        return {"none": None, "a": 1, "b": 0}[solution_str]

    reward = configured(f"cache={policy}", "workers=0", function=counted)
    others = [task("2"), task("1", source="s"), task("1", extra={"x": 1})]
    batch = [(task("1"), text) for text in ("a", "a", "b", "none", "raises")]
    batch += [(other, "a") for other in others]
    first, second = reward.score(batch), reward.score(batch)
    assert calls == ["a", "b", "none", "raises", "a", "a", "a", "none", "raises"]
    assert sum(score.metrics["reward/cache_hit_rate"] for score in first) == 1
    assert [score.metrics["reward/cache_hit_rate"] for score in second] == [1, 1, 1, 0, 0, 1, 1, 1]
    assert [score.value for score in second[:3]] == [1, 1, 0]


def test_the_caches_size_and_ttl_apply():
    def hit_rates(*words):
        reward = pickle.loads(pickle.dumps(configured("cache=lru", *words)))
        scores = [reward.score([(task("1"), text)])[0] for text in "aaba"]
        return [score.metrics["reward/cache_hit_rate"] for score in scores]

    assert hit_rates() == [0, 1, 0, 1]
    assert hit_rates("cache_size=1") == [0, 1, 0, 0]
    assert hit_rates("cache_ttl=1e-9") == [0, 0, 0, 0]


def test_a_run_counts_missing_rewards_and_stops_when_all_are(tmp_path):
    settings = {
        "model.path": save_checkpoint(tmp_path),
        "train.steps": 1,
        "train.prompts_per_step": 2,
        "algorithm.num_generations": 4,
        "rollout.max_new_tokens": 3,
        "reward.cache": "lru",
        "reward.parts.format": 0.5,
    }
    rows = [{"prompt": "?", "divisor": divisor} for divisor in (1, 0)]

    def share(extra_info, **_):
        return 1 / extra_info["divisor"]

    run = run_here(make_job(settings, train_data=rows, val_data=rows, reward=share))
    expected = {"reward/missing": 4, "reward/mean": 1, "reward/part/share": 1}
    assert expected.items() <= run.metrics[0].items()
    assert "reward/cache_hit_rate" in run.metrics[0]
    with pytest.raises(ValueError, match=r"every reward .* row 1: reward share .*ZeroDivision"):
        run_here(make_job(settings, train_data=rows[1:], val_data=rows, reward=share))
