import csv
import io
import json
import random
import unicodedata

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rlfuse.data import _files, _tables, _text, read_tasks

ROWS = [("What is 17 * 3?", "51"), ('Caf\u00e9; "half", or\nmore?', "0.5"), ("Agent?", "007")]
OBJECTS = [{"question": question, "answer": answer} for question, answer in ROWS]


def table(rows=ROWS, header=("question", "answer"), **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows([header, *rows])
    return text.getvalue()


def parquet(rows):
    file = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), file)
    return file.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(content, name="t.csv", **options):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return [(task.prompt[-1]["content"], task.answer) for task in read_tasks(path, **options)]

    return read


TABLES = {
    "clean": table(),
    "byte-order mark": table().encode("utf-8-sig"),
    "excel's unicode text": table(delimiter="\t").encode("utf-16"),
    "crlf": table().replace("\n", "\r\n"),
    "cr": table().replace("\n", "\r"),
    "semicolons": table(delimiter=";"),
    "tabs": table(delimiter="\t"),
    "all quoted": table(quoting=csv.QUOTE_ALL),
    "header case": table(header=(" QUESTION", "Answer ")),
    "blank rows": "\n" + table([ROWS[0], (), ("", ""), (" ",), *ROWS[1:]]) + ",\n\n",
    "title": 'Maths, "week 3\n\n' + table(),
    "title that is a column's name": "Question,\nPrompt,v2\n" + table(),
    "sep line": "sep=;\n" + table(delimiter=";"),
    "trailing separators": table([(*row, "") for row in ROWS]),
    "unnamed index": table([(i, *r) for i, r in enumerate(ROWS)], ("", "question", "answer")),
    "joined": table(ROWS[:1]) + "\ufeff" + table(ROWS[1:]),
    "code fence": f"```csv\n{table()}```\n",
    "decomposed accents": unicodedata.normalize("NFD", table()),
}


@pytest.mark.parametrize("name", ["t.csv", "t.TSV"])
@pytest.mark.parametrize("form", TABLES)
def test_a_table_as_people_save_it_reads_like_the_clean_one(read, form, name):
    assert read(TABLES[form], name) == ROWS


@pytest.mark.parametrize(
    ("cell", "mark", "answer"),
    [
        ("1,000", None, "1000"),
        ("-1,234.50", None, "-1234.50"),
        ("007", None, "007"),
        ("12.0", None, "12"),
        ("1.25E+03", None, "1250"),
        ("5E-01", None, "0.5"),
        ("\u22125", None, "-5"),
        ("\uff15\uff11", None, "51"),
        ("9007199254740993", None, "9007199254740993"),
        ("1e5", None, "1e5"),
        ("None", None, "None"),
        ("(1,2)", None, "(1,2)"),
        ("1,2", "point", "1,2"),
        ("1,000", "comma", "1"),
        ("1.234,5", "comma", "1234.5"),
        ("1\u00a0234,5", "comma", "1234.5"),
    ],
)
def test_a_spreadsheets_numbers(read, cell, mark, answer):
    assert read(table([("?", cell)]), decimal_mark=mark) == [("?", answer)]


def test_a_decimal_point_elsewhere_settles_a_thousands_comma(read):
    assert read("prompt;answer\na;1,000\nb;0.5\n") == [("a", "1000"), ("b", "0.5")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("prompt,answer\na,1,000\n", "line 2: 3 cells under 2 column names; put quotes"),
        ("prompt,answer,note\na,1,000,\n", "line 2: 4 cells under 3"),
        ('title\nprompt,answer\n"a\nb",1\n"c,2\nd,3\n', "line 5: a cell begins with a quote"),
        ("prompt;answer\na;1,000\n", "line 2: .*data.decimal_mark"),
        ("prompt\tanswer\na\t1.000\nb\t0,5\n", "line 2: .*data.decimal_mark"),
        ("prompt,answer\na,(12.5)\n", "line 2: .*may be negative"),
        ("prompt,answer\na,#DIV/0!\n", "line 2: .*spreadsheet error"),
        ("prompt,answer\na,1\nb\n", "line 3: no answer"),
        ("prompt,answer\n,1\n", "line 2: no prompt: 'prompt' is empty"),
        ("prompt,answer\na,1\nTotal,1\n", "line 3: .*row of totals"),
        ("prompt,answer,Answer\n", "line 1: two columns are named 'answer'"),
        ("text,label\nHi,greeting\nWhy,question\nNo,reply\n", "begins 'text,label'.*prompt_key"),
        ("a,b,c\nWhy?,question,answer\nNo,reply,none\n", "begins 'a,b,c'.*prompt_key"),
        ("word\nanswer\nproblem\nriddle\n", "begins 'word'.*prompt_key"),
        ("question,answer,result\na,4,pass\nb,,fail\n", "line 3: no answer, though"),
        ("text,answer\na,1\n", "no header .*'text,answer'.*data.prompt_key"),
        ("prompt\n\"[{'role': 'user'}]\"\n", "line 2: .*must hold JSON"),
        (b"prompt,answer\na,1\ncaf\xe9,2\n", "line 3: not UTF-8"),
        (table().encode("utf-16-le"), "line 1: not UTF-8"),
        (table().encode("utf-16")[:-1], "damaged text"),
        (b"PK\x03\x04", "workbook"),
        ("prompt,answer\n", "has no tasks"),
    ],
)
def test_a_bad_table_gets_its_cause_and_line(read, content, message):
    with pytest.raises(ValueError, match=rf"t\.csv.*{message}"):
        read(content)


