"""A reward for Python code that passes its row's tests."""

import os
import re
import shlex
import shutil
import sys
import textwrap
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

from grpokit_rewards.cores import usable_cores
from grpokit_rewards.messages import Completion, without_reasoning
from grpokit_rewards.options import check_count, check_positive
from grpokit_rewards.waiting import gather_async

from .cases import Case, read_cases
from .sandbox import Sandbox

_FENCE = re.compile(r"```([\w+#-]*)[ \t\r]*\n(.*?)(?:^[ \t]*```|```[ \t\r]*$|\Z)", re.DOTALL | re.MULTILINE)
_SMALLEST_MEMORY = 64  # MiB, below which Python may not start, and every completion would score 0


async def code_reward(
    completions: Sequence[Completion],
    tests: Sequence[Any],
    *,
    entry_point: Sequence[str | None] | None = None,
    raw_prompts: Sequence[str] | None = None,
    raw_completions: Sequence[str] | None = None,
    _sandbox: Sandbox | None = None,
    **kwargs: Any,
) -> list[float | None]:
    """1 if the completion's last block of Python passes all of the row's tests, else 0; None where there are no tests.

    Tests are a list of assert statements, one script, or cases with an `input` for stdin and an `output` for stdout.

    This is no security boundary: the code runs as you, with your files and network. `get_code_reward` takes a sandbox.
    """
    if _sandbox is None:
        configured = get_code_reward()
        return await configured(
            completions, tests, entry_point=entry_point, raw_prompts=raw_prompts, raw_completions=raw_completions
        )
    absent = [""] * len(completions)
    texts = without_reasoning(completions, raw_prompts, raw_completions)
    cases = [read_cases(*row) for row in zip(tests, entry_point or absent, strict=True)]
    return await gather_async([_score(_sandbox, *row) for row in zip(texts, cases, strict=True)])


def get_code_reward(
    *,
    timeout: float = 10.0,
    memory_mib: int = 1024,
    output_mib: int = 16,
    sandbox: str | Sequence[str] | None = None,
    max_concurrency: int | None = None,
) -> Callable[..., Awaitable[list[float | None]]]:
    """`code_reward` with other limits, or in a sandbox. Without one, it is no security boundary.

    Args:
        timeout: Seconds for each stdin case, or for all asserts together.
        memory_mib: The address space of each process, on Linux.
        output_mib: The size of what the code prints, and of each file that it writes.
        sandbox: A command that starts Python, such as "docker run --rm -i --network=none python:3.12 python".
        max_concurrency: Completions that run at once. Default: one for each core.
    """
    if os.name != "posix":
        raise OSError("code_reward cannot limit a process on Windows. Run it on Linux, macOS or WSL.")
    concurrency = usable_cores() if max_concurrency is None else max_concurrency
    check_positive("timeout", timeout)
    check_count("memory_mib", memory_mib, least=_SMALLEST_MEMORY)
    check_count("output_mib", output_mib)
    check_count("max_concurrency", concurrency)
    chosen = Sandbox(_command(sandbox), timeout, memory_mib * 2**20, output_mib * 2**20, concurrency)
    return partial(code_reward, _sandbox=chosen)


def _command(sandbox: str | Sequence[str] | None) -> tuple[str, ...]:
    if sandbox is None:
        return (sys.executable,)
    words = shlex.split(sandbox) if isinstance(sandbox, str) else [str(word) for word in sandbox]
    program = shutil.which(words[0]) if words else None  # It will not get this PATH.
    if program is None:
        raise ValueError(f"sandbox starts with {words[:1]}, which is not a program. Install it, or give its path.")
    return (os.path.abspath(program), *words[1:])


async def _score(sandbox: Sandbox, text: str, cases: Sequence[Case]) -> float | None:
    if not cases:
        return None
    code = _code_in(text)
    return float(bool(code) and await sandbox.passes(code, cases))


def _code_in(text: str) -> str:
    """A block without a language comes second, as it often shows the program's output."""
    blocks = _FENCE.findall(text)
    python = [code for language, code in blocks if language.lower() in ("python", "python3", "py")]
    plain = [code for language, code in blocks if not language]
    return textwrap.dedent((python or plain or [text])[-1]).strip()
