"""The scheduler under random requests, against a record of who has written what to each page."""

import random

import pytest

from grpokit_generation import SamplingConfig
from grpokit_generation.completion import Transcript
from grpokit_generation.pages import MAX_WIDTH, PAGE, Pages, PoolShape, pages_for
from grpokit_generation.scheduler import Prefix, Request, Scheduler
from grpokit_generation.stops import Stops

NO_STOPS = Stops(SamplingConfig(max_new_tokens=1), None)


class Device:
    """Page tables, and pages that hold the name of their owner."""

    def __init__(self, scheduler):
        self.scheduler, self.shapes = scheduler, scheduler.pages.shapes
        self.tables, self.owners = [{} for _ in self.shapes], [{} for _ in self.shapes]

    def prefill(self, prefix):
        for shape, owners, pages in zip(self.shapes, self.owners, prefix.pages, strict=True):
            for column, page in zip(shape.prompt_pages(len(prefix.tokens)), pages, strict=True):
                owners[page] = prefix.number, column

    def map_pages(self):
        for table, entries, size in zip(
            self.tables, self.scheduler.new_entries(), self.scheduler.pages.sizes, strict=True
        ):
            assert all(page < size for _, _, page in entries)
            table.update({(slot, column): page for slot, column, page in entries})

    def feed(self, request, width):
        own = pages_for(len(request.prefix.tokens)) * PAGE
        fresh = own + request.fed
        for shape, table, owners in zip(self.shapes, self.tables, self.owners, strict=True):
            oldest = max(own - len(request.prefix.tokens), fresh - (shape.window or fresh + 1) + 1)
            for column in range(oldest // PAGE, pages_for(fresh)) if oldest < fresh else ():
                owner = request.prefix.number if column * PAGE < own else request.key
                assert owners[table[request.slot, column]] == (owner, column)
            for column in range(fresh // PAGE, pages_for(fresh + width)):
                owners[table[request.slot, column]] = request.key, column
        request.fed = request.least_fed = request.most_fed = request.fed + width
        request.transcript.tokens += [0] * (request.fed - len(request.transcript.tokens))
        self.scheduler.release_unseen(request)


@pytest.mark.parametrize("seed", range(40))
def test_every_row_ends_and_reads_only_its_own_pages_within_the_budget(seed):
    rng = random.Random(seed)
    shapes = rng.sample([PoolShape(None, 3), PoolShape(70, 5), PoolShape(1, 1)], rng.randint(1, 3))
    lengths, group, new = [rng.choice([0, 5, 64, 200]) for _ in range(6)], rng.randint(1, 4), rng.choice([1, 70, 900])
    one_row = [shape.row_pages(max(lengths), new) for shape in shapes]
    least = PAGE * sum(pages * shape.token_bytes for pages, shape in zip(one_row, shapes, strict=True))
    budget, max_rows = int(least * rng.choice([1, 1.5, 3, 100])), rng.randint(1, 9)
    scheduler = Scheduler(Pages(shapes, budget, one_row, max_rows), max_rows, new)
    for number, length in enumerate(lengths):
        prefix = Prefix(number, [0] * length)
        scheduler.waiting += [
            Request(prefix, i, Transcript([0] * (length + 1), 0, new, NO_STOPS)) for i in range(group)
        ]
    device, paused, ended = Device(scheduler), [], []
    while len(ended) < len(lengths) * group:
        for prefix in scheduler.admit()[1]:
            device.prefill(prefix)
        assert len(scheduler.running) <= max_rows
        assert scheduler.running or paused
        while not scheduler.reserve(
            widths := {row: min(max(row.backlog, 16), MAX_WIDTH, new - row.fed) for row in scheduler.running}
        ):
            scheduler.preempt()
        assert scheduler.pages.nbytes <= budget
        device.map_pages()
        for row, width in widths.items():
            device.feed(row, width)
            if row.fed == new or (row.backlog == 1 and rng.random() < 0.03):
                scheduler.pause(row)
                paused.append(row)
        if paused and rng.random() < 0.3:
            row = paused.pop(rng.randrange(len(paused)))
            row.transcript.tokens += [0] * min(row.transcript.room, rng.choice([0, 200, 900]))
            if row.transcript.room:
                scheduler.resume(row)
            else:
                scheduler.retire(row)
                ended.append(row.key)
    assert sorted(ended) == [(prompt, member) for prompt in range(6) for member in range(group)]
    assert scheduler.pages.has_room(scheduler.pages.sizes), "some pages were never released"
