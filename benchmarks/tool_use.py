"""Tool calls for a model that cannot write one.

The trainer runs its own episodes and a real, synchronous tool. Only the parsing of a turn and the rendering of a result
are replaced: every turn but the last counts as a call, and every result is random tokens.
"""

import random
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from benchmarks.workloads import StepWorkload, ToolUse

# It adds nothing to a prompt. The rest is what the trainer asks of a template for tools.
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.content }} "
    "{% for call in message.tool_calls or [] %}<call>{{ call.function | tojson }}</call> {% endfor %}"
    "{% if message.role == 'assistant' %}{{ eos_token }} {% endif %}{% endfor %}"
)


def wait(seconds: float) -> str:
    """Sleep.

    Args:
        seconds: For how long.
    """
    time.sleep(seconds)
    return str(seconds)


def tool_seconds(tools: ToolUse, tokens: Sequence[int]) -> float:
    """The seeded time of the call that follows these tokens: the prompt, and the completion so far."""
    seed = zlib.crc32(repr(list(tokens)).encode())
    return tools.median_seconds * random.Random(seed).lognormvariate(0, tools.sigma)


class ScriptedCalls:
    def __init__(self, workload: StepWorkload) -> None:
        assert workload.tools is not None
        self._tools = workload.tools
        self._prompt_tokens = workload.prompt_tokens
        self._stops = workload.stop_token_ids
        self._hurried = False

    @contextmanager
    def installed(self) -> Iterator[None]:
        from grpokit.rollout.agents.chat import ToolChat

        with patch.multiple(ToolChat, read_reply=self.read_reply, result_tokens=self.result_tokens):
            yield

    @contextmanager
    def hurried(self) -> Iterator[None]:
        """For a warm-up, with a tenth of each wait."""
        self._hurried = True
        try:
            yield
        finally:
            self._hurried = False

    def read_reply(
        self, ids: Sequence[int], before: Sequence[int], schemas: object, finished: bool
    ) -> tuple[dict[str, Any], list[Any]]:
        from grpokit.rollout.agents.tools import Call

        message = {"role": "assistant", "content": ""}
        turn = 1 + sum(token >= self._stops.start for token in before[self._prompt_tokens :])
        if not finished or turn >= self._tools.turns:
            return message, []
        seconds = tool_seconds(self._tools, [*before, *ids])
        call = Call(wait.__name__, {"seconds": seconds / 10 if self._hurried else seconds})
        return {**message, "tool_calls": [call.as_entry()]}, [call]

    def result_tokens(self, results: Sequence[dict[str, Any]]) -> list[int]:
        """None of them is a stop token, so the stop tokens of a completion count its turns."""
        generator = random.Random(str(results[-1]["content"]))
        return generator.choices(range(self._stops.start), k=self._tools.result_tokens)
