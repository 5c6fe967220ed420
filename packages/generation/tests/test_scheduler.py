import random

import pytest

from grpokit_generation.scheduler import FreeSlots, Scheduler


def test_released_slots_join_their_neighbours():
    slots = FreeSlots(9)
    assert [slots.take(3) for _ in range(4)] == [0, 3, 6, None]
    slots.release(0, 3)
    slots.release(6, 3)
    assert slots.take(4) is None
    slots.release(3, 3)
    assert slots.take(9) == 0


@pytest.mark.parametrize("seed", range(20))
def test_every_row_runs_once_and_no_slot_is_shared(seed):
    rng = random.Random(seed)
    lengths, group, new = [rng.randint(1, 30) for _ in range(12)], rng.randint(1, 5), rng.randint(1, 12)
    size, max_rows = max(lengths) + new + rng.choice([0, 5, 100]), rng.randint(1, 9)
    scheduler = Scheduler(lengths, group, new, cache_slots=size, max_rows=max_rows)
    started = []
    while scheduler.running or scheduler.waiting:
        started += [(row.prompt, row.member) for row in scheduler.admit(0)]
        rows = list(scheduler.running.values())
        assert 0 < len(rows) <= max_rows
        spans = [*{(row.prompt_start, lengths[row.prompt]) for row in rows}, *((row.own_start, new) for row in rows)]
        used = [slot for start, length in spans for slot in range(start, start + length)]
        assert len(used) == len(set(used))
        assert max(used) < size
        scheduler.retire(rng.choice(rows))
    assert started == [(prompt, member) for prompt in range(12) for member in range(group)]
