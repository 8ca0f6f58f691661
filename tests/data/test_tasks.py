import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rlfuse.config import DataSection
from rlfuse.data import Task, column_notes, ground_truth, preview, read_tasks

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "2 + 2?"}]
CLEAN = '{"prompt": "Caf\u00e9\u2028?", "answer": "007"}\n{"prompt": "b", "answer": 3}\n'


def jsonl(folder, *rows):
    path = folder / "tasks.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def parquet(folder, *rows):
    path = folder / "tasks.parquet"
    pq.write_table(pa.Table.from_pylist(list(rows)), path)
    return path


def read(source, **keys):
    return [(task.prompt[-1]["content"], task.answer) for task in read_tasks(source, **keys)]


@pytest.mark.parametrize("write", [jsonl, parquet])
@pytest.mark.parametrize(
    ("row", "prompt", "answer", "source", "extra"),
    [
        ({"prompt": "2 + 2?", "answer": 4.0, "id": 7}, CHAT[1:], "4", "tasks", {"id": 7}),
        ({"messages": CHAT, "ground_truth": "four"}, CHAT, "four", "tasks", {}),
        ({"Question": "2 + 2?", "Answer": 0}, CHAT[1:], "0", "tasks", {}),
        ({"prompt": "2 + 2?"}, CHAT[1:], "", "tasks", {}),
        (
            {"question": "2 + 2?", "answer": "So.\n#### -1,200"},
            CHAT[1:],
            "-1200",
            "openai/gsm8k",
            {},
        ),
        ({"prompt": "2 + 2?", "answer": "#### Title"}, CHAT[1:], "#### Title", "tasks", {}),
    ],
)
def test_layouts(tmp_path, write, row, prompt, answer, source, extra):
    (task,) = read_tasks(write(tmp_path, row))
    assert list(task.prompt) == prompt
    assert (task.answer, task.source, task.extra) == (answer, source, extra)


def test_verls_layout(tmp_path):
    row = {
        "data_source": "maths",
        "prompt": CHAT,
        "reward_model": {"ground_truth": "4"},
        "extra_info": {"index": 3},
    }
    (task,) = read_tasks(parquet(tmp_path, row))
    assert (task.answer, task.source, task.extra["index"]) == ("4", "maths", 3)


def test_verls_structured_ground_truth_is_json_text_and_stays_an_object_for_rewards():
    (task,) = read_tasks([{"prompt": "?", "reward_model": {"ground_truth": {"target": ["a"]}}}])
    assert (task.answer, ground_truth(task)) == ('{"target": ["a"]}', {"target": ["a"]})


def test_calc_xs_layout():
    row = {"id": "a", "question": "?", "chain": "...", "result": "25_000", "source": "calc"}
    (task,) = read_tasks([row])
    assert (task.answer, task.extra) == ("25000", {"id": "a", "chain": "...", "source": "calc"})


def test_openmanus_rows_read_whatever_their_last_message_and_ground_truth():
    prompt = [*CHAT, {"role": "assistant", "content": "OK."}]
    tasks = read_tasks(
        {"item_id": f"textcraft_{n}", "prompt": prompt, "reward_model": {"ground_truth": gold}}
        for n, gold in enumerate([None, [{"from": "gpt"}], "text"])
    )
    assert [(task.extra["item_id"], task.answer, list(task.prompt)) for task in tasks] == [
        ("textcraft_0", "", prompt),
        ("textcraft_1", '[{"from": "gpt"}]', prompt),
        ("textcraft_2", "text", prompt),
    ]


