"""What sampling returns, and the same while it is being written."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from grpokit_generation.stops import Stops
from grpokit_models import Placed


@dataclass(frozen=True, slots=True, eq=False)
class Routes:
    """The experts that each token was sent to, as arrays [tokens, routers, top_k] of uint8, or int16 past 256 experts.

    Attributes:
        prompt: For each token of the prompt. Completions that agree on them share one array.
        completion: For each token of the completion, except appended ones that filled it to the length cap.
    """

    prompt: np.ndarray
    completion: np.ndarray


@dataclass(frozen=True, slots=True)
class Completion:
    """One sampled continuation of a prompt.

    Attributes:
        token_ids: The tokens, with each turn's stop token and whatever the caller appended.
        sampler_logprobs: Each token's log-probability at the temperature alone, before filters and penalties.
            It is 0 for an appended token.
        finished: Whether the last token was sampled and is a stop token or completes a stop string, even if it came
            exactly at the length cap.
        sampled: For each token, whether it was sampled or appended. `None` from a call of one turn.
        routes: The experts that its tokens were sent to, if the sampler records them.
    """

    token_ids: tuple[int, ...]
    sampler_logprobs: tuple[float, ...]
    finished: bool
    sampled: tuple[bool, ...] | None = None
    routes: Routes | None = field(default=None, compare=False, repr=False)


class Transcript:
    """A completion so far, on the host. The engine and `generate` both write it, and it decides when a turn ends."""

    def __init__(self, prompt: Sequence[int], key: int, max_new_tokens: int, stops: Stops, images: Placed = ()) -> None:
        self.prompt = prompt
        self.images = images  # in the prompt
        self.key = key  # The source of its randomness.
        self.tokens: list[int] = []
        self.routes: Routes | None = None  # up to the end of its latest turn
        self._logprobs: list[float] = []
        self._appended: list[range] = []
        self._max_new_tokens = max_new_tokens
        self._stops = stops
        self._turn_start = 0
        self._finished = False

    @property
    def room(self) -> int:
        return self._max_new_tokens - len(self.tokens)

    @property
    def turn_is_over(self) -> bool:
        return self._finished or not self.room

    def add_sampled(self, tokens: Sequence[int], logprobs: Sequence[float]) -> bool:
        """Take tokens up to the end of the turn. Returns whether it has ended."""
        start = len(self.tokens)
        self.tokens += tokens
        self._logprobs += logprobs
        end = self._stops.first_end(self.prompt, self.tokens, self._turn_start, start)
        if end is not None:
            del self.tokens[end:], self._logprobs[end:]
            self._finished = True
        return self.turn_is_over

    def start_turn(self, appended: Sequence[int]) -> None:
        if appended or self.room:
            self._finished = False
        self._appended.append(range(len(self.tokens), len(self.tokens) + len(appended)))
        self.tokens += appended
        self._logprobs += [0.0] * len(appended)
        self._turn_start = len(self.tokens)

    def completion(self, *, in_turns: bool) -> Completion:
        if math.isnan(sum(self._logprobs)):
            raise FloatingPointError(
                "The model gave NaN or infinite logits while sampling. Its weights have diverged, or float16 "
                "overflowed: lower the learning rate, or use bfloat16."
            )
        sampled = [True] * len(self.tokens)
        for span in self._appended:
            sampled[span.start : span.stop] = [False] * len(span)
        flags = tuple(sampled) if in_turns else None
        return Completion(tuple(self.tokens), tuple(self._logprobs), self._finished, flags, self.routes)
