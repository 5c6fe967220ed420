"""Cut an optimizer step's rows into micro-batches, in a way that cannot change the gradient."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
import torch

from grpokit.distributed.partition import balanced, shard_of
from grpokit.model.padding import pad, split_by_length
from grpokit.records import MicroBatch, Padded, Row, StepBatch
from grpokit.update.routes import routed_tokens, share_a_prompt, without_last_targets
from grpokit_generation import Completion
from grpokit_loss import LossBatch, Objective, row_weights
from grpokit_models import Placed
from grpokit_packing import Pack, pack

Pass = tuple[tuple[int, ...], Pack | Padded]  # positions of rows in the step, and the model's inputs for them


@dataclass(frozen=True, kw_only=True)
class Batcher:
    objective: Objective
    mask_truncated: bool
    packed: bool
    device: torch.device
    skips_zero_advantage: bool  # whether such rows may be left out
    reads_sampler: bool  # whether the loss compares with the sampler's log-probs
    fixed_rows: int | None  # set where the loss depends on the split: every row is computed, this many at a time
    routed: bool = False  # whether micro-batches say which of their tokens count, and how each was routed
    balanced: bool = False  # whether the routers' loss needs every row
    rank: int = 0
    ranks: int = 1

    def step_batch(self, rows: Sequence[Row], token_budget: int, *, keep_all: bool = False) -> StepBatch:
        """Weigh the tokens over the whole step first, so that each micro-batch's loss is a plain weighted sum.

        Zero-advantage rows still count in the weights, and with `keep_all` they are computed too.
        """
        counts = [self._trained_tokens(row) for row in rows]
        weights = row_weights(torch.tensor(counts), self.objective)
        if self.fixed_rows:
            splits = _fixed_splits(rows, self.fixed_rows)
            passes = [self._fixed(rows, members) for members in shard_of(splits, self.rank, self.ranks)]
            own = [i for members, _ in passes for i in members]
        else:
            splits = []
            needed = self._needed(rows, counts, keep_all)
            shard = balanced([rows[i] for i in needed], self.ranks, self.packed)[self.rank]
            own = [needed[i] for i in shard]
            cut = _pack if self.packed else _pad
            # Routers also count a completion's last token, which is fed only if another follows.
            passes = list(cut(rows, own, token_budget, (0,) if self.routed else ()))
            if self.rank == 0:  # The first rank counts the skipped rows in its metrics.
                own += sorted(set(range(len(rows))) - set(needed))
        micro_batches = [self._micro_batch(rows, weights, *one) for one in passes]
        return StepBatch(tuple(rows), tuple(counts), tuple(own), tuple(micro_batches), len(splits))

    def single(self, prompt_ids: tuple[int, ...], token_ids: tuple[int, ...]) -> MicroBatch:
        """A dummy row, for a pass that trains nothing."""
        row = Row(prompt_ids, Completion(token_ids, (0.0,) * len(token_ids), True), 1.0)
        [micro] = replace(self, rank=0, ranks=1).step_batch([row], _length(row)).micro_batches
        return micro

    def _micro_batch(
        self, all_rows: Sequence[Row], weights: torch.Tensor, members: tuple[int, ...], inputs: Pack | Padded
    ) -> MicroBatch:
        rows, routed = [all_rows[i] for i in members], None
        if self.routed:
            routed = routed_tokens(rows, list(map(self._seen_tokens, rows)), inputs).to(self.device)
            inputs = without_last_targets(inputs, [len(row.completion.token_ids) for row in rows])
        return MicroBatch(members, inputs.to(self.device), self._targets(rows, weights[list(members)]), routed)

    def _needed(self, rows: Sequence[Row], counts: Sequence[int], keep_all: bool) -> list[int]:
        """The rows to compute."""
        if self.balanced:
            return list(range(len(rows)))
        skips = self.skips_zero_advantage and not keep_all
        needed = [i for i, row in enumerate(rows) if counts[i] and (row.advantage or not skips)]
        # With one row the gradients are zero instead of missing, so momentum and weight decay still take their step.
        return needed or [min(range(len(rows)), key=lambda i: _length(rows[i]))]

    def _is_dropped(self, row: Row) -> bool:
        return self.mask_truncated and not row.completion.finished

    def _seen_tokens(self, row: Row) -> int:
        """How many of its completion's tokens count for the routers."""
        return 0 if self._is_dropped(row) else len(row.completion.token_ids)

    def _trained_tokens(self, row: Row) -> int:
        if self._is_dropped(row):
            return 0
        if row.mask is None:
            return len(row.completion.token_ids)
        return sum(row.mask)

    def _fixed(self, rows: Sequence[Row], members: Sequence[int]) -> Pass:
        batch = [rows[i] for i in members]
        seen = list(map(self._seen_tokens, batch))
        inputs = pad(
            [row.prompt_ids for row in batch], [row.completion.token_ids for row in batch], seen, batch[0].images
        )
        return tuple(members), inputs

    def _targets(self, rows: Sequence[Row], weights: torch.Tensor) -> LossBatch:
        mask = None
        if any(row.mask or self._is_dropped(row) for row in rows):
            mask = self._joined([self._mask(row) for row in rows], torch.bool)
        sampler_logprobs = None
        if self.reads_sampler:
            sampler_logprobs = self._logprobs([_sampler_logprobs(row) for row in rows])
        return LossBatch(
            token_ids=self._joined([row.completion.token_ids for row in rows], torch.long),
            lengths=tuple(len(row.completion.token_ids) for row in rows),
            advantages=self._joined([[row.advantage for row in rows]], torch.float32),
            weights=weights.to(self.device, torch.float32),
            mask=mask,
            old_logprobs=self._logprobs([row.old_logprobs for row in rows]),
            ref_logprobs=self._logprobs([row.ref_logprobs for row in rows]),
            sampler_logprobs=sampler_logprobs,
        )

    def _mask(self, row: Row) -> Sequence[bool]:
        if self._is_dropped(row):
            return [False] * len(row.completion.token_ids)
        if row.mask is None:
            return [True] * len(row.completion.token_ids)
        return row.mask

    def _logprobs(self, rows: Sequence[Sequence[float] | None]) -> torch.Tensor | None:
        known = [values for values in rows if values is not None]
        if len(known) < len(rows):
            return None
        return self._joined(known, torch.float32)

    def _joined(self, rows: Iterable[Sequence[float]], dtype: torch.dtype) -> torch.Tensor:
        values = np.fromiter(chain.from_iterable(rows), np.float64)  # which holds any token id, and is the fastest way
        return torch.from_numpy(values).to(dtype).to(self.device)