def test_columns_by_name():
    rows = [{"prompt": "no", "text": "yes", "answer": "no", "gold": {"value": 1.5}}]
    assert read(rows, prompt_key="text", answer_key="gold.value") == [("yes", "1.5")]
    with pytest.raises(ValueError, match="row 1: no answer under 'label'"):
        read(rows, answer_key="label")


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"Body": "Ann has 5.", "Question": "Left?", "Equation": "5-2"}, "Ann has 5.\n\nLeft?"),
        (
            {"question": "Who?", "context": ["One.", "Two."], "solution": "Ann"},
            "One.\nTwo.\n\nWho?",
        ),
        ({"problem": "Ann has 5. Left?", "body": "Ann has 5.", "context": None}, None),
        ({"question": "Left?", "context": r"So \boxed{3}", "passage": {"label": "3"}}, None),
        ({"question": "Who?", "choices": ["Al", "Bo"], "answer": "B"}, "Who?\n\nA. Al\nB. Bo"),
        ({"question": "Al or Bo?", "choices": ["Al", "Bo"], "answer": "Bo"}, "Al or Bo?\n\nAl\nBo"),
        ({"question": "2 or 1?", "options": ["A)1", "B)2"], "answer": "B"}, "2 or 1?\n\nA)1\nB)2"),
        ({"question": "Who? (A) Al (B) Bo", "choices": ["Al", "Bo"], "answer": "B"}, None),
        ({"question": "?", "choices": {"label": ["A"], "text": ["Al"]}}, "?\n\nA. Al"),
        ({"question": "Who?", "A": "Al", "B": "Bo", "answer": "B"}, "Who?\n\nA. Al\nB. Bo"),
        ({"question": "Who?", "choices": "['Al', 'Bo']", "answer": "B"}, "Who?\n\nA. Al\nB. Bo"),
        ({"question": "Who?", "choices": "[a] Al [b] Bo"}, "Who?\n\n[a] Al [b] Bo"),
        ({"question": "a + b?", "a": 1, "b": 2}, None),
    ],
)
def test_a_question_gets_the_rest_of_its_problem_but_no_solution(row, prompt):
    ((found, _),) = read([{"answer": 3, **row}])
    assert found == (prompt or row.get("question") or row["problem"])


def test_the_user_decides_where_the_rest_of_a_problem_goes(tmp_path):
    row = {"question": "Left?", "body": "Ann has 5.", "answer": 3}
    assert read([row], answer_key="body") == [("Left?", "Ann has 5.")]
    (task,) = read_tasks([row], prompt_key="question")
    assert "'body' isn't in the prompts" in column_notes(task, None)[0]
    assert not column_notes(task, "{extra.body}")
    assert not column_notes(*read_tasks([row]), None)
    assert "'input' isn't in" in column_notes(*read_tasks([{**row, "input": "Bo has 2."}]), None)[0]
    config = DataSection(train=str(jsonl(tmp_path, row)), prompt_template="{prompt} {extra.body}")
    assert next(preview(config))["prompt"][0]["content"] == "Left? Ann has 5."
    with pytest.raises(ValueError, match=r"row 1: .*count from 0 or 1"):
        read([{"question": "Who?", "choices": ["Al", "Bo"], "answer": 1}])


@pytest.mark.parametrize("gap", [{"answer": None}, {}])
def test_a_gap_is_not_filled_from_another_column(gap):
    full, lacking = {"prompt": "a", "answer": 4, "result": "pass"}, {"prompt": "b", "result": "no"}
    with pytest.raises(ValueError, match=r"row 2: no answer, though .*row 1 has one"):
        read([full, lacking | gap])
    with pytest.raises(ValueError, match=r"row 1: no answer, though .*row 2 has one"):
        read([lacking | gap, full])
    with pytest.raises(ValueError, match="row 2: no prompt"):
        read([{"question": "a", "problem": "1"}, {"question": None, "problem": "2"}])
    joined = [{"question": "a", "answer": 1}, {"problem": "b", "ground_truth": 2}]
    assert read(joined) == [("a", "1"), ("b", "2")]


@pytest.mark.parametrize("name", ["t.jsonl", "t.json"])
def test_a_number_is_read_as_it_was_written(tmp_path, name):
    written = ["6.022e23", "1e-400", "12345678901234567891.0", "0.1234567890123456789", '["2"]']
    (tmp_path / name).write_text("".join(f'{{"prompt": "?", "answer": {x}}}\n' for x in written))
    answers = [answer for _, answer in read(tmp_path / name)]
    assert answers == ["6022" + "0" * 20, *written[1:-1], "2"]


