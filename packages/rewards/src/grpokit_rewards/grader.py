"""Grade answers in child processes: nothing else stops sympy inside one huge multiplication, on any thread."""

import atexit
import json
import logging
import os
import subprocess
import sys
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from pathlib import Path
from queue import LifoQueue
from typing import Any, NamedTuple

from .cores import usable_cores

logger = logging.getLogger("grpokit.rewards")

SECONDS = 5.0
_WINDOW = 8_000  # characters; math-verify's patterns take quadratic time or worse


class Grade(NamedTuple):
    score: float | None
    solution: str  # as they were read, for the logs
    answer: str


def grade(solution: Any, text: str) -> Grade:
    """Whether the answer in `text` equals the solution. The score is None if the solution holds no mathematics."""
    if isinstance(solution, float):
        solution = format(Decimal(str(solution)), "f")  # math-verify would misread 1e-05.
    return _ask("grade", _near_the_answer("" if solution is None else str(solution)), _near_the_answer(text))


@lru_cache(maxsize=1024)
def compare(solution: str, answer: str) -> Grade:
    """Whether two LaTeX formulas are equal. Each comes back worked out, so that most equal ones read the same."""
    return _ask("compare", solution, answer)


def evaluate(formula: str) -> str:
    """A LaTeX formula worked out, such as "1/8" for `2^{-3}`."""
    return compare("", formula).answer


def _ask(task: str, solution: str, text: str) -> Grade:
    idle = _idle_children()
    child = idle.get()
    try:
        reply = child.ask([task, solution, text, SECONDS])
    finally:
        idle.put(child)
    if reply is None:
        logger.warning("An answer scores 0: checking it crashed or took over %g s. It ends: %r", SECONDS, text[-80:])
        return Grade(0.0, "[timeout]", "[timeout]")
    return Grade(*reply)


def _near_the_answer(text: str) -> str:
    start, box = max(0, len(text) - _WINDOW), text.rfind("\\boxed")
    return text[box : box + _WINDOW] if 0 <= box < start else text[start:]


class _Child:
    """Starts with the first question, and again after one that ended it."""

    def __init__(self) -> None:
        self._owner = os.getpid()
        self._process: subprocess.Popen[str] | None = None

    def ask(self, question: Any) -> Any:
        line = ""
        try:
            process = self._running()
            assert process.stdin
            assert process.stdout
            print(json.dumps(question), file=process.stdin, flush=True)
            line = process.stdout.readline()
        finally:
            if not line:  # Also after Ctrl-C, or the next question would get this one's reply.
                self._stop()
        return json.loads(line) if line else None

    def _running(self) -> subprocess.Popen[str]:
        if self._process and self._process.poll() is None:
            return self._process
        self._stop()
        atexit.unregister(self._stop)
        atexit.register(self._stop)
        command = [sys.executable, "-P", str(Path(__file__).with_name("grader_process.py"))]
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "OMP_NUM_THREADS": "1"}
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, text=True)
        self._process = process
        assert process.stdout
        if not process.stdout.readline():
            raise ImportError("math-verify did not start, for the reason printed above. Run `pip install math-verify`.")
        return process

    def _stop(self) -> None:
        process, self._process = self._process, None
        if process and self._owner == os.getpid():
            with suppress(BrokenPipeError), process:
                process.kill()


_idle: dict[int, LifoQueue[_Child]] = {}  # by owner: a fork must not share its parent's pipes


def _idle_children() -> LifoQueue[_Child]:
    """The last one used comes first, so no more start than there are threads that ask at once."""
    if os.getpid() not in _idle:
        children: LifoQueue[_Child] = LifoQueue()
        for _ in range(usable_cores()):
            children.put(_Child())
        _idle.setdefault(os.getpid(), children)
    return _idle[os.getpid()]
