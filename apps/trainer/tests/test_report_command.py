"""`grpokit report`, without a browser."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from grpokit.cli import main

STORED = Path(__file__).parent / "stored"
HEADER = '{"format":1,"model":"m","max_steps":9,"settings":{}}\n'


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(content if isinstance(content, str) else json.dumps({"log_history": content}))


def shown(*words):
    assert main(["report", *map(str, words)]) == 0
    page = Path("report.html").read_text(encoding="utf-8")
    return json.loads(re.search(r'<script id="data" type="application/json">([^<]*)</script>', page)[1])


def test_it_needs_no_heavy_import_and_keeps_plotlys_notice():
    write("run/trainer_state.json", [{"step": 1, "reward": 0.5}])
    heavy = "{'torch', 'transformers', 'datasets', 'plotly', 'numpy'}"
    script = f"import sys, grpokit.cli; print(grpokit.cli.main(['report', 'run']), {heavy} & set(sys.modules))"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout.splitlines() == [f"The report is {Path('report.html').resolve()}", "0 set()"], result.stderr
    assert re.search(rb"Copyright [\d-]+, Plotly, Inc", Path("report.html").read_bytes())


def test_a_log_of_format_1_stays_readable():
    [run] = shown(STORED / "runlog-1.jsonl")
    assert (run["status"], run["steps"], run["curves"]["eval_reward"]["steps"]) == ("finished", 2, [2])
    assert run["curves"]["reward"]["values"][0] == pytest.approx(
        sum(member["reward"] for member in run["samples"][0]["groups"][0]["members"]) / 4, rel=1e-5
    )
    assert run["warnings"][0]["text"].startswith("Packing is off")
    assert min(run["seconds"]["GRPOTrainer.rollout"], run["memory"]["weights"]) > 0


def test_runs_without_a_log_use_their_newest_state_and_get_names_that_differ():
    for step in (9, 10):
        write(f"a/run/checkpoint-{step}/trainer_state.json", [{"step": step, "reward": 1, "kl": float("nan")}])
    timing = "profiling/Time taken: GRPOTrainer.x"
    write("b/run/trainer_state.json", [{"step": 3, timing: 1, "note": "text"}, {"step": 4, timing: 5}])
    first, second = shown("a/run", "--output", "report.html", "b/run/trainer_state.json")
    assert (first["name"], first["curves"]) == ("a/run", {"reward": {"steps": [10], "values": [1]}})
    assert (second["name"], second["seconds"]) == ("b/run", {"GRPOTrainer.x": 2})


def test_a_spike_survives_in_a_long_curve():
    write("run/trainer_state.json", [{"step": step, "kl": 50 * (step == 777)} for step in range(1, 2001)])
    curve = shown("run")[0]["curves"]["kl"]
    at = curve["steps"].index(780)
    assert (len(curve["steps"]), curve["low"][at], curve["values"][at], curve["high"][at]) == (400, 0, 10, 50)


def test_damaged_lines_are_named_and_a_torn_last_one_is_not():
    step = '{"kind":"step","step":%d,"values":{"reward":1}}\n'
    wrong = '{"kind":"groups","step":1,"names":[],"groups":[{"prompt":1}]}\n'
    write("run/_runlog.jsonl", HEADER + step % 1 + "\0\0\n" + wrong + step % 2 + (step % 3)[:-9])
    [run] = shown("run")
    assert (run["status"], run["curves"]["reward"]["steps"], run["samples"]) == ("running or killed", [1, 2], [])
    assert [warning["text"].partition(": ")[2] for warning in run["warnings"]] == ["2, starting with line 3."]


@pytest.mark.parametrize(
    ("file", "content", "words", "cause"),
    [
        ("x", "", "", "required: RUN"),
        ("x", "", "run", "run does not exist"),
        ("all/one/_runlog.jsonl", HEADER, "all", "such as all/one"),
        ("run/_runlog.jsonl", '{"format":2}', "run", "has format 2"),
        ("run/_runlog.jsonl", "", "run", "line 1: this is not the header"),
        ("run/trainer_state.json", '{"log_history": [', "run", "is not valid JSON"),
        ("run/trainer_state.json", "[]", "run", "has no log_history"),
        ("run/trainer_state.json", [{"step": "1"}], "run", "not an integer"),
        ("run/_runlog.jsonl", HEADER, "run -o none/page.html", "folder that does not exist"),
        ("run/_runlog.jsonl", HEADER, "run -o run/_runlog.jsonl", "is not a grpokit report"),
        ("run/_runlog.jsonl", HEADER, "run -o run", "is not a grpokit report"),
        ("run/_runlog.jsonl", HEADER, "run --open", "unrecognized arguments: --open"),
    ],
)
def test_a_mistake_gets_one_line(file, content, words, cause, capsys):
    write(file, content)
    assert main(["report", *words.split()]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert cause in line
    assert not Path("report.html").exists()
