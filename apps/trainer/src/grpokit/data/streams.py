"""Streaming datasets, read as rows by position, so that a step's prompts follow from its number."""

import copy
import logging
import sys
from collections.abc import Callable, Iterator, Mapping
from itertools import count, islice
from typing import Any

from torch.utils.data import IterableDataset

from grpokit.data.prompts import Rows
from grpokit.data.schedule import Schedule

logger = logging.getLogger("grpokit")


def is_stream(dataset: object) -> bool:
    return isinstance(dataset, IterableDataset)


def preview(dataset: Any) -> Rows:
    """As much as can be checked before training: all rows, or a stream's first."""
    return list(islice(dataset, 1)) if is_stream(dataset) else dataset


class Stream:
    """The passes over a dataset, end to end. Going back, as a resumed run does, reads it again from the start."""

    def __init__(self, dataset: Any, schedule: Schedule, check: Callable[[Rows, str], None]) -> None:
        self._dataset, self._schedule, self._check = dataset, schedule, check
        self._shuffles = schedule.shuffle and hasattr(dataset, "set_epoch") and hasattr(dataset, "shuffle")
        if schedule.shuffle and not self._shuffles:
            logger.warning("A %s cannot be shuffled, so it is read in order.", type(dataset).__name__)
        self._rows, self._next = self._passes(), 0

    def __len__(self) -> int:
        return self._schedule.prompts

    def __getitem__(self, position: int, /) -> Mapping[str, Any]:
        if position < self._next:
            self._rows, self._next = self._passes(), 0
        skipped, self._next = position - self._next, sys.maxsize  # If reading fails, the next call starts again.
        row = next(islice(self._rows, skipped, None))
        self._next = position + 1
        self._check([row], f"train_dataset[{position}:]")
        return row

    def _passes(self) -> Iterator[Mapping[str, Any]]:
        for number in count():
            dataset, empty = self._dataset, True
            if self._shuffles:
                dataset = dataset.shuffle(seed=self._schedule.data_seed + number)
            for row in dataset:
                empty = False
                yield copy.copy(row)
            if empty:
                raise ValueError(f"train_dataset gave no rows on pass {number + 1}. Make it start again when iterated.")
