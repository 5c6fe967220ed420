"""Gather step reports and timings between one log and the next."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from transformers import TrainerState

from grpokit.config import GRPOConfig
from grpokit.metrics.averages import Averages
from grpokit.metrics.rollout import token_count
from grpokit.records import Metrics, ScoredGroup, StepReport
from grpokit.reporting.completions import log_completions
from grpokit_profiling import Profiler

TIMING_PREFIX = "profiling/Time taken: "


class Journal:
    def __init__(self, args: GRPOConfig, reward_names: Sequence[str], profiler: Profiler) -> None:
        self._args = args
        self._reward_names = reward_names
        self._profiler = profiler
        self._averages = Averages()
        self._seconds: Counter[str] = Counter()
        self._steps = 0
        self._logs_completions = args.log_completions and args.process_index == 0
        self._groups: Sequence[ScoredGroup] = ()
        self.latest: Metrics = {}

    def add_step(self, report: StepReport, state: TrainerState, skipped: bool) -> Metrics:
        """Returns the step's own metrics."""
        metrics = {**report.metrics, "frac_skipped_steps": float(skipped)}
        if report.groups:
            self._groups = report.groups
            sampled = sum(member.written for scored in report.groups for member in scored.group.members)
            metrics["tokens_per_second"] = sampled / metrics["step_time"]
        state.num_input_tokens_seen += token_count(report.groups)
        self._averages.update(metrics)
        self.latest.update(metrics)
        self._steps += 1
        return metrics

    def take(self, state: TrainerState) -> Metrics:
        """Means per step since the last call."""
        if not self._steps:
            return {}
        self._seconds.update(self._profiler.collect())
        timings = {TIMING_PREFIX + name: seconds / self._steps for name, seconds in self._seconds.items()}
        self._seconds = Counter()
        self._steps = 0
        if self._logs_completions and self._groups:
            log_completions(self._groups, self._reward_names, self._args, state.global_step, prefix="")
        return {"num_tokens": state.num_input_tokens_seen, **self._averages.take(), **timings}

    @contextmanager
    def timings_apart(self) -> Iterator[None]:
        """Keep the spans of this block out of the training steps' timings."""
        self._seconds.update(self._profiler.collect())
        try:
            yield
        finally:
            self._profiler.collect()

    def add_evaluation(self, groups: Sequence[ScoredGroup], prefix: str, state: TrainerState) -> None:
        if self._logs_completions:
            log_completions(groups, self._reward_names, self._args, state.global_step, prefix=f"{prefix}_")
