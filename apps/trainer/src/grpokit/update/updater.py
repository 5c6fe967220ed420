"""The passes over a step's rows: this rank's forward and backward, and the sums over all ranks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import torch

from grpokit.distributed.ddp import Backward, Replicas
from grpokit.distributed.partition import tokens_of
from grpokit.distributed.ranks import Gather, Ranks
from grpokit.memory.planner import Planner
from grpokit.metrics.rollout import Averages
from grpokit.metrics.update import update_metrics
from grpokit.model.policy import Policy
from grpokit.model.reference import Reference
from grpokit.records import MicroBatch, Row, StepBatch
from grpokit.spans import Span
from grpokit.update.batching import Batcher
from grpokit.update.entropy import EntropyTerms
from grpokit_loss import LossOutput

Logprobs = tuple[float, ...] | None


@dataclass(frozen=True, slots=True)
class _Part:
    """What a rank tells the others of its passes."""

    loss: float
    tokens: int
    metrics: Averages
    entropy: np.ndarray
    with_gradient: list[bool]


@dataclass(frozen=True, kw_only=True)
class Updater:
    batcher: Batcher
    policy: Policy
    reference: Reference | None
    entropy: EntropyTerms
    planner: Planner
    weights: Replicas
    ranks: Ranks
    span: Span

    def run(self, rows: Sequence[Row], metrics: Averages, backward: Backward | None) -> float:
        """The loss of these rows. With `backward`, every rank is left with its gradient."""
        gather = self.ranks.remembering()
        parts = self.ranks.gather(self.planner.update(rows, lambda budget: self._part(rows, budget, gather, backward)))
        if backward is not None and self.ranks.group is not None:
            with self.span("reduce"):
                self.weights.reduce([part.with_gradient for part in parts])
            metrics.add(
                "ranks/imbalance", max(part.tokens for part in parts) / np.mean([part.tokens for part in parts])
            )
        metrics.update(Averages.merged([part.metrics for part in parts], extremes=True))
        metrics.update(self.entropy.close_step([part.entropy for part in parts], training=backward is not None))
        return sum(part.loss for part in parts)

    @torch.no_grad()
    def pin(self, rows: Sequence[Row]) -> list[Row]:
        """Record each row's log-probs under the weights that sampled it and their reference, before either moves."""
        pinned = list(rows)
        for theirs in self.ranks.gather(self.planner.update(rows, lambda budget: self._logprobs(rows, budget))):
            for i, old_logprobs, ref_logprobs in theirs:
                pinned[i] = replace(rows[i], old_logprobs=old_logprobs, ref_logprobs=ref_logprobs)
        return pinned

    def _part(
        self, rows: Sequence[Row], budget: int, gather: Callable[[str], Gather], backward: Backward | None
    ) -> _Part:
        batch = self.batcher.step_batch(rows, budget)
        outputs: list[LossOutput] = []
        losses: list[torch.Tensor] = []
        balances: list[torch.Tensor] = []
        with self.policy.active():
            micro_batches = self.entropy.apply(self._with_reference(batch), self._entropies, gather)
            with self._passes(batch, backward) as backward:
                for micro in micro_batches:
                    with self.span("forward"):
                        output, balance = self.policy.loss(micro)
                    loss = output.loss
                    if balance is not None:
                        loss = loss + balance * (self.policy.router_coefficient / batch.fixed_passes)
                        balances.append(balance.detach())
                    if backward is not None:
                        with self.span("backward"):
                            backward(loss)
                    outputs.append(replace(output, loss=output.loss.detach()))
                    losses.append(loss.detach())
        with_gradient = self.weights.with_gradient()  # while the device is still busy
        metrics = update_metrics(batch, outputs, self.policy.objective)
        metrics.update({"aux_loss": float(torch.stack(balances).mean())} if balances else {}, len(balances))
        return _Part(
            loss=float(torch.stack(losses).sum()) if losses else 0.0,
            tokens=sum(tokens_of([rows[i] for i in micro.rows], self.policy.packed) for micro in micro_batches),
            metrics=metrics,
            entropy=self.entropy.totals(micro_batches, outputs),
            with_gradient=with_gradient,
        )

    @contextmanager
    def _passes(self, batch: StepBatch, backward: Backward | None) -> Iterator[Backward | None]:
        if backward is None:
            with self.weights.gathered():
                yield None
            return
        with self.weights.training(len(batch.micro_batches), backward) as (idle, backward):
            yield backward
            for _ in range(idle):
                micro = self.batcher.single(batch.rows[0].prompt_ids[:1], batch.rows[0].completion.token_ids[:1])
                backward(self.policy.idle_loss(micro))

    def _entropies(self, micro_batches: Sequence[MicroBatch]) -> list[torch.Tensor]:
        with self.span("entropy_quantile"), self.weights.gathered():
            return [self.policy.scores(micro).entropy for micro in micro_batches]

    def _with_reference(self, batch: StepBatch) -> Sequence[MicroBatch]:
        if self.reference is None or all(row.ref_logprobs is not None for row in batch.rows):
            return batch.micro_batches
        with self.span("reference_logprobs"), self.reference.active(), self.weights.gathered():
            return [
                replace(micro, targets=replace(micro.targets, ref_logprobs=self.policy.scores(micro).logprobs))
                if micro.targets.ref_logprobs is None
                else micro
                for micro in batch.micro_batches
            ]

    def _logprobs(self, rows: Sequence[Row], budget: int) -> list[tuple[int, Logprobs, Logprobs]]:
        found: list[tuple[int, Logprobs, Logprobs]] = []
        with self.policy.active():
            micro_batches = self._with_reference(self.batcher.step_batch(rows, budget, keep_all=True))
            with self.span("old_logprobs"), self.weights.gathered():
                for micro in micro_batches:
                    old = _by_row(self.policy.scores(micro).logprobs, micro)
                    found += zip(micro.rows, old, _by_row(micro.targets.ref_logprobs, micro), strict=True)
        return found


def _by_row(values: torch.Tensor | None, micro: MicroBatch) -> list[Logprobs]:
    if values is None:
        return [None] * len(micro.rows)
    return [tuple(row.tolist()) for row in values.cpu().split(list(micro.targets.lengths))]
