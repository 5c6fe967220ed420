"""The profiler and its spans."""

import json
import os
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

from .cuda import EventClock, PeakWatch, running_cuda
from .trace import Slice, trace_events
from .tree import Node, format_table

# When this many spans wait for their events, the older half is read. A GPU's launch queue is shorter than the
# other half, so those events have long since happened.
MAX_PENDING = 4096
# Names built from data ("row 17") would otherwise grow the tree for ever.
MAX_NODES = 10_000
OTHER = "(other)"


class _Pending(NamedTuple):
    node: Node
    host_seconds: float
    peak_bytes: int | None
    clock: EventClock
    stream: Any
    start: Any
    end: Any


class Profiler:
    """Times nested spans, and keeps their totals and the latest `trace_length` of them for a trace."""

    def __init__(self, *, trace_length: int = 50_000) -> None:
        if not isinstance(trace_length, int) or trace_length < 0:
            raise ValueError(f"trace_length={trace_length!r} is not a number of spans: pass an integer, 0 or more.")
        self._root = Node("", None)
        self._node_count = 0
        self._innermost = ContextVar("grpokit_profiling.innermost", default=self._root)
        # Reentrant, because the garbage collector can close a generator's span while the lock is held.
        self._lock = threading.RLock()
        self._uncollected: dict[str, float] = {}
        self._host_slices: deque[Slice] = deque(maxlen=trace_length)
        self._gpu_slices: deque[Slice] = deque(maxlen=trace_length)
        self._pending: deque[_Pending] = deque()
        self._clocks: dict[int, EventClock] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        # Locks and events cannot be copied, and must not stop the object that owns a profiler from being copied.
        return partial(type(self), trace_length=self._host_slices.maxlen or 0), ()

    def span(self, name: str, *, memory: bool = False, gpu: bool = True) -> AbstractContextManager[None]:
        """Time a block.

        Once CUDA is in use, the time is how long the current stream took to get from the block's start to its end.
        `gpu=False` takes the host's time instead, for work that does not use the GPU and may overlap it.
        `memory=True` also records peak GPU memory, and to do so resets torch's peak counters.
        """
        if not isinstance(name, str):
            raise TypeError(f"A span's name must be a string, not {name!r}.")
        return _Span(self, name, memory, gpu)

    @contextmanager
    def activate(self) -> Iterator["Profiler"]:
        """Receive the spans that name no profiler, in this thread and in the asyncio tasks that it starts."""
        token = _active.set(self)
        try:
            yield self
        finally:
            _active.reset(token)

    def collect(self) -> dict[str, float]:
        """Seconds by name, over the spans that ended since the last call. Waits for their GPU work."""
        self._read_events()
        with self._lock:
            seconds, self._uncollected = self._uncollected, {}
        return seconds

    def peak_memory(self) -> dict[str, int]:
        """The most bytes ever allocated on the GPU during a span with `memory=True`, by name."""
        peaks: dict[str, int] = {}
        with self._lock:
            for node in self._root.descendants():
                if node.peak_bytes is not None:
                    peaks[node.name] = max(peaks.get(node.name, 0), node.peak_bytes)
        return peaks

    def summary(self) -> str:
        """A nested table of every span so far. Waits for their GPU work."""
        self._read_events()
        with self._lock:
            return format_table(self._root)

    def export_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the latest spans as JSON for Perfetto or chrome://tracing. Waits for their GPU work."""
        self._read_events()
        with self._lock:
            slices = [*self._host_slices, *self._gpu_slices]
        file = Path(path)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps({"traceEvents": trace_events(slices), "displayTimeUnit": "ms"}))

    def _add_node(self, parent: Node, name: str) -> Node:
        with self._lock:
            if self._node_count >= MAX_NODES:
                name = OTHER
            if name not in parent.children:
                parent.children[name] = Node(name, parent)
                self._node_count += 1
            return parent.children[name]

    def _clock(self, cuda: Any) -> EventClock | None:
        device = cuda.current_device()
        clock = self._clocks.get(device)
        if clock is None and (clock := EventClock.if_in_use(cuda, device)) is not None:
            self._clocks[device] = clock
        return clock

    def _count(self, node: Node, seconds: float, host_seconds: float) -> None:
        node.calls += 1
        node.seconds += seconds
        node.host_seconds += host_seconds
        if not node.repeats:
            self._uncollected[node.name] = self._uncollected.get(node.name, 0.0) + seconds

    def _read_events(self, *, keep: int = 0) -> None:
        with self._lock:
            spans = [self._pending.popleft() for _ in range(len(self._pending) - keep)]
        for span in spans:
            span.end.synchronize()
        # Event times are float32, so a fresh anchor keeps the trace precise in a long run.
        anchors = {clock: clock.anchor() for clock in {span.clock for span in spans}}
        for span in spans:
            anchor, now = anchors[span.clock]
            seconds = span.start.elapsed_time(span.end) / 1e3
            start, end = (now - event.elapsed_time(anchor) / 1e3 for event in (span.start, span.end))
            track = f"GPU {span.clock.device} stream {span.stream.stream_id}"
            span.clock.release(span.start, span.end)
            with self._lock:
                self._count(span.node, seconds, span.host_seconds)
                self._gpu_slices.append((track, span.node, start, end, span.peak_bytes))
        for clock, (anchor, _) in anchors.items():
            clock.release(anchor)


