"""The `grpokit` command, run in this process on a tiny model and two rows."""

import json
import sys
from pathlib import Path

import pytest

from grpokit.cli import main

REWARDS = """
import json

def digits(prompts, completions, solution=None, **_):
    with open("seen.jsonl", "a") as file:
        file.write(json.dumps([prompts[0], solution and solution[0]]) + "\\n")
    return [sum(map(str.isdigit, str(text))) for text in completions]
"""
ROWS = [{"question": "1 + 1?", "result": "a b\n#### 2"}, {"question": "2 + 2?", "result": "#### 4"}]
DATA = "--dataset_name sums.jsonl --prompt_column question --answer_column result"


@pytest.fixture(name="grpokit")
def command(tmp_path, monkeypatch, model_folder, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    Path("sums.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    Path("rewards.py").write_text(REWARDS)

    def run(flags, command="train"):
        base = f"--model_name_or_path {model_folder} --max_steps 2 --max_completion_length 6 --no_shuffle_dataset"
        capsys.readouterr()
        return main([command, *f"{base} {flags}".split()]), *capsys.readouterr()

    return run
