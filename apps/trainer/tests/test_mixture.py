import json
from pathlib import Path

import pytest
from datasets import Dataset

from grpokit.cli.errors import UsageError
from grpokit.cli.job import Job
from grpokit.cli.mixture import load_mixture

A, B = {"path": "a.csv"}, {"path": "b.jsonl"}


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.csv").write_text("prompt;answer\n" + "".join(f"a{i};{i}\n" for i in range(10)))
    Path("b.jsonl").write_text("".join(json.dumps({"prompt": f"b{i}", "level": i}) + "\n" for i in range(4)))
    Path("numbers.jsonl").write_text('{"prompt": "c", "answer": 1}')
    Path("uneven.jsonl").write_text('{"prompt": "c", "answer": 1}\n{"prompt": "d", "answer": "x"}')


def load(entries, splits=("train",), seed=0, **settings):
    return [list(rows) for rows in load_mixture(Job(datasets=json.dumps(entries), **settings), splits, seed)]


def test_files_join_in_order_and_lack_each_others_columns():
    [rows] = load([A | {"fraction": 1}, B | {"fraction": 2}])
    assert [row["prompt"] for row in rows] == ["a0", "a1", "b0", "b1", "b2", "b3"]
    assert [(row["solution"], row["level"]) for row in rows[1:3]] == [("1", None), (None, 0)]


def test_a_column_joins_whatever_its_case_in_each_dataset():
    Dataset.from_list([{"Prompt": "h", "Answer ": "9"}]).save_to_disk("saved")
    [rows] = load([{"path": "saved"}, A | {"columns": ["PROMPT", "Answer"]}])
    assert [(row["prompt"], row["solution"]) for row in rows[:2]] == [("h", "9"), ("a0", "0")]


def test_a_name_that_fits_two_columns_is_refused():
    Dataset.from_list([{"Prompt": "a", "PROMPT": "b"}]).save_to_disk("saved")
    with pytest.raises(UsageError, match="'prompt' could mean 'Prompt' or 'PROMPT'"):
        load([{"path": "saved"}])
    assert load([{"path": "saved"}], prompt_column="PROMPT")[0][0]["prompt"] == "b"


@pytest.mark.parametrize(("size", "count"), [(0.5, 7), (3.0, 3)])
def test_the_seed_alone_chooses_the_test_rows(size, count):
    runs = [load([A, B], ("train", "test"), seed, test_split_size=size) for seed in (1, 1, 2)]
    training, test = runs[0]
    assert runs[0] == runs[1] != runs[2]
    assert len(test) == count
    assert len({row["prompt"] for row in training + test}) == len(training + test) == 14


@pytest.mark.parametrize(
    ("entries", "settings", "message"),
    [
        (["a.csv"], {}, "Give a list of entries"),
        ([A, {"name": "x"}], {}, "Entry 2 of datasets has no path"),
        ([A | {"fracton": 1}], {}, "Did you mean fraction"),
        ([A | {"fraction": -1}], {}, "fraction: -1"),
        ([A | {"fraction": 1}, B], {}, "to every entry"),
        ([A | {"fraction": 1}], {"streaming": True}, "which a stream lacks"),
        ([A], {"streaming": True, "test_split_size": 0.1}, "cannot split a stream"),
        ([A], {"test_split_size": 10}, "below 10 rows"),
        ([A], {"splits": ["train", "test"]}, "Set test_split_size"),
        ([A | {"split": "test"}], {}, "single file, so `split`"),
        ([A | {"columns": ["prompt", "x"]}], {}, "no column 'x'"),
        ([A | {"columns": ["answer"]}], {}, "no column 'prompt'"),
        ([A, {"path": "numbers.jsonl"}], {}, "disagree on a column's type"),
        ([{"path": "uneven.jsonl"}], {}, "need one type"),
    ],
)
def test_a_mistake_is_named(entries, settings, message):
    with pytest.raises(UsageError, match=message):
        load(entries, **settings)
