"""A completion that goes on in another call of the sampler, which takes images only in a prompt."""

from dataclasses import replace

import numpy as np

from grpokit_generation import Completion, Routes


def with_response(turn: Completion, response: list[int]) -> Completion:
    sampled = turn.sampled or (True,) * len(turn.token_ids)
    return replace(
        turn,
        token_ids=(*turn.token_ids, *response),
        sampler_logprobs=turn.sampler_logprobs + (0.0,) * len(response),
        sampled=sampled + (False,) * len(response),
    )


def joined(earlier: Completion, later: Completion, most_tokens: int) -> Completion:
    """`later` has `earlier` at the end of its prompt, and knows nothing of the tokens that this has used up."""
    routes = None
    if earlier.routes and later.routes:
        recorded = len(earlier.routes.prompt) + len(earlier.routes.completion)
        parts = earlier.routes.completion, later.routes.prompt[recorded:], later.routes.completion
        routes = Routes(earlier.routes.prompt, np.concatenate(parts)[:most_tokens])
    token_ids = earlier.token_ids + later.token_ids
    assert earlier.sampled is not None
    return Completion(
        token_ids=token_ids[:most_tokens],
        sampler_logprobs=(earlier.sampler_logprobs + later.sampler_logprobs)[:most_tokens],
        finished=later.finished and len(token_ids) <= most_tokens,
        sampled=(earlier.sampled + (later.sampled or (True,) * len(later.token_ids)))[:most_tokens],
        routes=routes,
    )
