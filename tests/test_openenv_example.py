"""The OpenEnv example, with its real server and a tiny model whose words are dictated. `nox -s openenv` runs it."""

import functools
import runpy
import socket
import sys
import threading
from pathlib import Path
from urllib.parse import urlsplit

import pytest

import grpokit
from apps.trainer.tests.scripted import byte_tokenizer, call, dictate, model_for

pytestmark = pytest.mark.slow
SCRIPTS = [
    [call("echo", message="Hello"), "Sent."],
    [call("echo", message="Hi"), call("echo", message="Good morning"), "Sent."],
    [call("close"), "Closed?"],
    ["No."],
]


@pytest.fixture
def run(tmp_path, monkeypatch):
    pytest.importorskip("openenv")
    monkeypatch.chdir(tmp_path)
    tokenizer = byte_tokenizer()
    model_for(tokenizer).save_pretrained("tiny")
    tokenizer.save_pretrained("tiny")
    dictate(monkeypatch, tokenizer, SCRIPTS)
    config = functools.partial(grpokit.GRPOConfig, use_cpu=True, logging_steps=1)
    monkeypatch.setattr(grpokit, "GRPOConfig", lambda *args, **kw: config(*args, **kw | {"max_completion_length": 250}))

    def run(model):
        monkeypatch.setattr(sys, "argv", ["openenv_echo.py", model, "2"])
        return runpy.run_path(str(Path(__file__).parent.parent / "examples" / "openenv_echo.py"))

    return run


def openenv_threads():
    """The server's thread is named after its target."""
    return [one.name for one in threading.enumerate() if one.name.startswith("openenv") or one.name.endswith("(run)")]


def test_the_server_pays_each_session_and_stops(run):
    example = run("tiny")

    for log in example["trainer"].state.log_history[:2]:
        assert log["rewards/Echo/mean"] == pytest.approx((0.5 + 1 + 0 + 0) / 4)
        assert (log["tools/call_frequency"], log["tools/failure_frequency"]) == (1, 0.25)
    assert Path("grpokit-output/openenv-echo/adapter_model.safetensors").exists()
    assert not openenv_threads()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", urlsplit(example["url"]).port))


def test_the_server_stops_after_an_error(run):
    Path("empty").mkdir()
    with pytest.raises(ValueError, match="empty"):
        run("empty")
    assert not openenv_threads()
