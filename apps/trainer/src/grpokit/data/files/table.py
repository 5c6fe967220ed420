"""Rows by position. Unlike a `datasets.Dataset`, a table has no schema, so it changes no value."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain

from grpokit.data.files.columns import Record


@dataclass(frozen=True)
class Table:
    columns: list[str]  # A row may lack some.
    positions: Sequence[int]
    row_at: Callable[[int], Record]

    @staticmethod
    def of(rows: Sequence[Record]) -> "Table":
        return Table(column_names(rows), range(len(rows)), rows.__getitem__)

    @staticmethod
    def joined(tables: Sequence["Table"]) -> "Table":
        starts = list(accumulate(map(len, tables), initial=0))

        def row_at(position: int) -> Record:
            part = bisect_right(starts, position) - 1
            return tables[part][position - starts[part]]

        return Table(column_names(table.columns for table in tables), range(starts[-1]), row_at)

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, index: int) -> Record:
        return self.row_at(self.positions[index])

    def __iter__(self) -> Iterator[Record]:
        return map(self.row_at, self.positions)

    def select(self, indices: Sequence[int]) -> "Table":
        return Table(self.columns, indices, self.__getitem__)

    def map(self, change: Callable[[Record], Record], columns: list[str]) -> "Table":
        return Table(columns, range(len(self)), lambda index: change(self[index]))


def column_names(rows: Iterable[Iterable[str]]) -> list[str]:
    return list(dict.fromkeys(chain.from_iterable(rows)))
