"""One GRPO step, stage by stage. `Pipeline.step` is the place to start reading."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from transformers import TrainerState

from grpokit.batching import Batcher
from grpokit.entropy import EntropyTerms
from grpokit.metrics import Averages, rollout_metrics
from grpokit.planner import Planner
from grpokit.policy import Policy
from grpokit.prompts import PromptReader, Rows
from grpokit.records import MicroBatch, Prompt, Row, ScoredGroup, StepReport
from grpokit.reference import Reference
from grpokit.schedule import Schedule
from grpokit.scoring import Scorer
from grpokit.sources import Source
from grpokit.spans import Span
from grpokit.stored import KeptRollout
from grpokit.update_metrics import update_metrics
from grpokit_checkpointing import suspend_checkpointing
from grpokit_generation import Sampler
from grpokit_loss import LossOutput

Backward = Callable[[torch.Tensor], None]


@dataclass(kw_only=True)
class Pipeline:
    reader: PromptReader
    sampler: Sampler
    source: Source
    scorer: Scorer
    batcher: Batcher
    policy: Policy
    reference: Reference | None
    entropy: EntropyTerms
    planner: Planner
    span: Span
    kept: KeptRollout | None = None  # the rollout that later steps still train on

    def step(self, dataset: Rows, schedule: Schedule, state: TrainerState, backward: Backward) -> StepReport:
        """Leave the gradient of step `state.global_step` in the model."""
        started, metrics = time.perf_counter(), Averages()
        sampled: list[ScoredGroup] = []
        rows: list[Row] = []
        kept = self.kept
        for share in schedule.shares(state.global_step):
            rollout = kept
            if rollout is None or (rollout.epoch, rollout.index) != (share.epoch, share.rollout):
                prompts = self.reader.read(dataset, schedule.draw(share.epoch, share.rollout))
                groups = self.rollout(prompts, schedule.group_size, state, metrics)
                fresh = [row for scored in groups for row in scored.rows()]
                rollout = KeptRollout(share.epoch, share.rollout, self._pin(fresh) if share.outlives_step else fresh)
                sampled += groups
            rows += [rollout.rows[i] for i in share.rows]
            kept = rollout if share.outlives_step else None

        loss = self.planner.update(rows, lambda budget: self._update(rows, budget, metrics, backward))
        self.kept = kept  # Only now, so that a step which fails leaves the last one's state to be saved.
        metrics.add("step_time", time.perf_counter() - started)
        return StepReport(loss, tuple(sampled), metrics.take())

    def evaluate(self, prompts: Sequence[Prompt], group_size: int, state: TrainerState) -> StepReport:
        """A step's rewards, loss and metrics for these prompts, with no gradient."""
        metrics = Averages()
        groups = self.rollout(prompts, group_size, state, metrics)
        rows = [row for scored in groups for row in scored.rows()]
        with torch.no_grad():
            loss = self.planner.update(rows, lambda budget: self._update(rows, budget, metrics, backward=None))
        return StepReport(loss, tuple(groups), metrics.take())

    def rollout(
        self, prompts: Sequence[Prompt], group_size: int, state: TrainerState, metrics: Averages
    ) -> list[ScoredGroup]:
        """Sample a group for each prompt, and score it."""
        with self.span("rollout"), suspend_checkpointing(self.policy.model), self.policy.kernels.active():
            groups = self.source(prompts, group_size, metrics)
        with self.span("scoring"):
            scored = self.scorer.score(groups, state, log_metric=metrics.add)
        metrics.update(rollout_metrics(scored, self.scorer.names))
        return scored

    def _update(self, rows: Sequence[Row], token_budget: int, metrics: Averages, backward: Backward | None) -> float:
        batch = self.batcher.step_batch(rows, token_budget)
        outputs: list[LossOutput] = []
        losses: list[torch.Tensor] = []
        balances: list[torch.Tensor] = []
        self.policy.model.eval()  # Dropout would make the scored policy differ from the one that was sampled.
        with self.policy.active():
            micro_batches = self.entropy.apply(self._with_reference(batch.micro_batches), self._entropy_of)
            for micro in micro_batches:
                with self.span("forward"):
                    output, balance = self.policy.loss(micro)
                loss = output.loss
                if balance is not None:
                    loss = loss + balance * (self.policy.router_coefficient / len(micro_batches))
                    balances.append(balance.detach())
                if backward is not None:
                    with self.span("backward"):
                        backward(loss)
                outputs.append(replace(output, loss=output.loss.detach()))
                losses.append(loss.detach())
        metrics.update(update_metrics(batch, outputs, self.policy.objective))
        metrics.update({"aux_loss": float(torch.stack(balances).mean())} if balances else {})
        metrics.update(self.entropy.close_step(micro_batches, outputs, training=backward is not None))
        return float(torch.stack(losses).sum())

    def _entropy_of(self, micro: MicroBatch) -> torch.Tensor:
        with self.span("entropy_quantile"):
            return self.policy.scores(micro).entropy

    def _with_reference(self, micro_batches: Sequence[MicroBatch]) -> Sequence[MicroBatch]:
        if self.reference is None:
            return micro_batches
        with self.span("reference_logprobs"), self.reference.active():
            return [
                replace(micro, targets=replace(micro.targets, ref_logprobs=self.policy.scores(micro).logprobs))
                if micro.targets.ref_logprobs is None
                else micro
                for micro in micro_batches
            ]

    def _pin(self, rows: Sequence[Row]) -> list[Row]:
        """Record each row's log-probs under the weights that sampled it and their reference, before either moves."""
        with torch.no_grad():
            return self.planner.update(rows, lambda budget: self._with_logprobs(rows, budget))

    def _with_logprobs(self, rows: Sequence[Row], token_budget: int) -> list[Row]:
        pinned = list(rows)
        self.policy.model.eval()
        with self.policy.active():
            for micro in self._with_reference(self.batcher.step_batch(rows, token_budget, keep_all=True).micro_batches):
                with self.span("old_logprobs"):
                    old = _by_row(self.policy.scores(micro).logprobs, micro)
                ref = _by_row(micro.targets.ref_logprobs, micro)
                for i, old_logprobs, ref_logprobs in zip(micro.rows, old, ref, strict=True):
                    pinned[i] = replace(rows[i], old_logprobs=old_logprobs, ref_logprobs=ref_logprobs)
        return pinned


def _by_row(values: torch.Tensor | None, micro: MicroBatch) -> list[tuple[float, ...] | None]:
    if values is None:
        return [None] * len(micro.rows)
    return [tuple(row.tolist()) for row in values.cpu().split(list(micro.targets.lengths))]
