"""Score each group on threads, whole or in chunks, while other groups are still being sampled.

Python runs signal handlers on the main thread only, so the signal with which `Rewards` interrupts a late function
cannot serve here. The pool stops waiting for a late call, and another thread takes the place of its own.
"""

import logging
import threading
import time
from collections.abc import Sequence
from concurrent.futures import CancelledError, Future, wait
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from queue import SimpleQueue

import torch
from transformers import TrainerState

from grpokit.metrics.averages import Averages
from grpokit.records import Group, JudgedGroup
from grpokit.retries import interrupt
from grpokit.scoring.judge import Judge
from grpokit.scoring.marks import Marks
from grpokit.scoring.signals import WORKER, NeedsMainThread, watched_signals, without_signals
from grpokit_rewards import can_interrupt

logger = logging.getLogger("grpokit")

_ON_A_THREAD = (
    "With reward_workers, rewards run on threads while the model decodes. If this one uses the model in training, "
    "drop that setting."
)
_IN_CHUNKS = "If it needs the whole group, drop reward_chunk_size."
_POLL = 0.1  # seconds between checks of the running calls


@dataclass(eq=False)
class _Call:
    """One call of the reward functions."""

    group: Group
    chunk: Group  # some or all of its members
    timeouts: int = 0  # of earlier calls for this chunk
    result: Future[Marks] = field(default_factory=Future)
    logged: list[tuple[str, float]] = field(default_factory=list)
    started: float | None = None  # by `time.monotonic`; None while it is queued or waits to try again
    thread: threading.Thread | None = None
    abandoned: bool = False

    def log_metric(self, name: str, value: float) -> None:
        self.logged.append((name, value))

    @property
    def share(self) -> float:
        return len(self.chunk.members) / len(self.group.members)

    def has_run_over(self, seconds: float) -> bool:
        return (started := self.started) is not None and time.monotonic() > started + seconds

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
        on_main: set[str],
    ) -> None:
        """`on_main` names the functions that use signals, and the pool adds those that it finds."""
        self._judge = judge
        self._state = state
        self._workers = workers
        self._chunk_size = chunk_size
        self._timeout = timeout
        self._on_main = on_main
        self._gpu = torch.cuda.current_device() if device.type == "cuda" else None
        self._queue: SimpleQueue[_Call | None] = SimpleQueue()  # None ends a worker
        self._calls: dict[int, list[_Call]] = {}  # by the prompt's seed, which no other prompt of a rollout has
        self._started: Future[None] = Future()
        self._closed = threading.Event()
        self._settling = threading.Lock()  # A call either gives its result or is abandoned.
        self._patches = ExitStack()
        self._patches.enter_context(watched_signals())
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
        while wait([call.result for calls in by_group for call in calls], _POLL).not_done:
            for calls in by_group:
                calls[:] = map(self._checked, calls)
        marks = [Marks.joined(calls[0].group, [call.result.result() for call in calls]) for calls in by_group]
        for call in (call for calls in by_group for call in calls):
            for name, value in call.logged:
                metrics.add(name, value, call.share)  # A group's last chunk may be shorter.
        names, timeout = self._judge.rewards.names, self._timeout if can_interrupt() else None
        replace(self._judge, timeout=timeout).fill(marks, names, self._state, metrics.add)
        return [one.judged(names) for one in marks]

    def close(self) -> None:
        self._closed.set()
        self._patches.close()
        for calls in self._calls.values():
            for call in calls:
                call.result.cancel()
        for _ in range(self._workers):
            self._queue.put(None)

    def _checked(self, call: _Call) -> _Call:
        """Raise a call's error. For a late call, return the one that takes its place."""
        with self._settling:
            if call.result.done():
                call.result.result()
                return call
            if not (self._timeout and call.has_run_over(self._timeout)):
                return call
            call.abandoned = True
        assert call.thread is not None
        interrupt(call.thread)
        self._add_worker()
        again = _Call(call.group, call.chunk, call.timeouts + 1)
        if call.timeouts < self._judge.retries.count:
            self._queue.put(again)
        else:
            [marks] = self._judge.blank([call.chunk])
            marks.left_out = f"The reward functions took over {self._timeout} s (reward_timeout) on {call}."
            again.result.set_result(marks)
        return again

    def _start(self) -> None:
        try:
            for _ in range(self._workers):
                self._add_worker()
            self._started.set_result(None)
        except Exception as error:
            error.add_note(f"The system refused to start {self._workers} threads. Lower reward_workers.")
            self._started.set_exception(error)

    def _add_worker(self) -> None:
        threading.Thread(target=self._work, name=WORKER, daemon=True).start()

    def _work(self) -> None:
        if self._gpu is not None:
            torch.cuda.set_device(self._gpu)  # A new thread starts on the first GPU.
        while call := self._queue.get():
            if not call.result.set_running_or_notify_cancel():
                continue
            call.thread, call.started = threading.current_thread(), time.monotonic()
            try:
                settle = partial(call.result.set_result, self._score(call))
            except BaseException as error:
                call.explain(error)
                settle = partial(call.result.set_exception, error)
            with self._settling:
                if call.abandoned:
                    return
                settle()

    def _score(self, call: _Call) -> Marks:
        # Spans belong to the main thread, whose wait counts as `scoring`.
        judge = replace(self._judge, span=without_signals, pause=partial(self._pause, call))
        [marks] = judge.blank([call.chunk])
        while True:
            names = [name for name in judge.rewards.names if name not in self._on_main]
            try:
                judge.fill([marks], names, self._state, call.log_metric)
                return marks
            except NeedsMainThread as need:
                call.logged.clear()
                self._move_to_main(need.args[0])

    def _move_to_main(self, name: str) -> None:
        with self._settling:
            if name not in self._on_main:
                self._on_main.add(name)
                logger.warning(
                    "The reward function %r uses signals, so it runs after the rollout, not on workers.", name
                )

    def _pause(self, call: _Call, seconds: float) -> None:
        call.started = None
        if self._closed.wait(seconds) or call.abandoned:
            raise CancelledError
        call.started = time.monotonic()
