"""Start a supervisor for a completion's code, inside the user's sandbox if there is one, and hand it the cases."""

import asyncio
import json
import logging
import os
import signal
from asyncio.subprocess import PIPE, Process
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

from .cases import Case, source_of

logger = logging.getLogger("grpokit.rewards")

_START = 120.0  # seconds, in which a container's image may have to load
_GRACE = 10.0  # seconds for the supervisor's own work
_JSON_GROWTH = 6  # characters for a byte, at most


@dataclass(frozen=True)
class Sandbox:
    command: tuple[str, ...]  # starts Python
    seconds: float  # for each case
    memory: int  # bytes
    output: int  # bytes
    concurrency: int

    async def passes(self, code: str, cases: Sequence[Case]) -> bool:
        async with _slots(self.concurrency):
            process = await asyncio.create_subprocess_exec(
                *(*self.command, "-I", "-c", source_of("supervisor.py")),
                stdin=PIPE,
                stdout=PIPE,
                env={"PATH": os.defpath},
                start_new_session=True,  # One signal then ends its group, and a terminal's Ctrl-C fails no test.
                limit=_JSON_GROWTH * self.output + 2**16,
            )
            try:
                await self._wait_until_ready(process)
                for case in cases:
                    output = await self._run(process, code, case)
                    if output is None or not case.accepts(output):
                        return False
                return True
            finally:
                await asyncio.shield(_stop(process))

    async def _wait_until_ready(self, process: Process) -> None:
        assert process.stdout
        with suppress(TimeoutError, asyncio.IncompleteReadError):
            await asyncio.wait_for(process.stdout.readuntil(b"ready\n"), _START)
            return
        raise RuntimeError(
            f"{self.command[0]} did not start Python for code_reward; its own error, if any, is printed above. "
            "The sandbox command must end in Python 3.10 or later, and pass on stdin, stdout and further arguments."
        )

    async def _run(self, process: Process, code: str, case: Case) -> str | None:
        assert process.stdin
        assert process.stdout
        limits = {"seconds": self.seconds, "memory": self.memory, "output": self.output}
        job = {"code": code, "arguments": case.arguments, "stdin": case.stdin, **limits}
        process.stdin.write(f"{json.dumps(job)}\n".encode())
        try:
            reply = json.loads(await asyncio.wait_for(process.stdout.readline(), self.seconds + _GRACE))
        except (TimeoutError, ValueError):
            logger.warning("A completion scores 0: its sandbox died or hung while it ran. It ends: %r", code[-80:])
            return None
        if "error" in reply:
            raise RuntimeError(
                f"code_reward could not run a test: {reply['error']}. It needs room in /tmp, and to start processes."
            )
        return reply["output"]


@cache
def _slots(count: int) -> asyncio.Semaphore:
    """Shared by all calls, since each reward worker makes its own."""
    return asyncio.Semaphore(count)


async def _stop(process: Process) -> None:
    assert process.stdin
    process.stdin.close()  # At this, the supervisor cleans up and ends.
    with suppress(TimeoutError):
        await asyncio.wait_for(process.wait(), _GRACE)
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
