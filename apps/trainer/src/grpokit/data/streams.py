"""Streaming datasets, read as rows by position, so that a step's prompts follow from its number."""

import inspect
import logging
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import count, islice
from typing import Any

from torch.utils.data import IterableDataset

from grpokit.data.arrow_nulls import Row, row_cleaner
from grpokit.data.rows import DatasetRows
from grpokit.data.schedule import Schedule

logger = logging.getLogger("grpokit")


GivenRows = DatasetRows | Iterable[Row]  # by position, or a stream


def is_stream(dataset: object) -> bool:
    return isinstance(dataset, IterableDataset)


def preview(dataset: DatasetRows | IterableDataset[Row]) -> DatasetRows:
    """As much as can be checked before training: all rows, or a stream's first."""
    if isinstance(dataset, IterableDataset):
        return list(islice(_rows_of(dataset), 1))
    return dataset


def whole(dataset: DatasetRows | IterableDataset[Row]) -> DatasetRows:
    """All rows by position, for which a stream is read to its end."""
    if isinstance(dataset, IterableDataset):
        return list(_rows_of(dataset))
    return dataset


def _rows_of(stream: Iterable[Row]) -> Iterator[Row]:
    """Copy each row, as a stream may fill one dict again. A row that is no dict is left for the checks to name."""
    clean = row_cleaner(stream)
    return (clean(row) if isinstance(row, Mapping) else row for row in stream)


def _takes_a_seed(shuffle: object) -> bool:
    return callable(shuffle) and "seed" in inspect.signature(shuffle).parameters


class Stream:
    """The passes over a dataset, end to end. Going back, as a resumed run does, reads it again from the start."""

    def __init__(self, dataset: Any, schedule: Schedule, check: Callable[[DatasetRows, str], None]) -> None:
        self._dataset = dataset
        self._schedule = schedule
        self._check = check
        self._shuffles = schedule.shuffle and _takes_a_seed(getattr(dataset, "shuffle", None))
        if schedule.shuffle and not self._shuffles:
            logger.warning("A %s cannot be shuffled, so it is read in order.", type(dataset).__name__)
        self._rows = self._passes()
        self._next = 0

    def __len__(self) -> int:
        return self._schedule.prompts

    def __getitem__(self, position: int, /) -> Row:
        if position < self._next:
            self._rows = self._passes()
            self._next = 0
        skipped = position - self._next
        self._next = sys.maxsize  # If reading fails, the next call starts again.
        row = next(islice(self._rows, skipped, None))
        self._next = position + 1
        self._check([row], f"train_dataset[{position}:]")
        return row

    def _passes(self) -> Iterator[Row]:
        for number in count():
            dataset = self._dataset
            empty = True
            if self._shuffles:
                dataset = dataset.shuffle(seed=self._schedule.data_seed + number)
            for row in _rows_of(dataset):
                empty = False
                yield row
            if empty:
                raise ValueError(f"train_dataset gave no rows on pass {number + 1}. Make it start again when iterated.")
