import datetime
import json
import math
import os
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from grpokit.cli import main

COMMAND = [sys.executable, "-m", "grpokit", "data"]


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.csv").write_text("Question;Result\nCafé 😀;007\n", encoding="utf-8")


@pytest.fixture
def data(capsys):
    def run(flags):
        assert main(["data", *flags.split()]) == 0
        return [json.loads(line, parse_constant=pytest.fail) for line in capsys.readouterr().out.splitlines()]

    return run


def test_the_column_flags_shape_the_rows(data):
    row, user = {"question": "Café 😀", "result": "007"}, {"role": "user", "content": "Café 😀"}
    assert data("a.csv --prompt_column question") == [{"prompt": "Café 😀", **row}]
    assert data("--as_chat a.csv --prompt-column=QUESTION --answer_column Result") == [
        {"prompt": [user], **row, "solution": "007"}
    ]
    assert data("a.csv --prompt_column question --as_chat true")[0]["prompt"] == [user]
    assert data("a.csv --prompt_column question --as_chat=False")[0]["prompt"] == "Café 😀"
    [chat] = data("a.csv --prompt_column question --system_prompt Hi")
    assert chat["prompt"] == [{"role": "system", "content": "Hi"}, user]


def test_every_row_has_every_column_in_one_order(data):
    Path("a.jsonl").write_text('{"z": 1, "prompt": "a"}\n{"prompt": "b", "k": 2}')
    assert [list(row.items()) for row in data("a.jsonl")] == [
        [("prompt", "a"), ("k", None), ("z", 1)],
        [("prompt", "b"), ("k", 2), ("z", None)],
    ]


def test_a_folders_split_is_printed_in_its_encoding(data):
    Path("folder").mkdir()
    Path("folder/train.csv").write_text("prompt\nraw\n")
    Path("folder/test.csv").write_text("prompt\nЩи\n", encoding="cp1251")
    rows = data("folder --dataset_train_split test --dataset_encoding cp1251")
    assert rows == data("folder/test.csv --dataset-encoding=windows-1251") == [{"prompt": "Щи"}]


def test_values_that_json_lacks_are_printed_as_text(data):
    pq.write_table(pa.table({"prompt": ["a"], "day": [datetime.date(2020, 1, 2)], "x": [[1, math.inf]]}), "a.parquet")
    assert data("a.parquet") == [{"prompt": "a", "day": "2020-01-02", "x": [1, "inf"]}]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "required: FILE"),
        ("absent.csv", "'absent.csv' is not a file"),
        ("a.csv --dataset_encoding russian", "--dataset_encoding is 'russian', which is not a text encoding"),
        ("a.csv --dataset_encoding base64", "--dataset_encoding is 'base64', which is not a text encoding"),
        ("a.csv --dataset_encoding ascii", "a.csv, line 2: the text is not valid ascii"),
        ("a.csv b.csv", "Name one file"),
        ("a.csv --promt_column question", "Did you mean --prompt_column?"),
        ("a.csv", "a.csv, line 1: no header has a column 'prompt'"),
        ("a.csv --prompt_column question --answer_column x", "Set --answer_column to one of: question, result"),
        ("late.jsonl", "late.jsonl, line 2: the prompt is 1,"),
    ],
)
def test_a_fault_gets_one_message_and_no_rows(capsys, flags, message):
    Path("late.jsonl").write_text('{"prompt": "a"}\n{"prompt": 1}')
    assert main(["data", *flags.split()]) == 2
    out, err = capsys.readouterr()
    [line] = err.splitlines()
    assert (out, line.startswith("grpokit data: error: "), message in line) == ("", True, True), line


def test_it_imports_no_training_library():
    Path("a.jsonl").write_text('{"question": "b"}')
    pq.write_table(pa.table({"question": ["c"]}), "a.parquet")
    script = """
import sys
from grpokit.cli import main
assert [main(["data", f"a.{kind}", "--prompt_column=question"]) for kind in ("csv", "jsonl", "parquet")] == [0] * 3
print(sorted({"torch", "transformers", "datasets"} & set(sys.modules)))
assert main(["data", ".", "--prompt_column=question"]) == 0
print(sorted({"torch", "transformers"} & set(sys.modules)))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    lines = result.stdout.splitlines()
    assert lines[3] == lines[7] == b"[]"


@pytest.mark.parametrize("encoding", ["ascii", "cp1252", "utf-8"])
def test_any_terminal_gets_the_same_json(encoding):
    environment = os.environ | {"PYTHONIOENCODING": encoding}
    result = subprocess.run([*COMMAND, "a.csv", "--prompt_column", "question"], env=environment, capture_output=True)
    assert json.loads(result.stdout.decode(encoding))["prompt"] == "Café 😀"
    assert ("😀".encode() in result.stdout) == (encoding == "utf-8")


@pytest.mark.parametrize("rows", [1, 5000])
def test_a_closed_pipe_ends_it_quietly(rows):
    Path("a.jsonl").write_text('{"prompt": "a"}\n' * rows)
    reading, writing = os.pipe()
    os.close(reading)
    result = subprocess.run([*COMMAND, "a.jsonl"], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (result.returncode, result.stderr) == (0, b"")
