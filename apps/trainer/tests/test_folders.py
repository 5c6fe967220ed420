"""A folder gives the rows that its files give one by one."""

import gzip
import json
import zipfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from command import command  # noqa: F401

from grpokit.cli.job import Job
from grpokit.data.files.loading import load_rows
from grpokit.errors import UsageError

CELLS = ["007", "1.10", "NA", "", "True"]
CSV = "prompt,answer\n" + "".join(f"q{i},{cell}\n" for i, cell in enumerate(CELLS))
VALUES = [1, 0.5, "2020-01-02", 2**70, {"a": 1}, {"b": None}, None]
OBJECTS = [{"prompt": f"q{i}", "answer": value} for i, value in enumerate(VALUES)]
JSONL = "\n".join(map(json.dumps, OBJECTS))

either_way = pytest.mark.parametrize("streaming", [False, True])


@pytest.fixture(autouse=True)
def _offline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")


def write(files, folder="data"):
    for name, content in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, pa.Table):
            pq.write_table(content, path)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)


def load(name="data", split="train", streaming=False, **settings):
    return list(load_rows(name, split, Job(dataset_streaming=streaming, **settings)))


def answers(*arguments, **settings):
    return [row["solution"] for row in load(*arguments, **settings)]


FOLDERS = {
    "csv": {"a.csv": CSV, "b.csv": "Title\n\nAnswer;Prompt\n1,5;r\n;\n".encode("utf-16")},
    "tsv": {"a.tsv": CSV.replace(",", "\t"), "b.tsv": "prompt\tanswer\n1\t2\n"},
    "jsonl": {"a.jsonl": JSONL, "b.jsonl": '{"prompt": "2020-01-02", "answer": 3}'},
    "json": {"a.json": json.dumps(OBJECTS), "b.json": json.dumps(OBJECTS[:2], indent=1)},
    "parquet": {f"{i}.parquet": pa.table({"Prompt": ["q"], "answer": [value]}) for i, value in enumerate(VALUES[:3])},
    "mixed": {"a.csv": CSV, "b.csv": CSV, "c.jsonl": JSONL, "d.CSV": CSV},
}


@either_way
@pytest.mark.parametrize("kind", FOLDERS)
def test_a_folder_gives_the_rows_of_its_files(kind, streaming):
    write(FOLDERS[kind] | {"README.md": "My prompts"})
    assert repr(load(streaming=streaming)) == repr([row for name in FOLDERS[kind] for row in load(f"data/{name}")])


@either_way
def test_compressed_files_are_read_like_plain_ones(streaming):
    write({"a.csv.gz": gzip.compress(CSV.encode())})
    with zipfile.ZipFile("data/b.zip", "w") as archive:
        archive.writestr("inner/b.csv", CSV)
        archive.writestr("LICENSE", "Free")
    assert answers(streaming=streaming) == CELLS * 2


@either_way
def test_files_may_differ_in_their_columns_and_be_empty(streaming):
    write({"a.csv": "prompt,answer\nq,1\n", "b.csv": "prompt\n", "c.csv": "prompt,solution,level\nr,2,3\n"})
    assert [(row["solution"], row["level"]) for row in load(streaming=streaming)] == [("1", None), ("2", "3")]


@either_way
def test_names_of_files_and_subfolders_give_the_split(streaming):
    write({"train-1.csv": CSV, "train-2.csv": CSV, "test.csv": "prompt,answer\nt,01\n", "notes.csv": "x"})
    write({"train/a.csv": CSV, "validation/a.csv": "prompt,answer\nv,02\n"}, "nested")
    assert (answers(streaming=streaming), answers("data", "test", streaming)) == (CELLS * 2, ["01"])
    assert answers("nested", "validation", streaming) == ["02"]
    with pytest.raises(UsageError, match=r"data has no split 'dev'\. Choose one of: train, test"):
        load("data", "dev", streaming)


@either_way
def test_splits_may_differ_in_format_and_have_other_files_beside_them(streaming):
    write({"train/a.csv": CSV, "train/b.txt": "x", "train/c.txt": "y", "test/a.jsonl": JSONL})
    assert (answers(streaming=streaming), answers("data", "test", streaming)) == (CELLS, VALUES)


def test_a_file_that_is_in_no_split_is_named(capsys):
    write({"train.csv": CSV, "test.csv": CSV, "notes.txt": "x"})
    assert answers() == CELLS
    assert "not read" not in capsys.readouterr().err
    write({"more.csv": CSV})
    assert answers() == CELLS
    assert "not read, as only others are named for a split: more.csv." in capsys.readouterr().err


