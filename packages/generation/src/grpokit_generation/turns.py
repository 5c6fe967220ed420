"""Completions of several turns: what each holds so far, and what the caller appends to it."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from grpokit_generation.completion import Completion
from grpokit_generation.config import SamplingConfig

Key = tuple[int, int]  # A prompt's index, and a member's index in its group.
Respond = Callable[[Mapping[Key, Completion]], Mapping[Key, Sequence[int]]]

_EMPTY = Completion((), (), finished=False, sampled=())


class Turns:
    """The record on the host, which the engine and `generate` both add to."""

    def __init__(self, respond: Respond, config: SamplingConfig, vocab_size: int, device: torch.device) -> None:
        self._respond = respond
        self._config = config
        self._vocab_size = vocab_size
        self._device = device
        self._completions: dict[Key, Completion] = {}

    def tokens(self, key: Key) -> tuple[int, ...]:
        return self._completions.get(key, _EMPTY).token_ids

    def completions(self) -> list[Completion]:
        return [self._completions[key] for key in sorted(self._completions)]

    def end(self, turns: Mapping[Key, tuple[Sequence[int], Sequence[float]]]) -> dict[Key, list[int]]:
        """Add turns' tokens and log-probs, and ask the caller. Returns the rows that go on, with what was appended."""
        for key, (tokens, logprobs) in turns.items():
            self._add(key, tokens, logprobs, sampled=True)
        if any(math.isnan(sum(logprobs)) for _, logprobs in turns.values()):
            return {}  # The sampler is about to raise, and the caller must not act on these tokens.
        with torch.autocast(self._device.type, enabled=False):
            responses = self._respond({key: self._completions[key] for key in sorted(turns)})
        if not isinstance(responses, Mapping) or not all(key in turns for key in responses):
            raise TypeError(
                f"respond returned {responses!r:.80}. Return a dict from some of the keys that it was given "
                "to the token ids to append, or {} to end every row."
            )
        appended = {key: self._checked(key, tokens) for key, tokens in responses.items() if tokens is not None}
        for key, tokens in appended.items():
            if tokens:
                self._add(key, tokens, [0.0] * len(tokens), sampled=False)
        return {key: tokens for key, tokens in appended.items() if len(self.tokens(key)) < self._config.max_new_tokens}

    def _add(self, key: Key, tokens: Sequence[int], logprobs: Sequence[float], *, sampled: bool) -> None:
        before = self._completions.get(key, _EMPTY)
        self._completions[key] = Completion(
            (*before.token_ids, *tokens),
            (*before.sampler_logprobs, *logprobs),
            finished=sampled and tokens[-1] in self._config.stop_token_ids,
            sampled=(*(before.sampled or ()), *[sampled] * len(tokens)),
        )

    def _checked(self, key: Key, response: Any) -> list[int]:
        try:
            tokens = [operator.index(token) for token in response]
        except TypeError:
            raise TypeError(f"respond returned {response!r:.60} for row {key}. Tokenize it first.") from None
        if outside := [token for token in tokens if not 0 <= token < self._vocab_size]:
            raise ValueError(
                f"respond returned token id {outside[0]} for row {key}, but the model's ids run from 0 to "
                f"{self._vocab_size - 1}. Use the model's own tokenizer."
            )
        if len(tokens) > (room := self._config.max_new_tokens - len(self.tokens(key))):
            raise ValueError(
                f"respond returned {len(tokens)} tokens for row {key}, where max_new_tokens leaves room for {room}. "
                "Shorten them, or leave the row out to end it."
            )
        return tokens
