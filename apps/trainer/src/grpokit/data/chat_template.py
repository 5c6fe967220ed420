"""Apply a chat template so that it drops no message unnoticed."""

from collections.abc import Mapping
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from grpokit.records import Messages

_ROLES = ("system", "user", "assistant", "tool")
_MARKER = "grpokit-marker"


class ChatTemplate:
    """A tokenizer's template. Some multimodal templates read only a list of parts, and silently drop a string."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, options: Mapping[str, object]) -> None:
        self._tokenizer = tokenizer
        self._options: Mapping[str, Any] = options
        self._parts_by_role: dict[str, bool] = {}

    def apply(self, messages: Messages, **options: object) -> Any:
        """`apply_chat_template`, with each text in the form that the template reads for its role."""
        if self._tokenizer.chat_template is None and "chat_template" not in self._options:
            raise ValueError(
                "The prompts are chat messages, but the tokenizer has no chat template. "
                "Use text prompts or an instruct model, or set tokenizer.chat_template."
            )
        chat = [self._readable(message) for message in messages]
        return self._tokenizer.apply_chat_template(chat, **{**self._options, **options})

    def _readable(self, message: dict[str, Any]) -> dict[str, Any]:
        if isinstance(message.get("content"), str) and self._needs_parts(message["role"]):
            return {**message, "content": _as_parts(message["content"])}
        return message

    def _needs_parts(self, role: str) -> bool:
        if role not in self._parts_by_role:
            self._parts_by_role[role] = not self._renders_marker(role, _MARKER) and self._renders_marker(
                role, _as_parts(_MARKER)
            )
        return self._parts_by_role[role]

    def _renders_marker(self, role: str, content: str | list[dict[str, str]]) -> bool:
        chat: Messages = [{"role": role, "content": content}]
        question = {"role": "user", "content": "?"}
        if role == "system":
            chat.append(self._readable(question))
        elif role != "user":
            chat.insert(0, self._readable(question))
        plain = {"tokenize": False, "add_generation_prompt": False, "continue_final_message": False}
        try:
            return _MARKER in str(self._tokenizer.apply_chat_template(chat, **{**self._options, **plain}))
        except (TemplateError, TypeError, ValueError):
            return False


def _as_parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}]


def encode_chat(template: ChatTemplate, messages: Messages, index: int) -> list[int]:
    """Many templates silently skip a message whose role they do not know, such as `User` or `human`."""
    ids = _chat_ids(template, messages, index)
    for place, message in enumerate(messages):
        if message["role"] in _ROLES or not isinstance(message.get("content"), str):
            continue
        changed = [*messages[:place], {**message, "content": f"{message['content']} 1"}, *messages[place + 1 :]]
        if _chat_ids(template, changed, index) == ids:
            raise ValueError(
                f"The chat template leaves out the message with the role {message['role']!r:.60} in row {index} "
                f"(counted from 0). Give it one of the roles {', '.join(_ROLES)}."
            )
    return ids


def _chat_ids(template: ChatTemplate, messages: Messages, index: int) -> list[int]:
    try:
        return template.apply(messages, tokenize=True, return_dict=False)
    except TemplateError as error:
        raise ValueError(f"The chat template rejects the prompt in row {index} (counted from 0): {error}") from error
