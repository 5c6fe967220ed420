"""The passes over a step's rows: this rank's forward and backward, and the sums over all ranks."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from grpokit.distributed.ddp import Backward, Replicas
from grpokit.distributed.partition import tokens_of
from grpokit.distributed.ranks import GatherOnce, Ranks
from grpokit.memory.planner import Planner
from grpokit.metrics.averages import Averages
from grpokit.metrics.update import update_metrics
from grpokit.model.policy import Policy
from grpokit.model.reference import Reference
from grpokit.records import MicroBatch, Row, Span, StepBatch
from grpokit.update.batching import Batcher
from grpokit.update.entropy import EntropyTerms
from grpokit.update.routers import RouterTerms, router_metrics
from grpokit.update.routes import has_all_routes
from grpokit_loss import LossOutput

Logprobs = tuple[float, ...] | None


@dataclass(frozen=True, slots=True)
class _RankResult:
    """What the ranks all-gather about their passes."""

    loss: float
    tokens: int
    metrics: Averages
    entropy: np.ndarray
    routers: np.ndarray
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

    def update(self, rows: Sequence[Row], metrics: Averages, backward: Backward | None) -> float:
        """The loss of these rows. With `backward`, every rank is left with its gradient."""
        gathers = GatherOnce(self.ranks)
        for attempt in self.planner.update_attempts(rows):
            with attempt:
                own = self._passes(self.batcher.step_batch(rows, attempt.token_budget), gathers, backward)
        parts = self.ranks.all_gather(own)
        if backward is not None and self.ranks.group is not None:
            with self.span("reduce"):
                self.weights.reduce([part.with_gradient for part in parts])
            tokens = [part.tokens for part in parts]
            metrics.add("ranks/imbalance", float(max(tokens) / np.mean(tokens)))
        metrics.update(Averages.merged([part.metrics for part in parts], extremes=True))
        metrics.update(self.entropy.close_step([part.entropy for part in parts], training=backward is not None))
        metrics.update(router_metrics([part.routers for part in parts], self.policy.router_coefficient))
        return sum(part.loss for part in parts)

    @torch.no_grad()
    def evaluate(self, rows: Sequence[Row], metrics: Averages) -> float:
        return self.update(rows, metrics, backward=None)

    @torch.no_grad()
    def with_old_logprobs(self, rows: Sequence[Row]) -> list[Row]:
        """Record each row's log-probs under the weights that sampled it and their reference, before either moves."""
        for attempt in self.planner.update_attempts(rows):
            with attempt:
                own = self._logprobs(self.batcher.step_batch(rows, attempt.token_budget, keep_all=True))
        recorded = list(rows)
        for theirs in self.ranks.all_gather(own):
            for i, old_logprobs, ref_logprobs in theirs:
                recorded[i] = replace(rows[i], old_logprobs=old_logprobs, ref_logprobs=ref_logprobs)
        return recorded

    def after_step(self, step: int) -> None:
        self.planner.after_step()
        if self.reference:
            self.reference.after_step(step)

    def reference_checksum(self, names: Collection[str]) -> int | None:
        return self.reference.checksum(names) if self.reference else None

    def save_state(self, folder: Path, step: int) -> None:
        """Every rank takes part."""
        if self.reference:
            self.reference.save(folder, step, writes=self.ranks.is_main)
        if self.ranks.is_main:
            self.entropy.save(folder)

    def load_state(self, folder: Path, step: int, stored_names: Mapping[str, str]) -> None:
        self.entropy.load(folder)
        if self.reference:
            self.reference.load(folder, step, stored_names)

    def _passes(self, batch: StepBatch, gathers: GatherOnce, backward: Backward | None) -> _RankResult:
        outputs: list[LossOutput] = []
        losses: list[torch.Tensor] = []
        with self.policy.active():
            micro_batches = self._with_reference(batch)
            if self.entropy.has_mask:
                micro_batches = self.entropy.with_mask(micro_batches, self._entropies(micro_batches), gathers)
            micro_batches = self.entropy.with_bonus(micro_batches, gathers)
            routers = self._router_terms(batch, gathers)
            with self._in_lockstep(batch, backward) as backward:
                for micro in micro_batches:
                    with routers.around(micro) as add_balance:
                        with self.span("forward"):
                            output = self.policy.loss(micro)
                        loss = add_balance(output.loss)
                        if backward is not None:
                            with self.span("backward"):
                                backward(loss)
                    outputs.append(replace(output, loss=output.loss.detach()))
                    losses.append(loss.detach())
        with_gradient = self.weights.with_gradient()  # while the device is still busy
        metrics = update_metrics(batch, outputs, self.policy.objective)
        return _RankResult(
            loss=float(torch.stack(losses).sum()) if losses else 0.0,
            tokens=sum(tokens_of([batch.rows[i] for i in micro.rows], self.policy.packed) for micro in micro_batches),
            metrics=metrics,
            entropy=self.entropy.totals(micro_batches, outputs),
            routers=routers.totals(),
            with_gradient=with_gradient,
        )

    @contextmanager
    def _in_lockstep(self, batch: StepBatch, backward: Backward | None) -> Iterator[Backward | None]:
        if backward is None:
            with self.weights.gathered():
                yield None
            return
        with_images = any(row.images for row in batch.rows)
        with self.weights.training(len(batch.micro_batches), backward, with_images) as (dummy_passes, backward):
            yield backward
            for _ in range(dummy_passes):
                micro = self.batcher.single(batch.rows[0].prompt_ids[:1], batch.rows[0].completion.token_ids[:1])
                backward(self.policy.zero_loss(micro))

    def _router_terms(self, batch: StepBatch, gathers: GatherOnce) -> RouterTerms:
        if all(row.is_stand_in for row in batch.rows):  # Nothing was kept, so there is nothing to balance.
            return RouterTerms(replace(self.policy, router_coefficient=0.0), batch.fixed_passes)
        terms = RouterTerms(self.policy, batch.fixed_passes)
        if self.batcher.balanced:
            with nullcontext() if all(map(has_all_routes, batch.rows)) else self.weights.gathered():
                terms.count_shares(batch.micro_batches, gathers)
        return terms

    def _entropies(self, micro_batches: Sequence[MicroBatch]) -> list[torch.Tensor]:
        with self.span("entropy_quantile"), self.weights.gathered():
            return [self.policy.scores(micro).entropy for micro in micro_batches]

    def _with_reference(self, batch: StepBatch) -> Sequence[MicroBatch]:
        if self.reference is None or all(row.ref_logprobs is not None for row in batch.rows):
            return batch.micro_batches
        with self.span("reference_logprobs"), self.reference.active(), self.weights.gathered():
            return [self._with_ref_logprobs(micro) for micro in batch.micro_batches]

    def _with_ref_logprobs(self, micro: MicroBatch) -> MicroBatch:
        if micro.targets.ref_logprobs is not None:
            return micro
        own_routes = replace(micro, routed=None)  # With the policy's, the KL would not see the routers drift.
        targets = replace(micro.targets, ref_logprobs=self.policy.scores(own_routes).logprobs)
        return replace(micro, targets=targets)

    def _logprobs(self, batch: StepBatch) -> list[tuple[int, Logprobs, Logprobs]]:
        found: list[tuple[int, Logprobs, Logprobs]] = []
        with self.policy.active():
            micro_batches = self._with_reference(batch)
            with self.span("old_logprobs"), self.weights.gathered():
                for micro in micro_batches:
                    old_logprobs = _by_row(self.policy.scores(micro).logprobs, micro)
                    ref_logprobs = _by_row(micro.targets.ref_logprobs, micro)
                    found += zip(micro.rows, old_logprobs, ref_logprobs, strict=True)
        return found


def _by_row(values: torch.Tensor | None, micro: MicroBatch) -> list[Logprobs]:
    if values is None:
        return [None] * len(micro.rows)
    return [tuple(row.tolist()) for row in values.cpu().split(list(micro.targets.lengths))]
