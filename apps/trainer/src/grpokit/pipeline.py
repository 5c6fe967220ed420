"""One GRPO step, stage by stage. `Pipeline.step` is the place to start reading."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from transformers import TrainerState

from grpokit.metrics import Averages, rollout_metrics
from grpokit.parallel.replicas import Backward
from grpokit.parallel.sharing import share_groups
from grpokit.prompts import PromptReader, Rows
from grpokit.records import Prompt, Row, ScoredGroup, StepReport
from grpokit.schedule import Schedule
from grpokit.scoring import Scorer
from grpokit.sources import Source
from grpokit.spans import Span
from grpokit.stored import KeptRollout
from grpokit.update import Updater
from grpokit_checkpointing import suspend_checkpointing
from grpokit_generation import Sampler


@dataclass(kw_only=True)
class Pipeline:
    """Every rank runs all of it on the same prompts and rows, and each stage does this rank's part of the work."""

    reader: PromptReader
    sampler: Sampler
    source: Source
    scorer: Scorer
    updater: Updater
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
                fresh = self.updater.pin(fresh) if share.outlives_step else fresh
                rollout = KeptRollout(share.epoch, share.rollout, fresh)
                sampled += groups
            rows += [rollout.rows[i] for i in share.rows]
            kept = rollout if share.outlives_step else None

        loss = self.updater.run(rows, metrics, backward)
        self.kept = kept  # Only now, so that a step which fails leaves the last one's state to be saved.
        metrics.add("step_time", time.perf_counter() - started)
        return StepReport(loss, tuple(sampled), metrics.take())

    def evaluate(self, prompts: Sequence[Prompt], group_size: int, state: TrainerState) -> StepReport:
        """A step's rewards, loss and metrics for these prompts, with no gradient."""
        metrics = Averages()
        groups = self.rollout(prompts, group_size, state, metrics)
        rows = [row for scored in groups for row in scored.rows()]
        with torch.no_grad():
            loss = self.updater.run(rows, metrics, backward=None)
        return StepReport(loss, tuple(groups), metrics.take())

    def rollout(
        self, prompts: Sequence[Prompt], group_size: int, state: TrainerState, metrics: Averages
    ) -> list[ScoredGroup]:
        """Sample a group for each prompt, and score it."""
        policy, logged = self.updater.policy, Averages()
        with ExitStack() as gathered:
            with self.span("rollout"):
                gathered.enter_context(self.updater.weights.gathered())  # It lasts, for rewards that run the model.
                with suspend_checkpointing(policy.model), policy.kernels.active():
                    groups = self.source(prompts, group_size, logged)
            with self.span("scoring"):
                own = self.scorer.judge(groups, state, log_metric=logged.add)
        judged, logged_by_all = share_groups(prompts, own, logged, self.updater.ranks)
        scored = self.scorer.compare(judged)
        metrics.update(logged_by_all | rollout_metrics(scored, self.scorer.names))
        return scored
