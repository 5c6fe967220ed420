"""Where a turn ends: at a stop token, or at the token that completes a stop string."""

from collections.abc import Sequence
from typing import Any

from grpokit_generation.config import SamplingConfig

_PART_OF_A_CHARACTER = "\N{REPLACEMENT CHARACTER}"
_CHARACTER_BYTES = 4


class Stops:
    """Strings are looked for in the tokenizer's own decoding of the turn, with its special tokens."""

    def __init__(self, config: SamplingConfig, tokenizer: Any) -> None:
        if config.stop_strings and not callable(getattr(tokenizer, "decode", None)):
            raise ValueError(
                f"stop_strings={list(config.stop_strings)!r} needs the model's tokenizer, got {tokenizer!r:.60}. "
                "Pass it as Sampler(..., tokenizer=tokenizer)."
            )
        self._tokens = frozenset(config.stop_token_ids)
        self._strings = config.stop_strings
        self._tokenizer = tokenizer
        # No string spans more tokens than it has bytes.
        self._reach = max((len(string.encode()) for string in self._strings), default=0)
        self._endings = {_PART_OF_A_CHARACTER, *(string[-1] for string in self._strings)}
        self._may_complete: dict[int, bool] = {}

    def first_end(self, prompt: Sequence[int], tokens: list[int], turn_start: int, start: int) -> int | None:
        """The length at which the turn ends, if a token from `start` on ends it."""
        if not self._strings and self._tokens.isdisjoint(tokens[start:]):
            return None
        for end, token in enumerate(tokens[start:], start + 1):
            if token in self._tokens:
                return end
            if self._strings and self._is_suspect(token) and self._holds_a_string(prompt, tokens, turn_start, end):
                return end
        return None

    def _is_suspect(self, token: int) -> bool:
        """Most tokens lack the last character of every string, which spares decoding the text before them."""
        if token not in self._may_complete:
            text = self._decode([token, token])  # Some tokenizers drop the first token's leading space.
            self._may_complete[token] = not self._endings.isdisjoint(text)
        return self._may_complete[token]

    def _holds_a_string(self, prompt: Sequence[int], tokens: list[int], turn_start: int, end: int) -> bool:
        # Decoding that starts inside a character can spoil all the single bytes that follow.
        for margin in range(1, _CHARACTER_BYTES + 1):
            start = end - self._reach - margin
            if start <= turn_start:
                before = [tokens[turn_start - 1] if turn_start else prompt[-1]]
                text = self._text_after(before, tokens[turn_start:end])
                break
            text = self._decode(tokens[start:end])
            if not text.startswith(_PART_OF_A_CHARACTER):
                break
        return any(string in text for string in self._strings)

    def _text_after(self, before: list[int], tokens: list[int]) -> str:
        """A token's text can depend on whether another comes before it."""
        opening = self._decode(before)
        if _PART_OF_A_CHARACTER in opening:
            return self._decode(tokens)
        text = self._decode(before + tokens)
        return text.removeprefix(opening) if text.startswith(opening) else self._decode(tokens)

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=False, clean_up_tokenization_spaces=False)
