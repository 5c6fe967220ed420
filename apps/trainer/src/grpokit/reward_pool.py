"""Score each group on a thread, while other groups are still being sampled."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from queue import SimpleQueue

import torch

from grpokit.records import Group, JudgedGroup

LogMetric = Callable[[str, float], None]
Judge = Callable[[Sequence[Group], LogMetric], list[JudgedGroup]]

_ON_A_THREAD = (
    "With reward_workers, rewards run on threads while the model decodes. If this one uses signals or the model in "
    "training, drop that setting."
)
_POLL = 0.1  # seconds between looks at the time limit


@dataclass
class _Job:
    group: Group
    result: Future[JudgedGroup] = field(default_factory=Future)
    logged: list[tuple[str, float]] = field(default_factory=list)
    started: float | None = None

    def log_metric(self, name: str, value: float) -> None:
        self.logged.append((name, value))


class RewardPool:
    """For one rollout. Not concurrent.futures' pool, in which a reward that hangs keeps the process from ending."""

    def __init__(self, judge: Judge, workers: int, timeout: float | None, device: torch.device) -> None:
        self._judge, self._workers, self._timeout = judge, workers, timeout
        self._gpu = torch.cuda.current_device() if device.type == "cuda" else None
        self._queue: SimpleQueue[_Job | None] = SimpleQueue()
        self._jobs: dict[int, _Job] = {}  # by the prompt's seed, which no other prompt of a rollout has
        self._threads = 0

    def submit(self, group: Group) -> None:
        if earlier := self._jobs.get(group.prompt.seed):  # A rollout that runs out of memory starts again.
            if earlier.group is group or earlier.group.members == group.members:
                return
            earlier.result.cancel()
        self._jobs[group.prompt.seed] = job = _Job(group)
        self._queue.put(job)
        if self._threads < self._workers:
            self._threads += 1
            threading.Thread(target=self._work, name="grpokit-reward", daemon=True).start()

    def results(self, groups: Sequence[Group], log_metric: LogMetric) -> list[JudgedGroup]:
        """In the order of `groups`, whichever ended first."""
        for group in groups:
            self.submit(group)
        jobs = [self._jobs[group.prompt.seed] for group in groups]
        for job in jobs:
            while not wait([job.result], _POLL).done:
                self._check_running(jobs)
            job.result.result()
            for name, value in job.logged:
                log_metric(name, value)
        return [job.result.result() for job in jobs]

    def close(self) -> None:
        for job in self._jobs.values():
            job.result.cancel()
        for _ in range(self._threads):
            self._queue.put(None)

    def _check_running(self, jobs: Sequence[_Job]) -> None:
        for job in jobs:
            if job.result.done():
                job.result.result()
            elif self._timeout and job.started and time.monotonic() > job.started + self._timeout:
                raise TimeoutError(
                    f"The reward functions took over {self._timeout} s on the group of dataset row "
                    f"{job.group.prompt.index}. Mend them, or raise reward_timeout."
                )

    def _work(self) -> None:
        if self._gpu is not None:
            torch.cuda.set_device(self._gpu)  # A new thread starts on the first.
        while job := self._queue.get():
            if job.result.set_running_or_notify_cancel():
                job.started = time.monotonic()
                try:
                    job.result.set_result(self._judge([job.group], job.log_metric)[0])
                except BaseException as error:
                    error.add_note(_ON_A_THREAD)
                    job.result.set_exception(error)
