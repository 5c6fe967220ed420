"""Rows of a Parquet file, each with its number."""

import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import pyarrow
import pyarrow.parquet

from grpokit.data import limits
from grpokit.data.arrow_nulls import without_added_nulls
from grpokit.data.files.columns import Record, plain_name, plain_names
from grpokit.errors import FileError, UsageError

_PANDAS_INDEX = re.compile(r"__index_level_\d+__")
_BATCH_ROWS = 1024
_BATCH_BYTES = 2**31
_USUAL_BYTES = 2**24  # of a batch of average rows, which may hold images
_BUFFER_BYTES = 2**20  # Without a buffer, a whole column of a group is read at once.


def read_parquet(opened: BinaryIO, path: Path, prompt_column: str) -> Iterator[tuple[int, Record]]:
    number = 0
    try:
        with pyarrow.parquet.ParquetFile(opened, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file:
            _check_depth(file.schema_arrow, path)
            columns = [name for name in file.schema_arrow.names if not _PANDAS_INDEX.fullmatch(name)]
            plain_names(columns, path, 1)
            for group in range(file.num_row_groups):
                size = _batch_size(file.metadata.row_group(group), path, number + 1)
                for batch in file.iter_batches(size, [group], use_threads=False):
                    for row in _rows(batch.select(columns), path, number + 1, prompt_column):
                        number += 1
                        yield number, {name: None if _is_nan(value) else value for name, value in row.items()}
    except (pyarrow.ArrowException, OSError) as error:
        cause = " ".join(str(error).split())[:300]
        raise UsageError(f"{path} is not a readable Parquet file ({cause}). Export it again.") from error


def _check_depth(schema: pyarrow.Schema, path: Path) -> None:
    level = schema.types
    for _ in range(limits.DEPTH):
        level = [kind.field(i).type for kind in level for i in range(kind.num_fields)]
    if level:
        raise FileError(path, 1, limits.TOO_DEEP)


def _batch_size(group: pyarrow.parquet.RowGroupMetaData, path: Path, first: int) -> int:
    """A small file can unpack to any size, so its own account of a group of rows is checked before they are read."""
    values = sum(group.column(i).num_values for i in range(group.num_columns))
    if max(values, group.total_byte_size // 5) > limits.ROW_CHARACTERS * max(group.num_rows, 1):  # 4 bytes a character
        place = "" if group.num_rows == 1 else f"here or in the next {group.num_rows - 1:,} rows, "
        raise FileError(path, first, place + limits.ROW_TOO_LARGE)
    usual = _USUAL_BYTES * group.num_rows // max(group.total_byte_size, 1)
    # A value is stored once however many rows repeat it, so each row could be as large as the group.
    return max(1, min(_BATCH_ROWS, usual, _BATCH_BYTES // max(group.total_byte_size, values, 1)))


def _rows(batch: pyarrow.RecordBatch, path: Path, first: int, prompt_column: str) -> list[Record]:
    try:
        return _values(batch, prompt_column)
    except (ValueError, OverflowError, KeyError) as error:
        if len(batch) > 1:
            return [row for i in range(len(batch)) for row in _rows(batch.slice(i, 1), path, first + i, prompt_column)]
        raise FileError(path, first, f"a value cannot be read ({error}). Fix it, or drop its column.") from error


def _values(batch: pyarrow.RecordBatch, prompt_column: str) -> list[Record]:
    rows = batch.to_pylist(maps_as_pydicts="strict")
    for column in batch.schema:
        if _holds_json(column.type):
            for row in rows:
                row[column.name] = _json_parsed(row[column.name], column.type)
        if plain_name(column.name) == plain_name(prompt_column):
            for row in rows:
                row[column.name] = without_added_nulls(row[column.name], column.type)
    return rows


def _holds_json(kind: pyarrow.DataType) -> bool:
    return isinstance(kind, pyarrow.JsonType) or any(_holds_json(kind.field(i).type) for i in range(kind.num_fields))


def _json_parsed(value: object, kind: pyarrow.DataType) -> object:
    """Parquet's JSON type, in which `datasets` saves dicts that differ in their keys, arrives as text."""
    if isinstance(value, str) and isinstance(kind, pyarrow.JsonType):
        return json.loads(value)
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_json_parsed(item, kind.value_type) for item in value]
    if isinstance(value, dict) and pyarrow.types.is_struct(kind):
        return {key: _json_parsed(item, kind[key].type) for key, item in value.items()}
    if isinstance(value, dict) and pyarrow.types.is_map(kind):
        return {key: _json_parsed(item, kind.item_type) for key, item in value.items()}
    return value


def _is_nan(value: object) -> bool:
    """Data frames mark a missing value as NaN."""
    return isinstance(value, float) and math.isnan(value)