def _sampler_logprobs(row: Row) -> Sequence[float]:
    """The old policy stands in for a sampler that gave no log-probs."""
    if row.old_logprobs and all(map(math.isnan, row.completion.sampler_logprobs)):
        return row.old_logprobs
    return row.completion.sampler_logprobs


def _fixed_splits(rows: Sequence[Row], size: int) -> list[list[int]]:
    kinds = _alike(rows, range(len(rows)))
    return [kind[first : first + size] for kind in kinds for first in range(0, len(kind), size)]


def _pack(rows: Sequence[Row], needed: Sequence[int], budget: int, tail: tuple[int, ...]) -> Iterator[Pass]:
    for kind in _by_policy(rows, needed):
        groups = _by_prompt(rows, kind)
        prompts = [rows[group[0]].prompt_ids for group in groups]
        completions = [[rows[i].completion.token_ids + tail for i in group] for group in groups]
        images = [[rows[i].images for i in group] for group in groups]
        for packed in pack(prompts, completions, token_budget=budget, images=images):
            yield tuple(groups[group][member] for group, member in packed.rows), packed


def _pad(rows: Sequence[Row], needed: Sequence[int], budget: int, tail: tuple[int, ...]) -> Iterator[Pass]:
    for kind in _alike(rows, needed):
        for batch in split_by_length([_length(rows[i]) for i in kind], budget):
            members = tuple(kind[i] for i in batch)
            completions = [rows[i].completion.token_ids + tail for i in members]
            yield members, pad([rows[i].prompt_ids for i in members], completions, images=rows[kind[0]].images)


def _by_prompt(rows: Sequence[Row], members: Sequence[int]) -> list[list[int]]:
    groups: list[list[int]] = []
    for i in members:
        if groups and share_a_prompt(rows[groups[-1][0]], rows[i]):
            groups[-1].append(i)
        else:
            groups.append([i])
    return groups


def _by_policy(rows: Sequence[Row], needed: Sequence[int]) -> list[list[int]]:
    """Rows with and without old log-probs, apart, since a micro-batch has them for all of its rows or for none."""
    reused = [i for i in needed if rows[i].old_logprobs is not None]
    fresh = [i for i in needed if rows[i].old_logprobs is None]
    return [kind for kind in (reused, fresh) if kind]


def _alike(rows: Sequence[Row], needed: Sequence[int]) -> list[list[int]]:
    """Rows that can share a padded batch. Only the same images are sure to have tensors of one shape."""
    kinds: dict[tuple[int, Placed], list[int]] = {}
    for number, kind in enumerate(_by_policy(rows, needed)):
        for i in kind:
            kinds.setdefault((number, rows[i].images), []).append(i)
    return list(kinds.values())


def _length(row: Row) -> int:
    return len(row.prompt_ids) + len(row.completion.token_ids)
