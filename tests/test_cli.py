import json
import subprocess
import sys

import pytest

from rlfuse.cli import main
from support.tiny_models import save_checkpoint


def python(code):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)


def test_data_prints_messages_and_answers(tmp_path, capsys):
    path = tmp_path / "tasks.jsonl"
    path.write_text('{"text": "[b]1 + 1?", "answer": 2}\n')
    assert main(["data", str(path), "data.prompt_key=text"]) == 0
    assert json.loads(capsys.readouterr().out) == {
        "prompt": [{"role": "user", "content": "[b]1 + 1?"}],
        "answer": "2",
    }


def test_data_takes_the_other_data_keys(tmp_path, capsys):
    path = tmp_path / "tasks.csv"
    path.write_text("Question;Answer\n1 + 1?;2\n")
    words = ["data.system_prompt=Costs ${price}: ???", "data.prompt_template={prompt} Be brief."]
    assert main(["data", str(path), *words]) == 0
    assert json.loads(capsys.readouterr().out)["prompt"] == [
        {"role": "system", "content": "Costs ${price}: ???"},
        {"role": "user", "content": "1 + 1? Be brief."},
    ]


def test_a_dry_run_prints_the_layout_and_writes_nothing(tmp_path, monkeypatch, capsys):
    model = save_checkpoint(tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    words = [f"model.path={model}", "--dry-run", "--gpus", "8", "train.learners=7"]
    assert main(["train", *words]) == 0
    assert "7 learners" in capsys.readouterr().out
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["data", "absent.jsonl"], "absent.jsonl doesn't exist"),
        (["data", "arithmetic", "train.lr=1"], "expected data.prompt_key=COLUMN"),
        (["data", "arithmetic", "data.promt_key=a"], "did you mean data.prompt_key?"),
        (["train", "--gpus", "8"], "need --dry-run"),
        (["train", "absent.yaml"], "the config file absent.yaml doesn't exist"),
        (["train", "train.lr=1", "fast"], "expected key=value, got 'fast'"),
    ],
)
def test_a_mistake_is_one_line_and_status_1(arguments, message, capsys):
    assert main(arguments) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_a_mistyped_key_is_answered_before_ray_or_transformers_is_imported():
    done = python(
        "import sys; from rlfuse.cli import main; main(['train', 'train.step=3']);"
        "print('ray' in sys.modules, 'transformers' in sys.modules)"
    )
    assert "did you mean train.steps?" in done.stderr
    assert done.stdout == "False False\n"


def test_without_the_extra_training_names_it_and_the_rest_imports():
    done = python(
        "import sys; sys.modules.update(dict.fromkeys("
        "['ray', 'transformers', 'omegaconf', 'rich', 'pyarrow', 'yaml']));"
        "import rlfuse.models, rlfuse.rewards; from rlfuse.cli import main;"
        "sys.exit(main(['train']))"
    )
    assert done.returncode == 1
    assert done.stderr.startswith("rlfuse: error: training needs")
    assert "rlfuse[train]" in done.stderr


def test_data_stops_quietly_when_its_reader_does(tmp_path):
    path = tmp_path / "tasks.jsonl"
    path.write_text('{"prompt": "a", "answer": 1}\n' * 20_000)
    command = [sys.executable, "-m", "rlfuse", "data", path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert json.loads(process.stdout.readline())["answer"] == "1"
        process.stdout.close()
        assert process.stderr.read() == b""
