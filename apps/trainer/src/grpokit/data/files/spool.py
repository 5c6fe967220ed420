"""Rows that wait in a temporary file, so that memory does not grow with a dataset's images."""

import os
import pickle
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable

from grpokit.data.files.columns import Record
from grpokit.data.files.table import Table


class _Spool:
    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def add(self, row: Record) -> int:
        offset = self._file.seek(0, os.SEEK_END)
        pickle.dump(row, self._file)
        return offset

    def read(self, offset: int) -> Record:
        with self._lock:
            self._file.seek(offset)
            return dict(pickle.load(self._file))


def spooled(rows: Iterable[Record], is_large: Callable[[Record], bool]) -> Table:
    spool: _Spool | None = None
    columns: dict[str, None] = {}
    kept: list[Record | int] = []
    for row in rows:
        columns.update(dict.fromkeys(row))
        if is_large(row):
            spool = spool or _Spool()
            kept.append(spool.add(row))
        else:
            kept.append(row)

    def row_at(index: int) -> Record:
        row = kept[index]
        if isinstance(row, dict):
            return row
        assert spool is not None
        return spool.read(row)

    return Table(list(columns), range(len(kept)), row_at)
