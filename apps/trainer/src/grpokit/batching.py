"""Cut an optimizer step's rows into micro-batches, in a way that cannot change the gradient."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, groupby

import torch

from grpokit.padding import Padded, pad, split_by_length
from grpokit.records import MicroBatch, Row, StepBatch
from grpokit_loss import LossBatch, Objective, row_weights
from grpokit_packing import Pack, pack


@dataclass(frozen=True, kw_only=True)
class Batcher:
    objective: Objective
    mask_truncated: bool
    packed: bool
    device: torch.device

    def step_batch(self, rows: Sequence[Row], token_budget: int, *, keep_all: bool = False) -> StepBatch:
        """Weigh the tokens over the whole step first, so that each micro-batch's loss is a plain weighted sum.

        Rows with no advantage and no KL term add nothing to the gradient. Unless `keep_all` is set they are not
        computed, though they still count in the weights.
        """
        trained = [row.completion.finished or not self.mask_truncated for row in rows]
        counts = [len(row.completion.token_ids) * flag for row, flag in zip(rows, trained, strict=True)]
        weights = row_weights(torch.tensor(counts), self.objective)
        needed = [i for i, row in enumerate(rows) if trained[i] and (keep_all or self.objective.beta or row.advantage)]
        # With one row the gradients are zero instead of missing, so momentum and weight decay still take their step.
        needed = needed or [min(range(len(rows)), key=lambda i: _length(rows[i]))]
        micro_batches = (
            MicroBatch(
                members, inputs.to(self.device), self._targets([rows[i] for i in members], weights[list(members)])
            )
            for members, inputs in (_pack if self.packed else _pad)(rows, needed, token_budget)
        )
        return StepBatch(tuple(rows), tuple(trained), tuple(micro_batches))

    def _targets(self, rows: Sequence[Row], weights: torch.Tensor) -> LossBatch:
        old = [row.old_logprobs for row in rows if row.old_logprobs is not None]
        assert len(old) in (0, len(rows))
        return LossBatch(
            token_ids=self._tensor(chain.from_iterable(row.completion.token_ids for row in rows), torch.long),
            lengths=tuple(len(row.completion.token_ids) for row in rows),
            advantages=self._tensor((row.advantage for row in rows), torch.float32),
            weights=weights.to(self.device, torch.float32),
            old_logprobs=self._tensor(chain.from_iterable(old), torch.float32) if old else None,
        )

    def _tensor(self, values: Iterable[float], dtype: torch.dtype) -> torch.Tensor:
        return torch.tensor(list(values), dtype=dtype, device=self.device)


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
