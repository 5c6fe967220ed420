"""What sampling returns."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Completion:
    """One sampled continuation of a prompt.

    Attributes:
        token_ids: The tokens, with each turn's stop token and whatever `respond` appended.
        sampler_logprobs: Each token's log-probability at the temperature alone, before filters and penalties.
            It is 0 for an appended token.
        finished: Whether the last token is a sampled stop token, even if it came exactly at the length cap.
        sampled: For each token, whether it was sampled or appended. `None` from a call without `respond`.
    """

    token_ids: tuple[int, ...]
    sampler_logprobs: tuple[float, ...]
    finished: bool
    sampled: tuple[bool, ...] | None = None
