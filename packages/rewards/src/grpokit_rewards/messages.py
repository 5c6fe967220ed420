"""Read a completion, whether it is text or a list of chat messages."""

from collections.abc import Mapping, Sequence
from typing import Any

Completion = str | Sequence[Mapping[str, Any]]

# Where the response templates of different model families put the reasoning.
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_OPEN, _CLOSE = "<think>", "</think>"
_LONGEST_ENDING = 64  # characters of the special tokens that end a turn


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


def prompt_text(prompt: Completion) -> str:
    return prompt if isinstance(prompt, str) else "\n".join(map(content, prompt))


def without_reasoning(
    completions: Sequence[Completion], raw_prompts: Sequence[str] | None, raw_completions: Sequence[str] | None
) -> list[str]:
    absent = [""] * len(completions)
    return list(map(_after_reasoning, completions, raw_prompts or absent, raw_completions or absent))


def _after_reasoning(completion: Completion, raw_prompt: str, raw: str) -> str:
    """The last message without its reasoning, or nothing if that never ends. The raw texts may be empty."""
    turns = replies(completion)
    text = content(turns[-1])
    if _CLOSE in text or reasoned_apart(turns[-1]) or len(turns) > 1:
        return text.rpartition(_CLOSE)[2].partition(_OPEN)[0]
    if _CLOSE in raw:  # The tags are special tokens, so only the raw text shows where the reasoning ends.
        reply = raw.rpartition(_CLOSE)[2]
        endings = (reply[: len(reply) - cut].strip() for cut in range(min(len(reply), _LONGEST_ENDING) + 1))
        return next(filter(text.rstrip().endswith, endings), "")
    if raw_prompt.rstrip().endswith(_OPEN) or raw.lstrip().startswith(_OPEN):
        return ""
    return text.partition(_OPEN)[0]
