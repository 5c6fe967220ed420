import json
from pathlib import Path

import pytest
from datasets import Dataset

from grpokit.cli.job import Job
from grpokit.data.files.mixture import load_mixture
from grpokit.errors import UsageError

A, B = {"path": "a.csv"}, {"path": "b.jsonl"}


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.csv").write_text("prompt;answer\n" + "".join(f"a{i};{i}\n" for i in range(10)))
    Path("b.jsonl").write_text("".join(json.dumps({"prompt": f"b{i}", "level": i}) + "\n" for i in range(4)))


def load(entries, splits=("train",), seed=0, **settings):
    return [list(rows) for rows in load_mixture(Job(datasets=json.dumps(entries), **settings), splits, seed)]


def test_files_join_in_order_and_lack_each_others_columns():
    [rows] = load([A | {"fraction": 1}, B | {"fraction": 2}])
    assert [row["prompt"] for row in rows] == ["a0", "a1", "b0", "b1", "b2", "b3"]
    assert [(row["solution"], row["level"]) for row in rows[1:3]] == [("1", None), (None, 0)]


@pytest.mark.parametrize("streaming", [False, True])
def test_values_keep_their_types_and_keys(streaming):
    rows = [
        {"prompt": [{"role": "assistant", "content": "c", "name": None}], "solution": 1, "facts": {"a": 1}},
        {"prompt": "d", "solution": 0.5, "facts": {"b": "2020-01-02", "c": None}},
    ]
    Path("c.jsonl").write_text("\n".join(map(json.dumps, rows)))
    [mixed] = load([{"path": "c.jsonl"}, {"path": "csv", "data_files": "a.csv"}], streaming=streaming)
    assert json.dumps([{name: row[name] for name in rows[0]} for row in mixed[:2]]) == json.dumps(rows)
    assert [row["solution"] for row in mixed[2:]] == list("0123456789")


def test_data_dir_and_data_files_choose_the_files():
    Path("all/hard").mkdir(parents=True)
    for name, answer in [("easy", "NA"), ("hard/1", "007"), ("hard/2", "1.10")]:
        Path(f"all/{name}.csv").write_text(f"prompt,answer\nq,{answer}\n")
    entries = [{"data_dir": "hard"}, {"data_files": "easy.csv"}, {"data_dir": "hard", "data_files": ["2.csv"]}]
    [rows] = load([{"path": "all"} | entry for entry in entries])
    assert [row["solution"] for row in rows] == ["007", "1.10", "NA", "1.10"]


def test_an_entry_may_have_an_encoding_of_its_own():
    for encoding in ("cp1251", "utf-8"):
        Path(f"{encoding}.csv").write_text("prompt\nЩи\n", encoding=encoding)
    entries = [{"path": "cp1251.csv"}, {"path": "utf-8.csv", "encoding": "utf-8"}]
    assert load(entries, dataset_encoding="cp1251") == [[{"prompt": "Щи"}] * 2]


def test_a_shuffled_stream_draws_on_every_dataset_from_the_start():
    Path("long.csv").write_text("prompt\n" + "".join(f"long{i}\n" for i in range(1500)))
    [stream] = load_mixture(Job(datasets=json.dumps([{"path": "long.csv"}, A]), streaming=True), ["train"], 0)
    first, again, other = ([row["prompt"] for row in stream.shuffle(seed)] for seed in (1, 1, 2))
    assert first == again != other
    assert sorted(first) == sorted(row["prompt"] for row in stream)
    assert {prompt[0] for prompt in first[:20]} == {"l", "a"}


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
    whole = Dataset.from_dict({"prompt": [row["prompt"] for row in load([A, B])[0]]})
    assert [row["prompt"] for row in test] == whole.train_test_split(count, seed=1)["test"][:]["prompt"]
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
        ([A | {"encoding": "ansi1"}], {}, "encoding of entry 1 of datasets is 'ansi1', which is not a text encoding"),
    ],
)
def test_a_mistake_is_named(entries, settings, message):
    with pytest.raises(UsageError, match=message):
        load(entries, **settings)
