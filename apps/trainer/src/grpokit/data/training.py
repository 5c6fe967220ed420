"""The prompts of a run, by their place in it."""

import copy
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from grpokit.data.prompts import PromptReader
from grpokit.data.rows import DatasetRows, is_plain
from grpokit.data.schedule import Schedule
from grpokit.records import Prompt


class TrainingData:
    """Once it has met images, it processes those of the next prompts while the model works."""

    def __init__(self, rows: DatasetRows, schedule: Schedule, reader: PromptReader) -> None:
        self.rows = rows
        self.schedule = schedule
        self.reader = reader
        self._reads_ahead = False
        self._ready: dict[int, Prompt] = {}  # by place
        self._planned: tuple[list[int], Callable[[], list[Prompt]]] | None = None
        self._coming: tuple[list[int], Future[list[Prompt]]] | None = None

    def prompts(self, first: int, count: int) -> list[Prompt]:
        """Places count through all epochs, end to end."""
        self.read_ahead()
        if self._coming:
            (places, future), self._coming = self._coming, None
            with suppress(Exception):  # It is raised again when its row is due.
                self._ready.update(zip(places, future.result(), strict=True))
        wanted = range(first, first + count)
        if missing := [place for place in wanted if place not in self._ready]:
            self._ready.update(zip(missing, self.reader.read(self.rows, self.schedule.draw(missing)), strict=True))
        prompts = [self._ready[place] for place in wanted]
        following = range(wanted.stop, wanted.stop + max(count, self.schedule.prompts_per_rollout))
        self._ready = {place: prompt for place, prompt in self._ready.items() if place in following}
        self._reads_ahead |= any(prompt.images for prompt in prompts)
        if self._reads_ahead and (is_plain(self.rows) or self.schedule.streamed):
            with suppress(Exception):
                self._plan([place for place in following if place not in self._ready])
        return prompts

    def read_ahead(self) -> None:
        """Start on the next prompts. The thread competes for the interpreter, so call this when the host is idle."""
        if self._planned:
            (places, read), self._planned = self._planned, None
            thread = ThreadPoolExecutor(1)
            with suppress(RuntimeError):  # With no thread to be had, the rows are read when they are due.
                self._coming = places, thread.submit(read)
            thread.shutdown(wait=False)

    def _plan(self, places: list[int]) -> None:
        draws = self.schedule.draw(places)
        rows: Any = self.rows
        if self.schedule.streamed:  # It may run the user's code, which stays on this thread.
            rows = {index: rows[index] for index, _ in draws}
        self._planned = places, partial(self._private_reader.read, rows, draws)

    @cached_property
    def _private_reader(self) -> PromptReader:
        return replace(self.reader, tokenizer=copy.deepcopy(self.reader.tokenizer))
