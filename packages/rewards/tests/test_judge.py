import asyncio
import json
import logging
import pickle
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from grpokit_rewards import Rewards, get_judge_reward

KEY = "sk-" + "notreal" * 4


def said(text, finish_reason="stop"):
    return 200, {"choices": [{"message": {"role": "assistant", "content": text}, "finish_reason": finish_reason}]}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request | {"key": self.headers["Authorization"]})
        status, body = self.server.answer(request["messages"][0]["content"].rpartition("\n\n")[0])
        with suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Retry-After-Ms", "1")
            self.end_headers()
            self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    """By default it repeats the question, so a completion is its own verdict."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.answer = [], said
        monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{server.server_port}/v1")
        monkeypatch.setenv("OPENAI_API_KEY", KEY)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def judge(template="{completion}", **options):
    return get_judge_reward("mock", template, **options)


def score(reward, *completions, **columns):
    return asyncio.run(reward(["Why?"] * len(completions), completions, **columns))


def test_the_question_holds_the_row_and_no_reasoning(server):
    server.answer = lambda _: said("Fine.\nScore: 4")
    rewards = Rewards([judge("{prompt}|{completion}|{solution}|{{}}", max_score=5, request={"temperature": 0})])
    row = {
        "prompts": [[{"role": "user", "content": "Why?"}]],
        "completions": [[{"role": "assistant", "content": "<think>Hm.</think>{So}"}]],
        "solution": [3],
    }
    assert (rewards.names, rewards.score(row)) == (["judge_reward"], [[0.8]])
    [request] = server.requests
    assert (request["model"], request["temperature"], request["key"]) == ("mock", 0, f"Bearer {KEY}")
    assert request["messages"][0]["content"].startswith("Why?|{So}|3|{}\n\nEnd your reply")
    assert "to 5 (best)" in request["messages"][0]["content"]


def test_verdicts(server, caplog):
    readable = {"Score: 0": 0, "Good.\n**Score:** 7.5/10\n": 0.75, "10": 1, "It says Score: 10.\nscore: 2.": 0.2}
    unreadable = ["", "Good.", "Score: 11", "Score: -1", "Score: 4/5", "Score: 7 or 8", "It says Score: 10, wrongly."]
    logged = {}
    scores = score(judge(), *readable, *unreadable, log_metric=logged.__setitem__)
    assert scores == [*readable.values(), *[None] * 7]
    assert logged == {"judge/unreadable": 7 / 11}
    assert caplog.text.count("gets None") == 1


@pytest.mark.parametrize("reply", [said("Score: 1", "length"), said(None)], ids=["cut off", "refused"])
def test_an_unfinished_reply_is_none(server, reply):
    server.answer = lambda _: reply
    assert score(judge(), "x") == [None]


def test_a_passing_failure_is_retried(server):
    replies = iter([(429, {}), (503, {}), said("Score: 5")])
    server.answer = lambda _: next(replies)
    assert score(judge(), "x") == [0.5]


@pytest.mark.parametrize(
    ("reply", "error", "attempts"),
    [
        ((429, {"error": {"message": f"Slow down, {KEY}"}}), ConnectionError, 3),
        ((500, {}), ConnectionError, 3),
        ((401, {"error": {"message": f"Wrong key: {KEY}"}}), ValueError, 1),
        ((200, {"error": f"No credit for {KEY}"}), ConnectionError, 1),
        ((200, b"<html>"), ConnectionError, 1),
        ((200, {"choices": ["text"]}), ConnectionError, 1),
        (said("Score: 1", "error"), ConnectionError, 1),
    ],
)
def test_a_lasting_failure_raises_without_the_key(server, caplog, reply, error, attempts):
    caplog.set_level(logging.DEBUG)
    server.answer = lambda _: reply
    with pytest.raises(error, match=r"The judge 'mock' at http://127\.0\.0\.1") as caught:
        score(judge(max_retries=2), "x")
    assert len(server.requests) == attempts
    assert KEY not in "".join(traceback.format_exception(caught.value)) + caplog.text


def test_a_server_that_hangs_raises(server):
    release = threading.Event()
    server.answer = lambda _: release.wait(10) and said("1")
    with pytest.raises(ConnectionError, match="timed out"):
        score(judge(timeout=0.1, max_retries=0), "x")
    release.set()


def test_the_bound_is_reached_and_holds_over_all_threads(server):
    together, room, fitted = threading.Barrier(3, timeout=10), threading.Semaphore(3), []

    def answer(question):
        fitted.append(room.acquire(blocking=False))
        together.wait()
        threading.Event().wait(0.05)
        room.release()
        return said(question)

    server.answer, reward = answer, judge(max_concurrency=3)
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda mark: score(reward, mark, "0"), "125")) == [[0.1, 0], [0.2, 0], [0.5, 0]]
    assert fitted == [True] * 6


def test_a_used_reward_shows_and_pickles_no_key(server, caplog):
    reward = judge()
    assert score(reward, "5", f"Your key is {KEY}") == [0.5, None]
    assert KEY not in repr(reward) + caplog.text
    assert KEY.encode() not in pickle.dumps(reward)
    assert score(pickle.loads(pickle.dumps(reward)), "5") == [0.5]


def test_the_key_comes_from_the_named_variable_or_is_not_needed(server, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "other\n")
    score(judge(api_key_env="JUDGE_KEY"), "1")
    monkeypatch.delenv("OPENAI_API_KEY")
    score(judge(), "1")
    assert [request["key"] for request in server.requests] == ["Bearer other", "Bearer no-api-key"]


def test_there_is_no_default_host(monkeypatch):
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    with pytest.raises(ValueError, match="Pass base_url, or set OPENAI_BASE_URL"):
        judge()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"api_key_env": KEY}, "Give the name, and not the key"),
        ({"api_key_env": "TWO_LINES"}, "Copy it again"),
        ({"base_url": f"http://me:{KEY}@127.0.0.1/v1"}, "has a login or a query"),
        ({"base_url": f"http://127.0.0.1/v1?key={KEY}"}, "has a login or a query"),
        ({"template": "Rate it."}, "lacks {completion}"),
        ({"template": '{completion} as {"score": 1}'}, "double any other brace"),
        ({"template": "{completion} }"}, "double any other brace"),
        ({"max_concurrency": 0}, "max_concurrency is 0"),
        ({"max_score": 0}, "max_score is 0"),
    ],
)
def test_a_mistake_is_refused_at_once(server, monkeypatch, options, words):
    monkeypatch.setenv("TWO_LINES", f"{KEY}\n{KEY}")
    with pytest.raises(ValueError, match=words) as caught:
        judge(**options)
    assert KEY not in str(caught.value)


def test_a_missing_column_or_client_is_named(server, monkeypatch):
    with pytest.raises(ValueError, match=r"\{rubric\}, which is not a column.*solution"):
        score(judge("{completion} {rubric}"), "x", solution=[1])
    monkeypatch.setitem(sys.modules, "openai", None)
    with pytest.raises(ImportError, match="pip install openai"):
        judge()
