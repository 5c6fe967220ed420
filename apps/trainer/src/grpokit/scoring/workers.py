"""Score each group on threads, whole or in chunks, while other groups are still being sampled.

Python runs signal handlers on the main thread only, so the signal with which `Rewards` interrupts a late function
cannot serve here. The pool stops waiting for a late call, and leaves its thread behind.
"""

import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, wait
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from queue import SimpleQueue

import torch
from transformers import TrainerState

from grpokit.metrics.averages import Averages
from grpokit.records import Group, JudgedGroup
from grpokit.scoring.judge import Judge

_ON_A_THREAD = (
    "With reward_workers, rewards run on threads while the model decodes. If this one uses signals or the model in "
    "training, drop that setting."
)
_IN_CHUNKS = "If it needs the whole group, drop reward_chunk_size."
_POLL = 0.1  # seconds between checks of the running calls


@dataclass
class _Call:
    """One call of the reward functions."""

    group: Group
    chunk: Group  # some or all of its members
    result: Future[JudgedGroup] = field(default_factory=Future)
    logged: list[tuple[str, float]] = field(default_factory=list)
    started: float | None = None  # by `time.monotonic`; None while it is queued

    def log_metric(self, name: str, value: float) -> None:
        self.logged.append((name, value))

    @property
    def share(self) -> float:
        return len(self.chunk.members) / len(self.group.members)

    def has_run_over(self, seconds: float) -> bool:
        return self.started is not None and time.monotonic() > self.started + seconds

    def explain(self, error: BaseException) -> None:
        note = f"The call was for {self}."
        if self.share < 1:
            note += f" {_IN_CHUNKS}"
        error.add_note(note)
        error.add_note(_ON_A_THREAD)

    def __str__(self) -> str:
        row = f"dataset row {self.group.prompt.index}"
        if self.share < 1:
            return f"{len(self.chunk.members)} of the {len(self.group.members)} completions of {row}"
        return f"the group of {row}"


class RewardPool:
    """For one rollout. Not concurrent.futures' pool, in which a reward that hangs keeps the process from ending."""

    def __init__(
        self,
        judge: Judge,
        state: TrainerState,
        *,
        workers: int,
        chunk_size: int | None,
        timeout: float | None,
        device: torch.device,
    ) -> None:
        # Spans belong to the main thread, whose wait counts as `scoring`.
        self._judge = replace(judge, span=lambda name: nullcontext())
        self._state = state
        self._workers = workers
        self._chunk_size = chunk_size
        self._timeout = timeout
        self._gpu = torch.cuda.current_device() if device.type == "cuda" else None
        self._queue: SimpleQueue[_Call | None] = SimpleQueue()  # None ends a worker
        self._calls: dict[int, list[_Call]] = {}  # by the prompt's seed, which no other prompt of a rollout has
        self._started: Future[None] = Future()
        # Starting a thread waits for it to run, which would hold up the decoding loop once for each.
        threading.Thread(target=self._start, name="grpokit-reward-starter", daemon=True).start()

    def submit(self, group: Group) -> None:
        """Start scoring a group, unless this same group was submitted before."""
        if earlier := self._calls.get(group.prompt.seed):  # A rollout that runs out of memory starts again.
            if earlier[0].group is group or earlier[0].group.members == group.members:
                return
            for call in earlier:
                call.result.cancel()
        size = self._chunk_size or len(group.members)
        chunks = [group.members[first : first + size] for first in range(0, len(group.members), size)]
        calls = [_Call(group, Group(group.prompt, chunk)) for chunk in chunks]
        self._calls[group.prompt.seed] = calls
        for call in calls:
            self._queue.put(call)

    def results(self, groups: Sequence[Group], metrics: Averages) -> list[JudgedGroup]:
        """Wait for the groups' scores, and return them in the order of `groups`."""
        for group in groups:
            self.submit(group)
        self._started.result()
        by_group = [self._calls[group.prompt.seed] for group in groups]
        calls = [call for group_calls in by_group for call in group_calls]
        for call in calls:
            while not wait([call.result], _POLL).done:
                self._raise_if_failed_or_late(calls)
            call.result.result()  # Raises the call's error, if any.
            for name, value in call.logged:
                metrics.add(name, value, call.share)  # A group's last chunk may be shorter.
        return [_join(group_calls) for group_calls in by_group]

    def close(self) -> None:
        for calls in self._calls.values():
            for call in calls:
                call.result.cancel()
        for _ in range(self._workers):
            self._queue.put(None)

    def _raise_if_failed_or_late(self, calls: Sequence[_Call]) -> None:
        for call in calls:
            if call.result.done():
                call.result.result()
            elif self._timeout and call.has_run_over(self._timeout):
                raise TimeoutError(
                    f"The reward functions took over {self._timeout} s on {call}. Mend them, or raise reward_timeout."
                )

    def _start(self) -> None:
        try:
            for _ in range(self._workers):
                threading.Thread(target=self._work, name="grpokit-reward", daemon=True).start()
            self._started.set_result(None)
        except Exception as error:
            error.add_note(f"The system refused to start {self._workers} threads. Lower reward_workers.")
            self._started.set_exception(error)

    def _work(self) -> None:
        if self._gpu is not None:
            torch.cuda.set_device(self._gpu)  # A new thread starts on the first GPU.
        while call := self._queue.get():
            if not call.result.set_running_or_notify_cancel():
                continue
            call.started = time.monotonic()
            try:
                [judged] = self._judge.judge([call.chunk], self._state, call.log_metric)
                call.result.set_result(judged)
            except BaseException as error:
                call.explain(error)
                call.result.set_exception(error)


def _join(calls: Sequence[_Call]) -> JudgedGroup:
    """One group from its chunks. A column of `log_extra` that only some chunks gave is None in the others."""
    chunks = [call.result.result() for call in calls]
    extras: dict[str, list[object]] = {column: [] for chunk in chunks for column in chunk.extras}
    for chunk in chunks:
        missing = [None] * len(chunk.texts)
        for column, values in extras.items():
            values.extend(chunk.extras.get(column, missing))
    return JudgedGroup(
        calls[0].group,
        texts=tuple(text for chunk in chunks for text in chunk.texts),
        scores=tuple(row for chunk in chunks for row in chunk.scores),
        extras=extras,
    )
