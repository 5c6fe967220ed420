"""How many drafts a step verifies.

The choice reads only this rollout's tokens and a model of a step's cost, never a clock or an earlier rollout. It
decides the batches, and so the rounding, which a resumed run must repeat.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from grpokit_generation.config import MAX_DRAFT
from grpokit_generation.engine import Engine
from grpokit_generation.graphs import BUCKETS, CHEAP_TOKENS, bucket_for
from grpokit_generation.rows import MAX_ROWS

_LEAST_GAIN = 1.03
_SECOND_PASS = 10  # microseconds for a recurrent layer's four launches. It is an estimate, not a fit.
_HEAD_PASS = 100  # microseconds for the small kernels of a multi-token head's draft
_MEMORY = 0.97  # What is left of a try's weight after each report.
_PRIOR_TRIES = 16  # A row's own rate counts once it has had about this many.


class StepCost(NamedTuple):
    """Microseconds."""

    fixed: float  # to start the kernels and read the weights
    per_token: float
    per_cached_token: float
    wide: float  # what drafting and a wide step's attention add
    per_row: float = 0.0  # to read and write its recurrent states
    experts: float = 0.0  # to read all of them
    routed_share: float = 1.0  # of the experts, for one token
    per_draft: float = 0.0  # for a pass through a multi-token head and the output head


def step_cost(engine: Engine) -> StepCost | None:
    """Fitted to an H100. Other cards are taken to have the bandwidth and the arithmetic of a desktop card."""
    if engine.graphs is None or engine.graphs.obstacle:
        return None
    is_hopper = torch.cuda.get_device_properties(engine.device).shared_memory_per_block_optin > 200_000
    bytes_per_us, flops_per_us = (2.7e6, 1.2e9) if is_hopper else (0.9e6, 1.2e8)
    layers = len(engine.cache.data)
    dense, experts = engine.weights_read
    a_weight = engine.cache.dtype.itemsize / bytes_per_us
    head = engine.head_drafts
    return StepCost(
        fixed=layers * (18 if engine.decoder.fused else 80) + dense * a_weight,
        per_token=0.01 * layers + 2 * (dense + experts * engine.routed_share) / flops_per_us,
        per_cached_token=sum(pool.shape.token_bytes for pool in engine.cache.pools if not pool.shape.window)
        / bytes_per_us,
        wide=15 + 2.5 * layers + _SECOND_PASS * len(engine.cache.state_pools),
        per_row=2 * sum(pool.shape.state_bytes for pool in engine.cache.pools) / bytes_per_us,
        experts=experts * a_weight,
        routed_share=engine.routed_share,
        per_draft=_HEAD_PASS + (head.weights_read + head.output_weights) * a_weight if head else 0.0,
    )


class DraftPolicy:
    def __init__(self, asked: int | None, cost: StepCost | None) -> None:
        """With no number asked for, it drafts where that pays at this cost, and never without one."""
        self._asked = asked
        self._cost = cost if asked is None else None
        self._reported = np.zeros((MAX_ROWS, 2))  # each slot's tries and hits
        self._recent = np.zeros((MAX_ROWS, 2))  # the same, with the old ones fading

    @property
    def is_adaptive(self) -> bool:
        return self._cost is not None

    def restart(self, slots: Sequence[int]) -> None:
        self._reported[slots] = self._recent[slots] = 0

    def observe(self, slots: Sequence[int], tries_and_hits: Sequence[Sequence[int]]) -> None:
        if self._cost and slots:
            counts = np.array(tries_and_hits)
            self._recent[slots] = _MEMORY * self._recent[slots] + counts - self._reported[slots]
            self._reported[slots] = counts

    def drafts_for(self, slots: Sequence[int], cached_tokens: int) -> int:
        if self._cost is None:
            return min(self._asked or 0, BUCKETS[-1] // len(slots) - 1)
        tries, hits = self._recent[slots].T
        mean = hits.sum() / (tries.sum() + _PRIOR_TRIES)
        rates = np.sort((hits + _PRIOR_TRIES * mean) / (tries + _PRIOR_TRIES))
        slowest = rates[len(rates) // 8]

        def time_a_token(cost: StepCost, drafts: int) -> float:
            """The slowest rows decide how many steps there are, and all rows what the steps hold."""
            shared = cost.fixed + cost.wide * bool(drafts) + cost.per_draft * drafts
            own = cost.per_token * bucket_for(len(slots) * (1 + drafts)) + cost.per_cached_token * cached_tokens
            own += cost.per_row * len(slots) * (1 + mean * bool(drafts))  # An accepted draft takes a second pass.
            shared += cost.experts * (1 - (1 - cost.routed_share) ** (len(slots) * (1 + drafts)))
            total = shared / _tokens_per_pass(slowest, drafts) + own / _tokens_per_pass(mean, drafts)
            return total * (_LEAST_GAIN if drafts else 1)

        most = max(0, min(MAX_DRAFT, CHEAP_TOKENS // len(slots) - 1))
        times = [time_a_token(self._cost, drafts) for drafts in range(most + 1)]
        return times.index(min(times))


def _tokens_per_pass(rate: float, drafts: int) -> float:
    return sum(rate**depth for depth in range(drafts + 1))
