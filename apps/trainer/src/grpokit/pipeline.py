"""One GRPO step, stage by stage. `Pipeline.step` is the place to start reading."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from transformers import TrainerState

from grpokit.batching import Batcher
from grpokit.metrics import Averages, rollout_metrics, update_metrics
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
    planner: Planner
    span: Span
    kept: KeptRollout | None = None  # the rollout that later steps still train on

    @property
    def reference_checksum(self) -> int | None:
        return None if self.reference is None else self.reference.checksum

    def step(self, dataset: Rows, schedule: Schedule, state: TrainerState, backward: Backward) -> StepReport:
        """Leave the gradient of step `state.global_step` in the model."""
        started, metrics = time.perf_counter(), Averages()
        sampled: list[ScoredGroup] = []
        rows: list[Row] = []
        for share in schedule.shares(state.global_step):
            rollout = self.kept
            if rollout is None or (rollout.epoch, rollout.index) != (share.epoch, share.rollout):
                prompts = self.reader.read(dataset, schedule.draw(share.epoch, share.rollout))
                groups = self.rollout(prompts, schedule.group_size, state, metrics)
                fresh = [row for scored in groups for row in scored.rows()]
                rollout = KeptRollout(share.epoch, share.rollout, self._pin(fresh) if share.outlives_step else fresh)
                sampled += groups
            rows += [rollout.rows[i] for i in share.rows]
            self.kept = rollout if share.outlives_step else None

        loss = self.planner.update(rows, lambda budget: self._update(rows, budget, metrics, backward))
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
        self.policy.model.eval()  # Dropout would make the scored policy differ from the one that was sampled.
        with self.policy.active():
            for micro in self._with_reference(batch.micro_batches):
                with self.span("forward"):
                    output = self.policy.loss(micro)
                if backward is not None:
                    with self.span("backward"):
                        backward(output.loss)
                outputs.append(replace(output, loss=output.loss.detach()))
        metrics.update(update_metrics(batch, outputs))
        return float(torch.stack([output.loss for output in outputs]).sum())

    def _with_reference(self, micro_batches: Sequence[MicroBatch]) -> Sequence[MicroBatch]:
        if self.reference is None:
            return micro_batches
        with self.span("reference_logprobs"), self.reference.active():
            return [replace(m, targets=replace(m.targets, ref_logprobs=self.policy.logprobs(m))) for m in micro_batches]

    def _pin(self, rows: Sequence[Row]) -> list[Row]:
        """Record each row's log-probs under the weights that sampled it, before those weights move."""
        with torch.no_grad():
            return self.planner.update(rows, lambda budget: self._with_old_logprobs(rows, budget))

    def _with_old_logprobs(self, rows: Sequence[Row], token_budget: int) -> list[Row]:
        pinned = list(rows)
        self.policy.model.eval()
        with self.span("old_logprobs"), self.policy.active():
            for micro in self.batcher.step_batch(rows, token_budget, keep_all=True).micro_batches:
                logprobs = self.policy.logprobs(micro).cpu().split(list(micro.targets.lengths))
                for i, values in zip(micro.rows, logprobs, strict=True):
                    pinned[i] = replace(rows[i], old_logprobs=tuple(values.tolist()))
        return pinned
