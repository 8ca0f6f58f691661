import json
import pickle
import sys
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rlfuse.config import DataSection
from rlfuse.data import load_splits, preview, read_tasks


def rows(count, start=0, text="?"):
    return [{"prompt": f"{text}{n}", "answer": str(n)} for n in range(start, start + count)]


def save(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix == ".csv":
        path.write_text(
            "prompt,answer\n" + "".join("{prompt},{answer}\n".format(**r) for r in rows)
        )
    else:
        path.write_text(
            json.dumps(rows) if path.suffix == ".json" else "\n".join(map(json.dumps, rows))
        )
    return str(path)


def answers(tasks):
    return [int(task.answer) for task in tasks]


def test_the_held_out_tasks_are_those_of_the_first_release(tmp_path):
    train, val = load_splits(DataSection(train=save(tmp_path / "t.jsonl", rows(200))))
    order = np.random.default_rng(0).permutation(200).tolist()
    assert (answers(train), answers(val)) == (sorted(order[32:]), order[:32])


def test_stored_tasks_are_a_sequence_that_outlives_its_file(tmp_path):
    path = tmp_path / "t.jsonl"
    config = DataSection(train=save(path, rows(9)), val=str(path), val_size=2)
    expected = list(read_tasks(path))
    train, val = load_splits(config)
    path.unlink()
    assert [train[3], train[-1], *train[1:3], *val] == [expected[i] for i in (3, 8, 1, 2, 0, 1)]
    assert pickle.loads(pickle.dumps(train)) == expected
    with pytest.raises(IndexError):
        train[9]


def test_rows_from_python_may_hold_functions():
    train, _ = load_splits(DataSection(), ({**row, "check": lambda: 7} for row in rows(4)))
    assert train[0].extra["check"]() == 7


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "parquet"])
def test_a_large_file_is_not_held_as_python_objects(tmp_path, suffix):
    config = DataSection(train=save(tmp_path / f"t.{suffix}", rows(2000, text="x" * 3000)))
    next(read_tasks(config.train))  # imports aren't the subject
    tracemalloc.start()
    try:
        train, val = load_splits(config)
        held, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(train) + len(val) == 2000
    assert held < 300_000
    assert peak < 2_000_000  # of 6 MB


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    module = pytest.importorskip("datasets")
    monkeypatch.setattr(module.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(module.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(module.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return module


@pytest.fixture
def repository(tmp_path):
    """A folder laid out as a hub data set with two configs."""
    folder = tmp_path / "sums"
    card = "---\nconfigs:\n"
    for config, start in (("easy", 0), ("hard", 100)):
        save(folder / config / "train.parquet", rows(5, start))
        save(folder / config / "test.parquet", rows(2, start + 50))
        card += f"- config_name: {config}\n  data_dir: {config}\n"
    (folder / "README.md").write_text(card + "---\n")
    return str(folder)


def test_a_hub_name_goes_to_datasets_with_its_config_and_splits(datasets, repository, monkeypatch):
    real, mirror = datasets.load_dataset, {"owner/sums-v0.1": repository}
    monkeypatch.setattr(datasets, "load_dataset", lambda name, *rest: real(mirror[name], *rest))
    name = "owner/sums-v0.1"
    train, val = load_splits(DataSection(train=name, val=f"hf:{name}", hub_config="hard"))
    assert (answers(train), answers(val)) == ([100, 101, 102, 103, 104], [150, 151])
    assert (train[1].source, train[1].origin) == (name, f"{name}, split train, row 2")
    swapped = DataSection(train=name, hub_config="easy", train_split="test", val_split="train")
    assert list(map(answers, load_splits(swapped))) == [[50, 51], [0, 1, 2, 3, 4]]


def test_a_wrong_config_split_or_name_is_explained(datasets, repository):
    with pytest.raises(ValueError, match=r"easy.*hard.*data\.hub_config"):
        load_splits(DataSection(train=repository))
    with pytest.raises(ValueError, match=r"no split dev; set data\.val_split .*'test'"):
        load_splits(DataSection(train=repository, hub_config="easy", val_split="dev"))
    with pytest.raises(ValueError, match="owner/absent can't be read as a file, or a hub data"):
        load_splits(DataSection(train="owner/absent"))


def test_a_folder_from_save_to_disk(datasets, tmp_path):
    datasets.Dataset.from_list(rows(3)).save_to_disk(str(tmp_path / "saved"))
    assert answers(read_tasks(tmp_path / "saved")) == [0, 1, 2]


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("data/trian.jsonl", "did you mean data/train.jsonl"),
        ("data/train", "hub name"),
        ("dta/train.jsonl", "hub name"),
        ("dta/train.jsnl", "hub name"),
        ("arithmetics", "did you mean arithmetic"),
        ("gsm8k", "owner/name"),
    ],
)
def test_a_mistyped_file_is_not_looked_up_on_the_hub(tmp_path, monkeypatch, name, hint):
    save(tmp_path / "data" / "train.jsonl", rows(1))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(ValueError, match=f"{name} doesn't exist; .*{hint}"):
        load_splits(DataSection(train=name))


def test_a_hub_name_without_datasets_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(ImportError, match=r"rlfuse\[train\]"):
        load_splits(DataSection(train="owner/sums"))


@pytest.mark.parametrize("key", ["hub_config", "train_split", "val_split", "decimal_mark"])
def test_a_key_that_does_not_apply_is_an_error(key):
    with pytest.raises(ValueError, match=f"data.{key} is for "):
        load_splits(DataSection(**{key: "comma"}))


def test_the_preview_has_every_task_as_it_is_sent(tmp_path):
    path = save(tmp_path / "t.csv", rows(2))
    shown = list(preview(DataSection(train=path, system_prompt="S", prompt_template="<{prompt}>")))
    system = {"role": "system", "content": "S"}
    assert shown == [
        {"prompt": [system, {"role": "user", "content": f"<?{n}>"}], "answer": str(n)}
        for n in range(2)
    ]


def test_commas_join_several_sources(tmp_path):
    names = [save(tmp_path / "a.jsonl", rows(2)), save(tmp_path / "b.csv", rows(1, 2))]
    tasks = list(read_tasks(", ".join(names)))
    assert (answers(tasks), [task.source for task in tasks]) == ([0, 1, 2], ["a", "a", "b"])
    assert answers(read_tasks(save(tmp_path / "a,b.jsonl", rows(1)))) == [0]
