"""How many child processes can compute at once."""

import os


def usable_cores() -> int:
    """More children than this would slow each other, until right answers ran into their time limits."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
