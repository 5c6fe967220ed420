"""Text from a dataset or a model never steers the terminal."""

import io
import json
import sys
import unicodedata
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from command import command  # noqa: F401
from transformers import PreTrainedTokenizerFast

from grpokit.cli import main
from grpokit.reporting.console import one_line

ACTIVE = "\x1b\x07\x08\x7f\x85\x9b\u061c\u200f\u2028\u202e\u2066"
TEXT = f"a\x1b]0;title\x07 {ACTIVE} [bold red]b[/oops] <i>{{x}}%s"


def assert_inert(shown):
    assert [line for line in shown.split("\n") if set(line) & set(ACTIVE)] == []


def test_no_control_character_survives_and_other_text_is_unchanged():
    directions = {"LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI"}
    for character in map(chr, range(0x10000)):
        if (
            unicodedata.category(character) in ("Cc", "Cs", "Zl", "Zp")
            or unicodedata.bidirectional(character) in directions
        ):
            assert one_line(character).isascii()
            assert one_line(character).isprintable()
    assert one_line("é 中 שלום 👩\u200d💻 [b]") == "é 中 שלום 👩\u200d💻 [b]"


def test_a_terminal_that_lacks_a_character_gets_its_escape(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252"))
    assert one_line([{"role": "user", "content": "é中"}]) == "é\\u4e2d"


def test_data_prints_escapes_that_read_back_as_the_text(tmp_path, capsys):
    (tmp_path / "a.jsonl").write_text(json.dumps({"prompt": TEXT, TEXT.upper(): TEXT}))
    assert main(["data", str(tmp_path / "a.jsonl")]) == 0
    out, err = capsys.readouterr()
    assert list(json.loads(out).values()) == [TEXT, TEXT]
    assert "\\x1b]0;TITLE" in err
    assert_inert(out + err)


@pytest.mark.parametrize(
    ("name", "text"),
    [("a.csv", TEXT), ("a.jsonl", json.dumps({TEXT: 1})), ("a.jsonl", json.dumps({"prompt": {TEXT: 1}}))],
    ids=["title", "column", "prompt"],
)
def test_a_message_quotes_a_file_with_escapes(grpokit, capsys, name, text):
    Path(name).write_text(text, encoding="utf-8")
    for status, _, err in (grpokit(f"--dataset_name {name}"), (main(["data", name]), *capsys.readouterr())):
        assert (status, "\\x1b]0;title" in err) == (2, True), err
        assert_inert(err)


def test_a_run_shows_escapes_and_stores_the_text(grpokit, monkeypatch, caplog):
    def decode(self, ids, **_):
        return [TEXT] * len(ids) if len(ids) and hasattr(ids[0], "__len__") else TEXT

    monkeypatch.setattr(PreTrainedTokenizerFast, "decode", decode)
    Path("a.jsonl").write_text(json.dumps({"prompt": TEXT}))
    Path("quoting.py").write_text(
        "def reward(completions, log_metric, log_extra, trainer_state, **_):\n"
        "    if trainer_state.global_step:\n"
        "        raise ValueError(completions[0])\n"
        "    log_metric(completions[0], 1.0)\n"
        "    log_extra('half', ['\\ud83d'] * len(completions))\n"
        "    return [0] * len(completions)"
    )
    flags = "--dataset_name a.jsonl --reward_funcs quoting.py:reward --log_completions --logging_steps 1"
    status, out, err = grpokit(f"{flags} --output_dir out --disable_tqdm")
    assert status == 1, err
    assert f"{one_line(TEXT)}\n  -> {one_line(TEXT)}\n" in out
    assert "[bold red]b[/oops] <i>{x}%s=1" in out
    assert "Traceback" in err
    assert f"ValueError: {one_line(TEXT)}" in err
    assert_inert(out + err + "".join(caplog.messages) + Path("out/checkpoint-1/trainer_state.json").read_text())
    row = pq.read_table("out/completions/completions_00001.parquet").to_pylist()[0]
    assert (row["prompt"], row["completion"], json.loads(row["half"])) == (TEXT, TEXT, "\ud83d")
