"""Finished spans in the Chrome trace format, which Perfetto reads."""

import os
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from .tree import Node

# Track (a thread's id or a stream's name), node, start and end on the host's clock, peak bytes.
# A plain tuple, because one is built for every span.
Slice = tuple[int | str, Node, float, float, int | None]


def trace_events(slices: Iterable[Slice]) -> list[dict[str, Any]]:
    tracks: dict[int | str, list[Slice]] = defaultdict(list)
    for item in sorted(slices, key=lambda item: (item[2], item[1].depth)):
        tracks[item[0]].append(item)
    origin = min((items[0][2] for items in tracks.values()), default=0.0)

    events: list[dict[str, Any]] = []
    rows: dict[str, int] = {}
    pid = os.getpid()
    for track, items in tracks.items():
        title = track if isinstance(track, str) else f"host thread {track}"
        lanes: list[list[Slice]] = []
        for item in items:
            _, node, start, end, peak = item
            lane = _place(item, lanes)
            tid = rows.setdefault(f"{title} ({lane + 1})" if lane else title, len(rows) + 1)
            times = {"ts": (start - origin) * 1e6, "dur": (end - start) * 1e6}
            args = {} if peak is None else {"peak_bytes": peak}
            category = "gpu" if isinstance(track, str) else "host"
            events.append(
                {"ph": "X", "name": node.name, "cat": category, "pid": pid, "tid": tid, **times, "args": args}
            )
    names = [{"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": n}} for n, tid in rows.items()]
    return names + events


def _place(item: Slice, lanes: list[list[Slice]]) -> int:
    """Put a slice under its parent or on a free lane: viewers need strict nesting, which concurrent tasks break."""
    _, node, start, end, _ = item
    free = None
    for index, stack in enumerate(lanes):
        while stack and stack[-1][3] <= start and stack[-1][3] < end:
            stack.pop()
        if stack and stack[-1][1] is node.parent and end <= stack[-1][3]:
            stack.append(item)
            return index
        if free is None and (not stack or stack[0][3] <= start):
            free = index
    if free is None:
        lanes.append([item])
        return len(lanes) - 1
    lanes[free] = [item]
    return free
