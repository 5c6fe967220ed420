"""Turn sampled token ids into the text or the messages that rewards and tools read."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from grpokit.records import Member, Messages


def read_completion(tokenizer: PreTrainedTokenizerBase, member: Member) -> str | Messages:
    if member.messages is not None:
        return member.messages
    ids = list(member.completion.token_ids)
    text = str(tokenizer.decode(np.array(ids), skip_special_tokens=True))  # A list is checked entry by entry.
    if isinstance(member.prompt, str):
        return text
    return [parse_reply(tokenizer, ids, member.prompt_ids) or {"role": "assistant", "content": text}]


def parse_reply(
    tokenizer: PreTrainedTokenizerBase, ids: Sequence[int], before: Sequence[int], tools: Sequence[Any] = ()
) -> dict[str, Any] | None:
    """The message that the tokenizer's response template finds, if there is one and the reply follows it."""
    if getattr(tokenizer, "response_template", None) is None:
        return None
    try:
        message = tokenizer.parse_response(list(ids), prefix=list(before), tools=list(tools) or None)
    except (ValueError, TypeError, KeyError):  # A model in training may write what its template cannot parse.
        return None
    if not message:
        return None
    return {**message, "content": (message.get("content") or "").removesuffix(tokenizer.eos_token or "")}
