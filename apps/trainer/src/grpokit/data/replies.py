"""Turn sampled token ids into the text or the messages that rewards and tools read."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase, TokenizersBackend

from grpokit.records import Member, Messages

_STOCK_DECODING = {name: getattr(TokenizersBackend, name, None) for name in ("decode", "_decode")}


def read_completions(tokenizer: PreTrainedTokenizerBase, members: Sequence[Member]) -> list[str | Messages]:
    texts = iter(_decode(tokenizer, [member.completion.token_ids for member in members if member.messages is None]))
    completions: list[str | Messages] = []
    for member in members:
        if member.messages is None:
            completions.append(_reply(tokenizer, member, next(texts)))
        else:
            completions.append(member.messages)
    return completions


def _decode(tokenizer: PreTrainedTokenizerBase, rows: Sequence[Sequence[int]]) -> list[str]:
    """Where `decode` only passes a row on to the backend, the backend takes all rows at once, on every core."""
    stock_class = all(getattr(type(tokenizer), name, None) is method for name, method in _STOCK_DECODING.items())
    patched = vars(tokenizer).keys() & _STOCK_DECODING.keys()
    if stock_class and not patched and not tokenizer.clean_up_tokenization_spaces:
        return list(tokenizer.backend_tokenizer.decode_batch(rows, skip_special_tokens=True))
    # Arrays, because `decode` checks a list entry by entry.
    return [str(tokenizer.decode(np.array(ids), skip_special_tokens=True)) for ids in rows]


def _reply(tokenizer: PreTrainedTokenizerBase, member: Member, text: str) -> str | Messages:
    if isinstance(member.prompt, str):
        return text
    parsed = parse_reply(tokenizer, member.completion.token_ids, member.prompt_ids)
    return [parsed or {"role": "assistant", "content": text}]


def parse_reply(
    tokenizer: PreTrainedTokenizerBase, ids: Sequence[int], before: Sequence[int], tools: Sequence[Any] = ()
) -> dict[str, Any] | None:
    """The message that the tokenizer's response template finds, if there is one and the reply follows it."""
    if getattr(tokenizer, "response_template", None) is None:
        return None
    try:
        message = tokenizer.parse_response(list(ids), prefix=list(before), tools=list(tools) or None)
    except (ValueError, TypeError, KeyError, RecursionError):  # A model in training may write anything.
        return None
    if not message:
        return None
    return {**message, "content": (message.get("content") or "").removesuffix(tokenizer.eos_token or "")}
