"""A conversation as a person reads it. Nothing here imports torch."""

import json
from collections.abc import Mapping
from typing import Any

from grpokit.data.images.messages import flat_text


def turns(content: str | list[dict[str, Any]]) -> list[str]:
    """One text for each message, which names its role if there are several."""
    if isinstance(content, str):
        return [content]
    if len(content) == 1:
        return [_message(content[0])]
    return [f"[{message.get('role')}] {_message(message)}" for message in content]


def _message(message: Mapping[str, Any]) -> str:
    """Its content, with any reasoning before it and any tool calls after it."""
    rest = (key for key in message if key not in ("role", "name", "reasoning_content", "content"))
    lines = []
    for key in ("reasoning_content", "name", "content", *rest):
        if not (part := message.get(key)):
            continue
        if key == "content":
            lines.append(flat_text(part))
        elif key == "tool_calls" and isinstance(part, list):
            lines += map(_call, part)
        else:
            lines.append(part if isinstance(part, str) else _json(part))
    return "\n".join(lines)


def _call(entry: object) -> str:
    match entry:
        case {"function": {"name": name, "arguments": arguments}}:
            return f"{name}({_json(arguments)})"
    return _json(entry)


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, skipkeys=True, default=str)
