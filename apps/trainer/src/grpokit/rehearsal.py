"""Try a run on a few prompts, without a step of the optimizer: what `grpokit check` reports."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice

import torch

from grpokit.data.schedule import Schedule
from grpokit.distributed.tensors import whole
from grpokit.metrics.rollout import Averages
from grpokit.records import ScoredGroup
from grpokit.rollout.dynamic import has_signal
from grpokit.trainer import GRPOTrainer

_COMPLETIONS, _FEWEST_GROUPS = 64, 4
_MOST_GROUPS = 32  # while none has signal


@dataclass(frozen=True, kw_only=True)
class Rehearsal:
    groups: Sequence[ScoredGroup]
    timed_groups: int
    rollout_seconds: float  # of those groups, with their scoring
    update_seconds: float
    gradient_norm: float
    memory_plan: str


def rehearse(trainer: GRPOTrainer, schedule: Schedule) -> Rehearsal:
    pipeline, on_gpu = trainer._pipeline, trainer.args.device.type == "cuda"
    batch = max(_FEWEST_GROUPS, _COMPLETIONS // schedule.group_size)
    timed = min(batch, len(schedule.span(0, 0)))
    pipeline.updater.planner.announced = True

    def sample(first: int, end: int) -> list[ScoredGroup]:
        prompts = pipeline.reader.read(trainer._train_rows, schedule.draw(range(first, end)))
        return pipeline.rollout(prompts, schedule.group_size, trainer.state, Averages(), pipeline.source)

    def update() -> float:
        pipeline.updater.run(rows, Averages(), lambda loss: loss.backward())
        gradients = [weight.grad for weight in trainer.model.parameters() if weight.grad is not None]
        return float(whole(torch.nn.utils.get_total_norm(gradients)))

    with trainer._ranks.together(), trainer._capped():
        later = sample(timed, batch) if timed < batch else []
        if on_gpu:  # The first time, kernels are compiled and graphs are captured.
            sample(0, timed)
        started = time.perf_counter()
        groups = sample(0, timed) + later
        rollout_seconds = time.perf_counter() - started
        while len(groups) < _MOST_GROUPS and not any(map(has_signal, groups)):
            groups += sample(len(groups), min(len(groups) + batch, _MOST_GROUPS))

        # Groups that teach first: the others may be skipped, which would flatter the time.
        ordered = sorted(groups, key=lambda scored: not _teaches(scored, trainer.args.mask_truncated_completions))
        rows = [row for scored in ordered[:timed] for row in scored.rows()]
        if on_gpu:
            update()
        started, norm = time.perf_counter(), update()
        update_seconds = time.perf_counter() - started
        trainer.model.zero_grad()
    step = list(islice(cycle(rows), schedule.rows_per_slot * schedule.slots_per_step))
    return Rehearsal(
        groups=groups,
        timed_groups=timed,
        rollout_seconds=rollout_seconds,
        update_seconds=update_seconds,
        gradient_norm=norm,
        memory_plan=pipeline.updater.planner.describe(step),
    )


def expected_seconds(rehearsal: Rehearsal, schedule: Schedule, max_rounds: int) -> float:
    """Of a step, in proportion to its groups. With dynamic sampling, `max_rounds` is above 1."""
    groups = sum(len(share.rows) for share in schedule.shares(0)) / schedule.group_size
    kept = sum(map(has_signal, rehearsal.groups)) / len(rehearsal.groups)
    sampled = min(1 / kept if kept else math.inf, max_rounds) / schedule.iterations
    return groups / rehearsal.timed_groups * (sampled * rehearsal.rollout_seconds + rehearsal.update_seconds)


def _teaches(scored: ScoredGroup, masks_truncated: bool) -> bool:
    return any(row.advantage and (row.completion.finished or not masks_truncated) for row in scored.rows())
