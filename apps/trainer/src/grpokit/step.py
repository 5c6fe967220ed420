"""One GRPO step, stage by stage. `Pipeline.step` is the place to start reading."""

import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

import torch
from transformers import TrainerState

from grpokit.checkpoint.state import KeptRollout, Progress
from grpokit.data.prompts import PromptReader, Rows
from grpokit.data.schedule import Schedule
from grpokit.distributed.ddp import Backward
from grpokit.metrics.rollout import Averages, rollout_metrics
from grpokit.records import Prompt, Row, ScoredGroup, StepReport
from grpokit.rollout.dynamic import Refilled, refill, refill_metrics, step_rows
from grpokit.rollout.sources import RankSource
from grpokit.scoring.scorer import Scorer
from grpokit.scoring.sharing import share_groups
from grpokit.spans import Span
from grpokit.update.updater import Updater
from grpokit_checkpointing import suspend_checkpointing
from grpokit_generation import Sampler


@dataclass(kw_only=True)
class Pipeline:
    """Every rank runs all of it on the same prompts and rows, and each stage does this rank's part of the work."""

    reader: PromptReader
    sampler: Sampler
    source: RankSource
    eval_source: RankSource
    scorer: Scorer
    updater: Updater
    span: Span
    refill_rounds: int | None  # None without dynamic sampling
    fast_paths: Mapping[str, str | None]  # why each is off, or None
    progress: Progress = field(default_factory=Progress)

    def step(self, dataset: Rows, schedule: Schedule, state: TrainerState, backward: Backward) -> StepReport:
        """Leave the gradient of step `state.global_step` in the model."""
        started, metrics = time.perf_counter(), Averages()
        sampled: list[Refilled] = []
        rows: list[Row] = []
        kept, ahead = self.progress.kept, self.progress.ahead
        for share in schedule.shares(state.global_step):
            rollout, places = kept, schedule.span(share.epoch, share.rollout)
            if rollout is None or (rollout.epoch, rollout.index) != (share.epoch, share.rollout):
                groups = self._fresh_groups(dataset, schedule, places.start + ahead, len(places), state, metrics)
                fresh = [row for scored in groups.kept or groups.discarded[:1] for row in scored.rows()]
                fresh = self.updater.pin(fresh) if share.outlives_step else fresh
                rollout = KeptRollout(share.epoch, share.rollout, fresh)
                ahead += len(groups.kept) + len(groups.discarded) - len(places)
                sampled.append(groups)
            rows += step_rows(rollout.rows, share.rows, len(places) * schedule.group_size)
            kept = rollout if share.outlives_step else None

        loss = self.updater.run(rows, metrics, backward)
        self.progress = Progress(kept, ahead)  # Only now, so that a failed step leaves the last one's to be saved.
        metrics.update(refill_metrics(sampled) if self.refill_rounds else {})
        metrics.add("step_time", time.perf_counter() - started)
        return StepReport(
            loss, tuple(one for groups in sampled for one in groups.kept + groups.discarded), metrics.take()
        )

    def evaluate(self, prompts: Sequence[Prompt], group_size: int, state: TrainerState) -> StepReport:
        """A step's rewards, loss and metrics for these prompts, with no gradient."""
        metrics = Averages()
        groups = self.rollout(prompts, group_size, state, metrics, self.eval_source)
        rows = [row for scored in groups for row in scored.rows()]
        with torch.no_grad():
            loss = self.updater.run(rows, metrics, backward=None)
        return StepReport(loss, tuple(groups), metrics.take())

    def rollout(
        self, prompts: Sequence[Prompt], group_size: int, state: TrainerState, metrics: Averages, source: RankSource
    ) -> list[ScoredGroup]:
        """Sample a group for each prompt, and score it."""
        policy, logged = self.updater.policy, Averages()
        with ExitStack() as lasting:
            pool = None
            if self.scorer.workers:
                pool = self.scorer.pool(len(prompts), group_size, state, policy.model.device)
                lasting.callback(pool.close)
            with self.span("rollout"):
                lasting.enter_context(self.updater.weights.gathered())  # also for rewards that run the model
                with suspend_checkpointing(policy.model), policy.kernels.active():
                    groups = source(prompts, group_size, logged, pool.submit if pool else None)
            with self.span("scoring"):
                own = pool.results(groups, logged) if pool else self.scorer.judge(groups, state, logged.add)
        judged, logged_by_all = share_groups(prompts, own, logged, self.updater.ranks)
        metrics.update(logged_by_all, weight=len(prompts))
        return self.scorer.compare(judged)

    def _fresh_groups(
        self, dataset: Rows, schedule: Schedule, first: int, wanted: int, state: TrainerState, metrics: Averages
    ) -> Refilled:
        logged = Averages()

        def sample(skip: int, count: int) -> list[ScoredGroup]:
            prompts = self.reader.read(dataset, schedule.draw(range(first + skip, first + skip + count)))
            return self.rollout(prompts, schedule.group_size, state, logged, self.source)

        groups = (
            refill(sample, wanted, self.refill_rounds) if self.refill_rounds else Refilled(sample(0, wanted), [], 0)
        )
        if groups.kept and groups.discarded:  # Some rules scale advantages by the whole batch.
            groups = replace(groups, kept=self.scorer.compare(groups.kept))
        metrics.update(logged.take() | rollout_metrics(groups.kept + groups.discarded, self.scorer.names))
        return groups
