"""Cheap warm-ups. They use the very `Sampler` that is timed afterwards, and so the same kernels and graphs."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from typing import TYPE_CHECKING

import torch
from transformers import PreTrainedModel

from benchmarks.workloads import random_prompts

if TYPE_CHECKING:
    from grpokit_generation import Sampler

SHORT_COMPLETION = 32
WARM_UP_CALLS = 24  # of `Sampler.on_step`


class EarlyStops:
    """Makes a model's stop tokens likelier for a while, by scaling their rows of the head."""

    def __init__(self, model: PreTrainedModel, stop_token_ids: range) -> None:
        self._head = model.get_output_embeddings()
        self._stops = slice(stop_token_ids.start, stop_token_ids.stop)
        ids = torch.tensor(random_prompts(4, 32, stop_token_ids.start), device=model.device)
        with torch.no_grad():
            logits = model(input_ids=ids, use_cache=False).logits.float()
        stops, others = logits[..., self._stops], logits[..., : stop_token_ids.start].logsumexp(-1)
        self._scale = 1.0
        for _ in range(200):
            log_odds = (self._scale * stops).logsumexp(-1) - others
            if log_odds.median() >= -math.log(SHORT_COMPLETION):
                break
            self._scale *= 1.05

    @contextmanager
    def active(self) -> Iterator[None]:
        rows = self._head.weight.detach()[self._stops]
        original = rows.clone()
        rows.mul_(self._scale)
        try:
            yield
        finally:
            rows.copy_(original)


class _WarmError(Exception):
    pass


def sample_briefly(sampler: "Sampler", prompts: Sequence[Sequence[int]], group_size: int) -> None:
    """Start a rollout, and abandon it after its first tokens."""
    calls = count(1)

    def stop_when_warm() -> None:
        if next(calls) >= WARM_UP_CALLS:
            raise _WarmError

    sampler.on_step = stop_when_warm
    with suppress(_WarmError):
        sampler.sample(prompts, group_size, seeds=range(len(prompts)))
    sampler.on_step = None