def test_a_32_bit_answer_gains_no_digits(tmp_path):
    table = pa.table({"prompt": ["?"], "answer": pa.array([0.1], pa.float32())})
    pq.write_table(table, tmp_path / "t.parquet")
    assert read(tmp_path / "t.parquet") == [("?", "0.1")]


def test_tasks_pass_through():
    task = Task(prompt=tuple(CHAT), answer="4")
    assert list(read_tasks([task])) == [task]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\n \n").encode(),
        CLEAN.rstrip().encode(),
    ],
    ids=["clean", "byte-order mark", "utf-16", "crlf", "blank lines", "no last newline"],
)
def test_files_as_people_save_them(tmp_path, content):
    path = tmp_path / "tasks.jsonl"
    path.write_bytes(content)
    assert read(path) == [("Caf\u00e9\u2028?", "007"), ("b", "3")]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"prompt": "a", "answer": ', "not JSON"),
        (b'{"prompt": "caf\xe9", "answer": 1}', "not UTF-8"),
        (b'["a", 1]', "expected an object"),
        (b'{"text": "a", "answer": 1}', r"no prompt.*\['text', 'answer'\].*data.prompt_key"),
        (b'{"prompt": " ", "answer": 1}', "the prompt is empty"),
        (b'{"prompt": 5, "answer": 1}', "text or a list of messages"),
        (b'{"prompt": [{"from": "human"}], "answer": 1}', "message 1 must have"),
        (b'{"prompt": [{"role": "assistant", "content": "4"}]}', "ends with an assistant"),
        (b'{"prompt": "a", "answer": [1, 2]}', "the answer must be text or a number"),
        (b'{"prompt": "a", "answer": NaN}', "no answer, though .*line 1 has one"),
    ],
)
def test_a_bad_row_is_named(tmp_path, line, message):
    path = tmp_path / "tasks.jsonl"
    path.write_bytes(b'{"prompt": "a", "answer": 1}\n\n' + line)
    with pytest.raises(ValueError, match=f"{re.escape(str(path))}, line 3: .*{message}"):
        read(path)


def test_a_bad_parquet_row_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"tasks\.parquet, row 2: no prompt"):
        read(parquet(tmp_path, {"prompt": "a"}, {"prompt": None}))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("absent.jsonl", None, "doesn't exist"),
        ("empty.jsonl", "\n", "has no tasks"),
        ("broken.parquet", "text", "not a readable Parquet file"),
    ],
)
def test_a_bad_file_is_named(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_text(content)
    with pytest.raises(ValueError, match=f"{name}.* {message}"):
        read(tmp_path / name)


def test_arithmetic_is_right_and_has_no_repeats():
    tasks = read("arithmetic")
    assert len(set(tasks)) == len(tasks) == 64
    for question, answer in tasks:
        assert sum(map(int, re.findall(r"\d+", question))) == int(answer)


def test_calc_xs_results_may_be_fractions_and_choices(tmp_path):
    rows = [{"question": "?", "chain": "...", "result": one} for one in ("3/7", "B", "12")]
    assert [answer for _, answer in read(jsonl(tmp_path, *rows))] == ["3/7", "B", "12"]


def test_openmanus_parquet_has_a_second_conversation_beside_the_prompt(tmp_path):
    row = {
        "data_source": "textcraft",
        "item_id": "textcraft_5",
        "conversations": [
            {"from": "human", "loss": None, "value": "Make a ladder."},
            {"from": "gpt", "loss": True, "value": "get 7 stick"},
        ],
        "prompt": CHAT,
        "reward_model": {"ground_truth": "", "style": "rule"},
        "extra_info": {"conversations": "[]", "index": 0, "split": "val"},
    }
    (task,) = read_tasks(parquet(tmp_path, row))
    assert list(task.prompt) == CHAT
    assert (task.source, task.extra["item_id"]) == ("textcraft", "textcraft_5")
