"""Rows of a Parquet file, each with its number."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from grpokit.cli.columns import Record, plain_names
from grpokit.cli.errors import FileError, UsageError
from grpokit.data import limits

_PANDAS_INDEX = re.compile(r"__index_level_\d+__")
_BATCH_ROWS, _BATCH_BYTES = 1024, 2**31


def read_parquet(path: Path) -> Iterator[tuple[int, Record]]:
    number = 0
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            _check_depth(file.schema_arrow, path)
            columns = [name for name in file.schema_arrow.names if not _PANDAS_INDEX.fullmatch(name)]
            plain_names(columns, path, 1)
            for group in range(file.num_row_groups):
                size = _batch_size(file.metadata.row_group(group), path, number + 1)
                for batch in file.iter_batches(size, [group], use_threads=False):
                    for row in _rows(batch.select(columns), path, number + 1):
                        number += 1
                        yield number, {name: None if _is_nan(value) else value for name, value in row.items()}
    except (pyarrow.ArrowException, OSError) as error:
        cause = " ".join(str(error).split())[:300]
        raise UsageError(f"{path} is not a readable Parquet file ({cause}). Export it again.") from error


def _check_depth(schema: Any, path: Path) -> None:
    level = schema.types
    for _ in range(limits.DEPTH):
        level = [kind.field(i).type for kind in level for i in range(kind.num_fields)]
    if level:
        raise FileError(path, 1, limits.TOO_DEEP)


def _batch_size(group: Any, path: Path, first: int) -> int:
    """A small file can unpack to any size, so its own account of a group of rows is checked before they are read."""
    values = sum(group.column(i).num_values for i in range(group.num_columns))
    if max(values, group.total_byte_size // 5) > limits.ROW_CHARACTERS * max(group.num_rows, 1):  # 4 bytes a character
        place = "" if group.num_rows == 1 else f"here or in the next {group.num_rows - 1:,} rows, "
        raise FileError(path, first, place + limits.ROW_TOO_LARGE)
    # A value is stored once however many rows repeat it, so each row could be as large as the group.
    return max(1, min(_BATCH_ROWS, _BATCH_BYTES // max(group.total_byte_size, values, 1)))


def _rows(batch: Any, path: Path, first: int) -> list[Record]:
    try:
        return batch.to_pylist()
    except (ValueError, OverflowError) as error:
        if len(batch) > 1:
            return [row for i in range(len(batch)) for row in _rows(batch.slice(i, 1), path, first + i)]
        raise FileError(path, first, f"a value cannot be read ({error}). Fix it, or drop its column.") from error


def _is_nan(value: Any) -> bool:
    """Data frames mark a missing value so."""
    return isinstance(value, float) and math.isnan(value)
