"""Rows that are read as training goes. Unlike a stream of `datasets`, this has no schema, so it changes no value."""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice

from torch.utils.data import IterableDataset

from grpokit.data.files.columns import Record
from grpokit.data.files.table import column_names

_BUFFER_ROWS = 1000

Shard = Callable[[], Iterable[Record]]


@dataclass(frozen=True)
class RowStream(IterableDataset[Record]):
    columns: list[str]  # those of the first rows
    read: Callable[[int | None], Iterable[Record]]  # shuffled by this seed, or in order
    seed: int | None = None

    @staticmethod
    def of(shards: Sequence[Shard]) -> "RowStream":
        """A shuffled pass takes the shards in any order, and mixes rows that are near each other."""

        def read(seed: int | None) -> Iterable[Record]:
            if seed is None:
                return chain.from_iterable(shard() for shard in shards)
            generator = random.Random(seed)
            order = generator.sample(shards, len(shards))
            return _shuffled(chain.from_iterable(shard() for shard in order), generator)

        return RowStream(column_names(islice(read(None), _BUFFER_ROWS)), read)

    @staticmethod
    def joined(streams: Sequence["RowStream"]) -> "RowStream":
        """A shuffled pass draws on all of them at once, as a run may end before the first one does."""

        def read(seed: int | None) -> Iterable[Record]:
            if seed is None:
                return chain.from_iterable(streams)
            return _interleaved([iter(stream.shuffle(seed)) for stream in streams], random.Random(seed))

        return RowStream(column_names(stream.columns for stream in streams), read)

    def __iter__(self) -> Iterator[Record]:
        return iter(self.read(self.seed))

    def shuffle(self, seed: int) -> "RowStream":
        return replace(self, seed=seed)

    def map(self, change: Callable[[Record], Record], columns: list[str]) -> "RowStream":
        return RowStream(columns, lambda seed: map(change, self.read(seed)), self.seed)


def _shuffled(rows: Iterator[Record], generator: random.Random) -> Iterator[Record]:
    buffer = list(islice(rows, _BUFFER_ROWS))
    for row in rows:
        place = generator.randrange(len(buffer))
        yield buffer[place]
        buffer[place] = row
    generator.shuffle(buffer)
    yield from buffer


def _interleaved(streams: list[Iterator[Record]], generator: random.Random) -> Iterator[Record]:
    while streams:
        stream = generator.choice(streams)
        row = next(stream, None)
        if row is None:
            streams.remove(stream)
        else:
            yield row
