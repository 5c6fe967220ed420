"""What counts as a prompt. Nothing here imports torch."""

from collections.abc import Mapping
from typing import Any


def prompt_fault(prompt: Any) -> str | None:
    if prompt is None or prompt == [] or (isinstance(prompt, str) and not prompt.strip()):
        return "is empty"
    if isinstance(prompt, str):
        return None
    if not isinstance(prompt, list):
        return f"is {prompt!r:.60}, where text or a list of messages belongs"
    for message in prompt:
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str) or not message["role"]:
            return 'is a list, but not of messages such as {"role": "user", "content": "..."}'
        if not isinstance(message.get("content"), str | list) and not message.get("tool_calls"):
            return "has a message with no text as its 'content'"
    return None
