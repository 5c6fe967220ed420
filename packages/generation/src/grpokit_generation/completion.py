"""What sampling returns."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Completion:
    """One sampled continuation of a prompt.

    Attributes:
        token_ids: The sampled tokens, the stop token included.
        sampler_logprobs: Each token's log-probability at the temperature alone, before filters and penalties.
        finished: Whether the last token is a stop token, even if it came exactly at the length cap.
    """

    token_ids: tuple[int, ...]
    sampler_logprobs: tuple[float, ...]
    finished: bool
