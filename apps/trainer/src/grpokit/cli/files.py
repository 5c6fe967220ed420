"""Read a file of prompts as people save it. Nothing here imports torch."""

import codecs
import csv
import io
import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from grpokit.cli.errors import UsageError

Record = dict[str, Any]

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")

_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_DELIMITERS = ",;\t|"
_HEADER_LINES = 20  # how far down a title may push the header
_LONGEST_CELL = 2**31 - 1


def read_file(path: Path, prompt_column: str) -> list[Record]:
    """The file's rows. Cells of a CSV stay text, and its header is the first row that names `prompt_column`."""
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        return _read_parquet(path)
    if suffix not in SUFFIXES:
        raise UsageError(f"{path} is not a kind of file that grpokit reads. Save it as one of: {', '.join(SUFFIXES)}.")
    text = _decode(path)
    records = list(_read_table(text, path, prompt_column) if suffix in (".csv", ".tsv") else _read_json(text, path))
    if not records:
        raise UsageError(f"{path} has no rows. Add at least one prompt.")
    return records


def same_name(a: str, b: str) -> bool:
    return a.strip().casefold() == b.strip().casefold()


def _decode(path: Path) -> str:
    data = path.read_bytes()
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS.items() if data.startswith(mark)), "utf-8")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        # Windows-1252 accepts almost any bytes, so it is right only for a file with no UTF-8 characters at all.
        if encoding != "utf-8" or not data.decode("utf-8", errors="ignore").isascii():
            line = data.count(b"\n", 0, error.start) + 1
            raise UsageError(f"{path}, line {line}: the text is not valid {encoding}. Save it as UTF-8.") from error
        text = data.decode("cp1252", errors="replace")
    if "\0" in text:
        raise UsageError(f"{path} is not a text file, or is UTF-16 with no byte-order mark. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _read_json(text: str, path: Path) -> Iterator[Record]:
    """Objects one after another, as in JSON Lines, or in a list."""
    decoder, position = json.JSONDecoder(), 0
    while (position := json.decoder.WHITESPACE.match(text, position).end()) < len(text):  # type: ignore[attr-defined]
        start = position
        try:
            value, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            raise UsageError(f"{path}, line {error.lineno}: this is not valid JSON ({error.msg}). Fix it.") from error
        for record in value if isinstance(value, list) else [value]:
            if not isinstance(record, dict):
                line = text.count("\n", 0, start) + 1
                raise UsageError(f'{path}, line {line}: a row must be an object such as {{"prompt": "..."}}.')
            yield record


def _read_table(text: str, path: Path, prompt_column: str) -> Iterator[Record]:
    lines = io.StringIO(text).readlines()
    first, delimiter = _find_header(lines, path, prompt_column)
    reader = csv.reader(lines[first:], delimiter=delimiter, strict=True, skipinitialspace=delimiter != "\t")
    limit = csv.field_size_limit(_LONGEST_CELL)
    try:
        header = [name.strip() for name in next(reader)]
        if twice := [name for name, count in Counter(header).items() if name and count > 1]:
            raise UsageError(f"{path}, line {first + 1}: two columns are named {twice[0]!r}. Rename one.")
        needed = max(i for i, name in enumerate(header) if name) + 1
        for cells in reader:
            if not any(cell.strip() for cell in cells):
                continue
            if len(cells) < needed or any(cell.strip() for cell in cells[needed:]):
                raise UsageError(
                    f"{path}, line {first + reader.line_num}: the row has {len(cells)} cells, and the header {needed}. "
                    f"Give each row every column, and put text that holds {delimiter!r} in double quotes."
                )
            yield {name: cell for name, cell in zip(header, cells, strict=False) if name}
    except csv.Error as error:
        line = first + reader.line_num
        raise UsageError(
            f"{path}, line {line}: {error}. Close each quoted cell, and double a quote inside it."
        ) from error
    finally:
        csv.field_size_limit(limit)


def _find_header(lines: list[str], path: Path, prompt_column: str) -> tuple[int, str]:
    """The header's line and the delimiter that makes `prompt_column` a cell of it."""
    delimiters = "\t" + _DELIMITERS if path.suffix.lower() == ".tsv" else _DELIMITERS
    for number, line in enumerate(lines[:_HEADER_LINES]):
        for delimiter in delimiters:
            cells = next(csv.reader([line[:65536]], delimiter=delimiter, skipinitialspace=True), [])
            if any(same_name(cell, prompt_column) for cell in cells):
                return number, delimiter
    first = next((line.strip() for line in lines if line.strip()), "")
    raise UsageError(
        f"{path} has no header with a column {prompt_column!r}; it starts with {first[:100]!r}. "
        "Name the column of prompts with --prompt_column."
    )


def _read_parquet(path: Path) -> list[Record]:
    import pyarrow
    import pyarrow.parquet

    try:
        return pyarrow.parquet.read_table(path).to_pylist()
    except pyarrow.ArrowException as error:
        raise UsageError(f"{path} is not a readable Parquet file ({error}). Export it again.") from error
