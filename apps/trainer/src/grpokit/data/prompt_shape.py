"""What counts as a prompt. Nothing here imports torch."""

from collections.abc import Mapping

from grpokit.data.limits import DEPTH


def prompt_fault(prompt: object) -> str | None:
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


def without_saved_nulls(prompt: object) -> object:
    """Drop a chat's nulls if a user's message has one, which shows that Arrow once held the chat and added them.

    `Dataset.to_json`, `to_list` and `map` write those nulls out as if they were the author's.
    """
    if isinstance(prompt, list) and any(map(_has_added_null, prompt)):
        return without_nulls(prompt)
    return prompt


def _has_added_null(message: object) -> bool:
    return isinstance(message, dict) and message.get("role") == "user" and None in message.values()


def without_nulls(value: object, levels: int = DEPTH) -> object:
    """Deeper nesting is left for the check of limits to name."""
    if levels and isinstance(value, dict):
        return {key: without_nulls(item, levels - 1) for key, item in value.items() if item is not None}
    if levels and isinstance(value, list):
        return [without_nulls(item, levels - 1) for item in value]
    return value