@pytest.mark.parametrize(
    ("split", "expected"),
    [("train[:2]", CELLS[:2]), ("train[-40%:] + test", [*CELLS[3:], "01"]), ("all", [*CELLS, "01"])],
)
def test_splits_are_sliced_and_joined(split, expected):
    write({"train.csv": CSV, "test.csv": "prompt,answer\nt,01\n"})
    assert answers("data", split) == expected


@either_way
@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("prompt\nЩи\n".encode("cp1251"), r"b\.csv, line 2: the text is not valid utf-8.*--dataset_encoding"),
        ("prompt,answer\n,1\n", r"b\.csv, line 2: the prompt is empty"),
    ],
)
def test_a_fault_is_named_with_its_file_and_line(content, message, streaming):
    write({"a.csv": CSV, "b.csv": content})
    with pytest.raises(UsageError, match=message):
        load(streaming=streaming)


@pytest.mark.parametrize(("name", "line"), [("a.csv", "q\n"), ("a.jsonl", '{"prompt": "q"}\n')])
def test_a_stream_reads_only_as_far_as_it_is_asked(name, line):
    write({name: ("prompt\n" * (name == "a.csv") + line * 100_000).encode() + b"\xff"})
    assert next(iter(load_rows("data", "train", Job(dataset_streaming=True)))) == {"prompt": "q"}


def test_a_notice_is_given_once_for_all_files_and_passes(capsys):
    write(dict.fromkeys(["a.csv", "b.csv"], "prompt,Level\nq,1\n"))
    load(streaming=True)
    assert capsys.readouterr().err.count("lower case: Level") == 1


CARD = (
    "---\nconfigs:\n- config_name: easy\n  data_files: easy.csv\n- config_name: hard\n  data_files: hard.csv\n{}---\n"
)
TYPES = (
    "dataset_info:\n- config_name: hard\n  features:\n"
    "  - {name: prompt, dtype: string}\n  - {name: Answer, dtype: string}\n  - {name: Level, dtype: int64}\n"
)


@either_way
@pytest.mark.parametrize(("more", "mark", "level"), [("", ",", "03"), ("  sep: '~'\n", "~", "03"), (TYPES, ",", 3)])
def test_a_dataset_card_is_followed_and_text_stays_text(more, mark, level, streaming):
    hard = "prompt,Answer,Level\n" + "".join(f"q,{cell},03\n" for cell in CELLS)
    write({"README.md": CARD.format(more), "easy.csv": CSV, "hard.csv": hard.replace(",", mark)})
    rows = load(streaming=streaming, dataset_config="hard")
    assert [(row["Answer"], row["Level"]) for row in rows] == [(cell, level) for cell in CELLS]


def test_a_file_that_datasets_parses_needs_its_encoding_too():
    hard = "prompt~answer\nq~1\nr~Щи\n".encode("cp1251")
    write({"README.md": CARD.format("  sep: '~'\n"), "easy.csv": CSV, "hard.csv": hard})
    with pytest.raises(UsageError, match=r"hard\.csv, line 3: the text is not valid utf-8.*--dataset_encoding"):
        load(dataset_config="hard")
    assert answers(dataset_config="hard", dataset_encoding="cp1251") == ["1", "Щи"]


def test_a_downloaded_hub_dataset_is_read_offline_with_its_own_names():
    commit, lines = "0" * 40, '{"prompt": "q", "Answer": "2020-01-02", "score": Infinity}'
    write({"refs/main": commit, f"snapshots/{commit}/train.jsonl": lines}, "hub/datasets--org--sums")
    assert load("org/sums") == [{"prompt": "q", "Answer": "2020-01-02", "score": 1e999, "solution": "2020-01-02"}]


@pytest.mark.parametrize("flags", ["", "--dataset_streaming --shuffle_dataset"])
def test_rewards_get_the_cells_in_training_and_evaluation(grpokit, flags):
    write({"train.csv": "prompt,answer\n1?,007\n", "test.csv": "prompt,answer\n2?,Щи\n".encode("cp1251")})
    flags += " --dataset_name data --dataset_encoding cp1251 --reward_funcs rewards.py:digits"
    status, _, err = grpokit(f"{flags} --eval_strategy steps --eval_steps 2")
    assert status == 0, err
    assert {tuple(json.loads(line)) for line in Path("seen.jsonl").read_text().splitlines()} == {
        ("1?", "007"),
        ("2?", "Щи"),
    }
