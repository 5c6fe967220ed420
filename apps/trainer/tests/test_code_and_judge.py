import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from command import DATA, command  # noqa: F401
from test_privacy import unpacked

KEY = "sk-" + "notreal" * 4
JUDGE = """
from grpokit.rewards import get_judge_reward
judge = get_judge_reward("mock", "{prompt} {completion} {solution}")
"""


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        question = self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200 if self.headers["Authorization"] == f"Bearer {KEY}" else 401)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": {"content": f"Score: {sum(question) % 10}"}}]}).encode())

    def log_message(self, *_):
        pass


@pytest.mark.parametrize("name", ["code_reward", "get_code_reward"])
def test_the_code_reward_is_found_by_name(grpokit, name):
    Path("code.jsonl").write_text(json.dumps({"prompt": "1?", "tests": [{"input": "", "output": "sum"}]}))
    status, _, err = grpokit(f"--dataset_name code.jsonl --reward_funcs {name} --logging_steps 1 --output_dir out")
    assert status == 0, err
    assert '"rewards/code_reward/mean": 0.0' in Path("out/checkpoint-2/trainer_state.json").read_text()


def test_the_judge_by_name_points_to_a_file(grpokit):
    status, _, err = grpokit(f"{DATA} --reward_funcs get_judge_reward")
    assert status
    assert "file.py:judge" in err


def test_a_judged_run_stores_and_prints_no_key(grpokit, monkeypatch):
    Path("judge.py").write_text(JUDGE)
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{server.server_port}/v1")
        monkeypatch.setenv("OPENAI_API_KEY", KEY)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        flags = "--reward_funcs judge.py:judge --reward_workers 2 --log_completions --logging_steps 1 --output_dir out"
        status, out, err = grpokit(f"{DATA} {flags}")
        server.shutdown()
    assert status == 0, err
    files = {path: unpacked(path.read_bytes()) for path in Path("out").rglob("*") if path.is_file()}
    assert {"README.md", "training_args.bin"} <= {path.name for path in files}
    assert b'"judge/unreadable": 0.0' in files[Path("out/checkpoint-2/trainer_state.json")]
    assert [path for path, content in files.items() if KEY.encode() in content] == []
    assert KEY not in out + err
