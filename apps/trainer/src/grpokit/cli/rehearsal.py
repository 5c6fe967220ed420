"""Try a run on a few prompts, without a step of the optimizer: what `grpokit check` reports."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice

import torch

from grpokit.checkpoint.resume import Run
from grpokit.data.schedule import Schedule
from grpokit.distributed.tensors import whole
from grpokit.metrics.averages import Averages
from grpokit.records import ScoredGroup
from grpokit.trainer import GRPOTrainer

_COMPLETIONS = 64
_FEWEST_GROUPS = 4
_MOST_GROUPS = 32  # while too few have signal
ENOUGH_SIGNAL = 3  # groups; one or two may be luck


@dataclass(frozen=True, kw_only=True)
class Rehearsal:
    groups: Sequence[ScoredGroup]
    timed_groups: int
    rollout_seconds: float  # of those groups, with their scoring
    update_seconds: float
    gradient_norm: float
    memory_plan: str


def rehearse(trainer: GRPOTrainer, run: Run) -> Rehearsal:
    algorithm = trainer.algorithm
    schedule = run.data.schedule
    planner = algorithm.updater.planner
    on_gpu = trainer.args.device.type == "cuda"
    batch = max(_FEWEST_GROUPS, _COMPLETIONS // schedule.group_size)
    timed = min(batch, len(schedule.places(0, 0)))
    planner.announced = True

    def sample(first: int, end: int) -> list[ScoredGroup]:
        prompts = run.data.prompts(first, end - first)
        return algorithm.sample_and_score(prompts, algorithm.sampler, trainer.state, Averages())

    def update() -> float:
        algorithm.updater.update(rows, Averages(), torch.Tensor.backward)
        gradients = [weight.grad for weight in trainer.model.parameters() if weight.grad is not None]
        return float(whole(torch.nn.utils.get_total_norm(gradients)))

    with algorithm.updater.ranks.together(), planner.capped():
        later = sample(timed, batch) if timed < batch else []
        if on_gpu:  # The first time, kernels are compiled and graphs are captured.
            sample(0, timed)
        started = time.perf_counter()
        groups = sample(0, timed) + later
        rollout_seconds = time.perf_counter() - started
        while len(groups) < _MOST_GROUPS and with_signal(groups) < ENOUGH_SIGNAL:
            groups += sample(len(groups), min(len(groups) + batch, _MOST_GROUPS))

        # Groups with a gradient come first: zero-advantage rows may be skipped, which would flatter the time.
        kept = [scored for scored in groups if scored.group.kept]
        ordered = sorted(kept, key=lambda scored: not _teaches(scored, trainer.args.mask_truncated_completions))
        rows = [row for scored in ordered[:timed] for row in scored.rows()]
        if on_gpu:
            update()
        started = time.perf_counter()
        norm = update()
        update_seconds = time.perf_counter() - started
        trainer.model.zero_grad()
    step = list(islice(cycle(rows), schedule.rows_per_batch * schedule.batches_per_step))
    return Rehearsal(
        groups=groups,
        timed_groups=timed,
        rollout_seconds=rollout_seconds,
        update_seconds=update_seconds,
        gradient_norm=norm,
        memory_plan=planner.describe(step),
    )


def expected_seconds(rehearsal: Rehearsal, schedule: Schedule, max_rounds: int) -> float:
    """The time of a step, in proportion to its groups. With dynamic sampling, `max_rounds` is above 1."""
    groups = sum(len(share.rows) for share in schedule.shares(0)) / schedule.group_size
    kept = with_signal(rehearsal.groups) / len(rehearsal.groups)
    rounds = min(1 / kept, max_rounds) if kept else max_rounds
    sampled = rounds / schedule.iterations
    return groups / rehearsal.timed_groups * (sampled * rehearsal.rollout_seconds + rehearsal.update_seconds)


def with_signal(groups: Sequence[ScoredGroup]) -> int:
    return sum(scored.has_signal for scored in groups)


def _teaches(scored: ScoredGroup, masks_truncated: bool) -> bool:
    return any(row.advantage and (row.completion.finished or not masks_truncated) for row in scored.rows())
