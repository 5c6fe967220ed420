"""Times a trainer's rollouts from outside, and keeps what they sampled."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import groupby
from typing import Any
from unittest.mock import patch

import torch

from benchmarks.floor import Batch, Runs
from benchmarks.workloads import MODELS, StepWorkload


def now() -> float:
    """The time, once the device is idle."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def runs_of(tokens: Sequence[int], sampled: Sequence[bool] | None) -> Runs:
    if sampled is None:
        return [len(tokens)]
    return [len(list(run)) for _, run in groupby(sampled)]


@dataclass(frozen=True)
class Rollout:
    seconds: float
    result: Any  # grpokit's groups, or what TRL's `_generate` returns


class RolloutClock:
    def __init__(self, library: str, around_first: AbstractContextManager[None] | None = None) -> None:
        self.rollouts: list[Rollout] = []
        self._ours = library == "grpokit"
        self._around_first = around_first or nullcontext()

    @contextmanager
    def watching(self, trainer: Any) -> Iterator[None]:
        if self._ours:
            owner, name = type(trainer.algorithm.sampler), "sample"
        else:
            owner, name = type(trainer), "_generate"
        with patch.object(owner, name, self._timed(getattr(owner, name))):
            yield

    def _timed(self, roll_out: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            with nullcontext() if self.rollouts else self._around_first:
                start = now()
                result = roll_out(*args, **kwargs)
                self.rollouts.append(Rollout(now() - start, result))
            return result

        return timed

    def batch(self, rollout: Rollout, workload: StepWorkload) -> Batch:
        """The lengths that a rollout sampled. It is an error if they are not those of the workload."""
        if self._ours:
            members = [member for group in rollout.result for member in group.members]
            prompts = [member.prompt_ids for member in members]
            rows = [runs_of(member.completion.token_ids, member.mask) for member in members]
            completions = [member.completion.token_ids for member in members]
        else:
            prompts, completions = rollout.result[:2]
            rows = [[len(completion)] for completion in completions]
        size = workload.generations
        if workload.image_pixels:
            placeholder = MODELS[workload.model]["image_token_id"]
            if not all(placeholder in prompt for prompt in prompts):
                raise RuntimeError(f"A prompt had no image in: {workload}.")
            prompts = [[token for token in prompt if token != placeholder] for prompt in prompts]
        if len(rows) != workload.prompts * size or any(len(prompt) != workload.prompt_tokens for prompt in prompts):
            lengths = sorted(set(map(len, prompts)))
            raise RuntimeError(f"A rollout had {len(rows)} rows with prompts of {lengths} tokens, not: {workload}.")
        if not workload.tools:
            _check_stops(completions, workload)
        groups = [rows[first : first + size] for first in range(0, len(rows), size)]
        return Batch(workload.prompt_tokens, groups, workload.image_pixels)


def _check_stops(completions: Sequence[Sequence[int]], workload: StepWorkload) -> None:
    first_stop = workload.stop_token_ids.start
    for *earlier, last in completions:
        ran_on = max(earlier, default=0) >= first_stop
        cut_short = last < first_stop and len(earlier) + 1 != workload.max_completion
        if ran_on or cut_short:
            raise RuntimeError(f"A completion of {len(earlier) + 1} tokens did not end as it should in: {workload}.")
