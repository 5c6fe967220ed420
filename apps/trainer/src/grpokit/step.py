"""One GRPO step: prompts, sample, score, advantages, update. Start reading here."""

from collections.abc import Sequence
from dataclasses import dataclass

from transformers import TrainerState

from grpokit.data.images.lightening import without_pixels
from grpokit.data.schedule import Share
from grpokit.data.training import TrainingData
from grpokit.distributed.ddp import Backward
from grpokit.metrics.averages import Averages
from grpokit.records import NO_ROW, Progress, Prompt, ScoredGroup, StepReport
from grpokit.rollout.reuse import StepRows
from grpokit.rollout.sampler import GroupSampler
from grpokit.rollout.selection import Selection
from grpokit.scoring.scorer import Scorer
from grpokit.update.updater import Updater


@dataclass(frozen=True, kw_only=True)
class Algorithm:
    """Every rank runs all of it on the same prompts, and each stage does this rank's part of the work."""

    sampler: GroupSampler
    eval_sampler: GroupSampler
    scorer: Scorer
    updater: Updater
    dynamic_rounds: int | None  # the most rounds of dynamic sampling; None if that is off

    def step(self, data: TrainingData, progress: Progress, state: TrainerState, backward: Backward) -> StepReport:
        """Leave the gradient of optimizer step `state.global_step` in the model."""
        batch = StepRows(progress, data.schedule.group_size, self.scorer.names)
        for share in data.schedule.shares(state.global_step):
            if not batch.has_rollout_for(share):
                groups = self.collect(data, share, batch.ahead, state)
                rows = self.updater.with_old_logprobs(groups.rows()) if share.outlives_step else groups.rows()
                batch.add_rollout(share, groups, rows)
            batch.take(share)
        loss = self.updater.update(batch.rows, batch.metrics, backward)
        return batch.report(loss)

    def collect(self, data: TrainingData, share: Share, ahead: int, state: TrainerState) -> Selection:
        """One rollout. It takes one round, unless dynamic sampling replaces groups that teach nothing."""
        groups = Selection(len(share.places), self.dynamic_rounds)
        while count := groups.prompts_needed():
            prompts = data.prompts(share.places.start + ahead + groups.drawn, count)
            with self.sampler.once_decoding(data.read_ahead):
                groups.add(self.sample_and_score(prompts, self.sampler, state, groups.metrics))
        if groups.kept and groups.discarded:  # Some rules scale advantages by the whole rollout.
            groups.kept = self.scorer.advantages(groups.kept)
        return groups

    def sample_and_score(
        self, prompts: Sequence[Prompt], sampler: GroupSampler, state: TrainerState, metrics: Averages
    ) -> list[ScoredGroup]:
        with self.scorer.start(prompts, sampler.group_size, state) as scoring, sampler.whole_weights():
            groups = sampler.sample(prompts, scoring.rank_metrics, scoring.workers)
            judged = scoring.score(groups, metrics)
        return self.scorer.advantages(judged)

    def evaluate(self, prompts: Sequence[Prompt], state: TrainerState) -> StepReport:
        metrics = Averages()
        groups = self.sample_and_score(prompts, self.eval_sampler, state, metrics)
        loss = self.updater.evaluate([row for group in groups for row in group.rows()] or [NO_ROW], metrics)
        return StepReport(loss, tuple(map(without_pixels, groups)), metrics.take())