class _Span:
    __slots__ = ("_gpu", "_mark", "_memory", "_name", "_node", "_parent", "_profiler", "_start", "_watch")

    def __init__(self, profiler: Profiler, name: str, memory: bool, gpu: bool) -> None:
        self._profiler = profiler
        self._name = name
        self._memory = memory
        self._gpu = gpu

    def __enter__(self) -> None:
        profiler = self._profiler
        self._mark: tuple[EventClock, Any, Any] | None = None
        self._watch: PeakWatch | None = None
        if (self._gpu or self._memory) and (cuda := running_cuda()) is not None:
            self._enter_device(cuda)
        self._parent = parent = profiler._innermost.get()
        self._node = node = parent.children.get(self._name) or profiler._add_node(parent, self._name)
        profiler._innermost.set(node)
        self._start = perf_counter()

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        end = perf_counter()
        profiler, node = self._profiler, self._node
        # A span inside a generator can end after the span around it, which must not then be reopened.
        innermost = profiler._innermost.get()
        if innermost is node or node in innermost.lineage():
            profiler._innermost.set(self._parent)
        seconds = end - self._start
        peak = None if self._watch is None else self._watch.close()
        pending = None if self._mark is None else self._exit_device(*self._mark, seconds, peak)
        with profiler._lock:
            profiler._host_slices.append((threading.get_ident(), node, self._start, end, peak))
            if peak is not None:
                node.peak_bytes = max(node.peak_bytes or 0, peak)
            if pending is None:
                profiler._count(node, seconds, seconds)
                return
            profiler._pending.append(pending)
        if len(profiler._pending) >= MAX_PENDING:
            profiler._read_events(keep=MAX_PENDING // 2)

    def _enter_device(self, cuda: Any) -> None:
        clock = self._profiler._clock(cuda)
        if clock is None:
            return
        if self._memory:
            self._watch = PeakWatch(cuda, clock.device)
        # An event recorded during capture becomes part of the graph and can never be read.
        if self._gpu and not cuda.is_current_stream_capturing():
            stream = cuda.current_stream(clock.device)
            self._mark = clock, stream, clock.record(stream)

    def _exit_device(
        self, clock: EventClock, stream: Any, start: Any, host_seconds: float, peak: int | None
    ) -> _Pending | None:
        if clock.cuda.is_current_stream_capturing():
            clock.release(start)
            return None
        return _Pending(self._node, host_seconds, peak, clock, stream, start, clock.record(stream))


_active = ContextVar("grpokit_profiling.active", default=Profiler())  # noqa: B039


def current_profiler() -> Profiler:
    """Where spans without an owner go: the innermost activated profiler, or else the process's default one."""
    return _active.get()
