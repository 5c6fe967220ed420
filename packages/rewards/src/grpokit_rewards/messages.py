"""Read a completion, whether it is text or a list of chat messages."""

from collections.abc import Mapping, Sequence
from typing import Any

Completion = str | Sequence[Mapping[str, Any]]

# Where the response templates of different model families put the reasoning.
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


def replies(completion: Completion) -> list[Mapping[str, Any]]:
    """The model's own messages, without those of tools. There is at least one."""
    if isinstance(completion, str):
        return [{"content": completion}]
    return [message for message in completion if message.get("role", "assistant") == "assistant"] or [{}]


def content(message: Mapping[str, Any]) -> str:
    parts = message.get("content") or ""
    return parts if isinstance(parts, str) else "".join(part.get("text") or "" for part in parts)


def final_text(completion: Completion) -> str:
    return content(replies(completion)[-1])


def reasoned_apart(message: Mapping[str, Any]) -> bool:
    """Whether a response template has moved finished reasoning out of the content."""
    return bool(content(message)) and any(message.get(field) for field in _REASONING_FIELDS)
