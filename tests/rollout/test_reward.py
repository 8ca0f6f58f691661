import math
import pickle

import pytest

from rlfuse.data import Task
from rlfuse.rollout._reward import Reward, default_reward


def task(answer, **fields):
    prompt = ({"role": "user", "content": "?"},)
    return Task(prompt=prompt, answer=answer, origin="t.jsonl, line 4", **fields)


def test_the_default_suits_the_answers():
    assert default_reward([task("1", source="openai/gsm8k")]) == "gsm8k"
    assert default_reward([task("1"), task("2"), task("n/a")]) == "numeric"
    assert default_reward([task("1"), task("yes"), task("no")]) == "exact"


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
        ("def other(): pass", r"no function 'score'; it has \['other'\]"),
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
    with pytest.raises(ValueError, match=r"exact, gsm8k, numeric or file\.py:function"):
        Reward("numerik")
    with pytest.raises(ValueError, match="tolerence"):
        Reward("numeric", {"tolerence": 0.1})
    with pytest.raises(ValueError, match="tolerance must be"):
        Reward("numeric", {"tolerance": -1}).check([task("1")])


def test_none_is_a_missing_reward():
    assert math.isnan(Reward(lambda **_: None)(task("1"), "1"))
