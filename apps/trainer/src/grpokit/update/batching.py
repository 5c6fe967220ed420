"""Cut an optimizer step's rows into micro-batches, in a way that cannot change the gradient."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, groupby

import numpy as np
import torch

from grpokit.distributed.partition import balanced, shard_of
from grpokit.model.padding import pad, split_by_length
from grpokit.records import MicroBatch, Padded, Row, StepBatch
from grpokit_generation import Completion
from grpokit_loss import LossBatch, Objective, row_weights
from grpokit_packing import Pack, pack


@dataclass(frozen=True, kw_only=True)
class Batcher:
    objective: Objective
    mask_truncated: bool
    packed: bool
    device: torch.device
    skips_zero_advantage: bool  # whether such rows may be left out
    reads_sampler: bool  # whether the loss compares with the sampler's log-probs
    fixed_rows: int | None  # set where the loss depends on the split: every row is computed, this many at a time
    rank: int = 0
    ranks: int = 1

    def step_batch(self, rows: Sequence[Row], token_budget: int, *, keep_all: bool = False) -> StepBatch:
        """Weigh the tokens over the whole step first, so that each micro-batch's loss is a plain weighted sum.

        Zero-advantage rows still count in the weights, and with `keep_all` they are computed too.
        """
        counts = [self._trained_tokens(row) for row in rows]
        weights = row_weights(torch.tensor(counts), self.objective)
        needed = [
            i
            for i, row in enumerate(rows)
            if counts[i] and (keep_all or not self.skips_zero_advantage or row.advantage)
        ]
        # With one row the gradients are zero instead of missing, so momentum and weight decay still take their step.
        needed = needed or [min(range(len(rows)), key=lambda i: _length(rows[i]))]
        cut: Iterable[tuple[tuple[int, ...], Pack | Padded]]
        if size := self.fixed_rows:
            kinds = _by_policy(rows, range(len(rows)))
            passes = [kind[first : first + size] for kind in kinds for first in range(0, len(kind), size)]
            cut = [(tuple(batch), self._fixed(rows, batch)) for batch in shard_of(passes, self.rank, self.ranks)]
            own = [i for members, _ in cut for i in members]
        else:
            passes = []
            own = [needed[i] for i in balanced([rows[i] for i in needed], self.ranks, self.packed)[self.rank]]
            cut = list((_pack if self.packed else _pad)(rows, own, token_budget))
            own += sorted(set(range(len(rows))) - set(needed)) if self.rank == 0 else []
        micro_batches = (
            MicroBatch(
                members, inputs.to(self.device), self._targets([rows[i] for i in members], weights[list(members)])
            )
            for members, inputs in cut
        )
        return StepBatch(tuple(rows), tuple(counts), tuple(own), tuple(micro_batches), len(passes))

    def single(self, prompt_ids: tuple[int, ...], token_ids: tuple[int, ...]) -> MicroBatch:
        """A made-up row, for a pass that trains nothing."""
        row = Row(prompt_ids, Completion(token_ids, (0.0,) * len(token_ids), True), 1.0)
        [micro] = replace(self, rank=0, ranks=1).step_batch([row], _length(row)).micro_batches
        return micro

    def _is_dropped(self, row: Row) -> bool:
        return self.mask_truncated and not row.completion.finished

    def _trained_tokens(self, row: Row) -> int:
        return 0 if self._is_dropped(row) else len(row.completion.token_ids) if row.mask is None else sum(row.mask)

    def _fixed(self, rows: Sequence[Row], members: Sequence[int]) -> Padded:
        batch = [rows[i] for i in members]
        seen = [0 if self._is_dropped(row) else len(row.completion.token_ids) for row in batch]
        return pad([row.prompt_ids for row in batch], [row.completion.token_ids for row in batch], seen)

    def _targets(self, rows: Sequence[Row], weights: torch.Tensor) -> LossBatch:
        masks = [self._mask(row) for row in rows] if any(row.mask or self._is_dropped(row) for row in rows) else None
        return LossBatch(
            token_ids=self._joined([row.completion.token_ids for row in rows], torch.long),
            lengths=tuple(len(row.completion.token_ids) for row in rows),
            advantages=self._joined([[row.advantage for row in rows]], torch.float32),
            weights=weights.to(self.device, torch.float32),
            mask=None if masks is None else self._joined(masks, torch.bool),
            old_logprobs=self._logprobs([row.old_logprobs for row in rows]),
            ref_logprobs=self._logprobs([row.ref_logprobs for row in rows]),
            sampler_logprobs=self._logprobs([_sampled(row) for row in rows]) if self.reads_sampler else None,
        )

    def _mask(self, row: Row) -> Sequence[bool]:
        dropped = self._is_dropped(row)
        return [not dropped] * len(row.completion.token_ids) if dropped or row.mask is None else row.mask

    def _logprobs(self, rows: Sequence[Sequence[float] | None]) -> torch.Tensor | None:
        known = [values for values in rows if values is not None]
        return self._joined(known, torch.float32) if len(known) == len(rows) else None

    def _joined(self, rows: Iterable[Sequence[float]], dtype: torch.dtype) -> torch.Tensor:
        values = np.fromiter(chain.from_iterable(rows), np.float64)  # which holds any token id, and is the fastest way
        return torch.from_numpy(values).to(dtype).to(self.device)


def _sampled(row: Row) -> Sequence[float]:
    """The old policy stands in for a sampler that gave no log-probs."""
    sampled = row.completion.sampler_logprobs
    return row.old_logprobs if row.old_logprobs and all(map(math.isnan, sampled)) else sampled


def _pack(rows: Sequence[Row], needed: Sequence[int], budget: int) -> Iterator[tuple[tuple[int, ...], Pack]]:
    for kind in _by_policy(rows, needed):
        groups = [list(members) for _, members in groupby(kind, key=lambda i: rows[i].prompt_ids)]
        prompts = [rows[group[0]].prompt_ids for group in groups]
        completions = [[rows[i].completion.token_ids for i in group] for group in groups]
        for packed in pack(prompts, completions, token_budget=budget):
            yield tuple(groups[group][member] for group, member in packed.rows), packed


def _pad(rows: Sequence[Row], needed: Sequence[int], budget: int) -> Iterator[tuple[tuple[int, ...], Padded]]:
    for kind in _by_policy(rows, needed):
        for batch in split_by_length([_length(rows[i]) for i in kind], budget):
            members = tuple(kind[i] for i in batch)
            yield members, pad([rows[i].prompt_ids for i in members], [rows[i].completion.token_ids for i in members])


def _by_policy(rows: Sequence[Row], needed: Sequence[int]) -> list[list[int]]:
    """Rows with and without old log-probs, apart, since a micro-batch has them for all of its rows or for none."""
    kinds = [[i for i in needed if (rows[i].old_logprobs is None) == fresh] for fresh in (False, True)]
    return [kind for kind in kinds if kind]


def _length(row: Row) -> int:
    return len(row.prompt_ids) + len(row.completion.token_ids)