def test_cells_hold_messages_and_verls_objects_as_json(read):
    messages = json.dumps([{"role": "user", "content": "2 + 2?"}])
    content = table([(messages, '{"ground_truth": "4"}')], ("prompt", "reward_model"))
    assert read(content) == [("2 + 2?", "4")]


def test_a_tables_columns_by_name(read):
    content = "title\nText;Gold;answer\na;1;no\n"
    assert read(content, prompt_key="text", answer_key="gold") == [("a", "1")]


@pytest.mark.parametrize("chunk", [40, 2**16])
@pytest.mark.parametrize(
    "content",
    [
        json.dumps(OBJECTS),
        json.dumps(OBJECTS, indent=2).replace("\n", "\r\n").encode("utf-8-sig"),
        json.dumps(OBJECTS).removesuffix("]") + ",]",
        json.dumps({"version": 1, "data": OBJECTS}),
        "\n".join(map(json.dumps, OBJECTS)),
        "".join(json.dumps(row, indent=1) for row in OBJECTS),
    ],
    ids=["list", "indented", "trailing comma", "wrapped", "lines", "indented objects"],
)
def test_json(read, monkeypatch, content, chunk):
    monkeypatch.setattr(_files, "_CHUNK", chunk)
    assert read(content, "t.json") == ROWS


@pytest.mark.parametrize("name", ["t.jsonl", "t.csv"])
def test_a_json_list_under_another_name(read, name):
    assert read(json.dumps(OBJECTS, indent=1), name) == ROWS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[{"prompt": "a"},\n{"prompt":\n b}]', "line 3, row 2: not JSON"),
        ('[{"prompt": "a"}\n{"prompt": "b"}]', "line 2: expected a comma"),
        ('[{"prompt": "a"}', "line 1: expected a comma .* got the end of the file"),
        ('[{"prompt": "a"},\n{"text": "b"}]', "line 2, row 2: no prompt"),
        ('{"train": [{"prompt": "a"}], "test": []}', "expected the end of the file's one object"),
        ('// mine\n[{"prompt": "a"}]', "a comment"),
        ('[{"prompt": "\\ud83d"}]', "surrogate"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
        pytest.param('[{"answer": ' + "9" * 5000 + "}]", "thousands of digits", id="long"),
        (b'[{"prompt": "caf\xe9"}]', "row 1: not UTF-8"),
    ],
)
def test_bad_json_gets_its_cause_and_line(read, content, message):
    with pytest.raises(ValueError, match=rf"t\.json.*{message}"):
        read(content, "t.json")


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("t.jsonl", '{"prompt": "a"}\n{"prompt": "%s"}\n'),
        ("t.json", '[{"prompt": "a"},\n{"prompt": "%s"}]'),
        ("t.csv", "prompt\n%s\n"),
    ],
)
def test_the_limit_on_a_rows_size(read, name, form):
    assert len(read(form % ("x" * 200_000), name)[-1][0]) == 200_000
    with pytest.raises(ValueError, match=r"line 2.*limit of 16,777,216 characters"):
        read(form % ("x" * (_text.MAX_ROW + 1)), name)


def test_the_limit_holds_for_a_row_of_many_lines(read, monkeypatch):
    monkeypatch.setattr(_tables, "MAX_ROW", 100)
    with pytest.raises(ValueError, match="line 2: the row is longer"):
        read(table([("x\n" * 100, "1")]))


def test_streamed_json_equals_json_loads_wherever_the_pieces_end(tmp_path, monkeypatch):
    rng, path = random.Random(0), tmp_path / "t.json"
    values = [-1.5e-7, float("-inf"), None, True, '\U0001f600"\\],', [{"a": []}], 10**20]
    for _ in range(100):
        rows = [{"v": rng.choices(values, k=rng.randrange(5))} for _ in range(rng.randrange(4))]
        path.write_text(json.dumps(rows, indent=rng.choice([None, 1])))
        monkeypatch.setattr(_files, "_CHUNK", rng.randint(1, 30))
        assert [row for _, row in _files.json_rows(path)] == rows


@pytest.mark.parametrize(
    ("name", "clean"),
    [
        ("t.csv", table().encode()),
        ("t.tsv", table(delimiter="\t").encode("utf-16")),
        ("t.json", json.dumps({"data": OBJECTS}).encode()),
        ("t.jsonl", "\n".join(map(json.dumps, OBJECTS)).encode()),
        ("t.parquet", parquet(OBJECTS)),
    ],
    ids=["csv", "tsv", "json", "jsonl", "parquet"],
)
def test_a_damaged_file_is_read_or_named(read, name, clean):
    rng, messages = random.Random(0), []
    for _ in range(300):
        content = bytearray(clean)
        for _ in range(rng.randint(1, 4)):
            at = rng.randrange(len(content))
            content[at : at + rng.randrange(3)] = rng.choices(b'",;\t\n\r\0\xff[]{}\\:1 ', k=1)
        try:
            read(bytes(content), name)
        except ValueError as error:
            messages.append(str(error))
    assert 0 < len(messages) < 300
    assert all(name in message for message in messages)
