"""Rows of a CSV or TSV file, each with its line. Cells stay text."""

import csv
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from grpokit.data import limits
from grpokit.data.files.columns import Record, plain_name, plain_names
from grpokit.errors import FileError

_DELIMITERS = ",;\t|"
_HEADER_LINES = 50  # how far down a title may push the header
_HEADER_CHARACTERS = 100_000  # of a line, searched for the prompt column
_LINE = re.compile(r".*\n|.+")
_DECLARED = re.compile(r'"?sep=(.)"?[,;\t ]*$', re.IGNORECASE | re.MULTILINE)  # Excel's first line


@dataclass(frozen=True)
class _Header:
    line: int
    delimiter: str
    width: int  # named cells


def read_table(
    chunks: Iterator[str], path: Path, prompt_column: str, notice: Callable[[str], None]
) -> Iterator[tuple[int, Record]]:
    lines = _lines(chunks)
    top = list(islice(lines, _HEADER_LINES))
    if all(map(str.isspace, chain(top, lines))):
        return
    # The parser's limit is never lowered again, as another file may be open. `_cells` applies the limit of a row.
    csv.field_size_limit(max(csv.field_size_limit(), limits.ROW_CHARACTERS + 1))
    header = _find_header(top, path, prompt_column, notice)
    rows = _cells(chain(top[header.line :], lines), top[header.line - 1], path, header)
    _, names = next(rows)
    if len(names) - names.count("") > limits.COLUMNS:
        raise FileError(path, header.line, limits.TOO_MANY_COLUMNS)
    places = [place for place, name in enumerate(names) if name and plain_name(name)]
    plain = plain_names([names[place] for place in places], path, header.line)
    prompt = places[plain.index(plain_name(prompt_column))]
    needed = places[-1] + 1
    # A first column with no name is a data frame's index.
    unnamed = [place for place in range(1, needed) if not plain_name(names[place])]
    for line, cells in rows:
        if not any(map(str.strip, cells)):
            continue
        if len(cells) < needed or any(map(str.strip, cells[needed:])):
            raise FileError(
                path,
                line,
                f"the row has {len(cells)} cells, and the header {needed}. "
                f"Give each row every column, and put text that holds {header.delimiter!r} in double quotes.",
            )
        if filled := [place for place in unnamed if cells[place].strip()]:
            raise FileError(path, line, f"column {filled[0] + 1} has text, but no name. Name it in the header.")
        if cells[prompt].strip("\ufeff ").lower() == plain_name(prompt_column):
            raise FileError(path, line, f"this looks like a second header, after line {header.line}. Remove one.")
        yield line, {names[place]: cells[place] for place in places}


def _lines(chunks: Iterator[str]) -> Iterator[str]:
    pieces = []
    for chunk in chunks:
        for piece in _LINE.findall(chunk):
            pieces.append(piece)
            if piece.endswith("\n"):
                yield "".join(pieces)
                pieces.clear()
    if pieces:
        yield "".join(pieces)


def _cells(below: Iterator[str], heading: str, path: Path, header: _Header) -> Iterator[tuple[int, list[str]]]:
    """The header and the rows below it, each with the line that it starts on."""
    start = header.line
    size = 0

    def lines() -> Iterator[str]:
        nonlocal size
        for line, text in enumerate(chain([heading], below), start=header.line):
            if line - start >= limits.ROW_LINES:
                raise FileError(path, start, limits.TOO_MANY_LINES)
            size += len(text)
            if size > limits.ROW_CHARACTERS:
                raise FileError(path, start, f"{limits.ROW_TOO_LARGE} An unclosed quote can cause this.")
            yield text

    # A space after the delimiter is layout if the header has it too, and otherwise part of the cell.
    spaced = header.delimiter != "\t" and f"{header.delimiter} " in heading
    reader = csv.reader(lines(), delimiter=header.delimiter, strict=True, skipinitialspace=spaced)
    try:
        for cells in reader:
            yield start, cells
            start = header.line + reader.line_num
            size = 0
    except csv.Error as error:
        raise FileError(path, start, f"{error}. Close each quoted cell, and double a quote inside it.") from error


def _find_header(lines: list[str], path: Path, prompt_column: str, notice: Callable[[str], None]) -> _Header:
    top = [line[:_HEADER_CHARACTERS] for line in lines]
    delimiters = _DELIMITERS
    if declared := _DECLARED.match(top[0]):
        delimiters = declared[1]
        top[0] = ""
    elif ".tsv" in map(str.lower, path.suffixes):
        delimiters = "\t" + _DELIMITERS
    filled = [number for number, line in enumerate(top, start=1) if line.strip(f"{delimiters} \n")]
    found = list(_candidates(top, delimiters, plain_name(prompt_column)))
    if not found:
        line = filled[0] if filled else 1
        cause = f"no header has a column {prompt_column!r}; the file starts with {top[line - 1].strip()[:100]!r}."
        raise FileError(path, line, f"{cause} Name the column of prompts with --prompt_column.")
    # The word alone on a line is a title, if a line below has it among other names.
    header = next((candidate for candidate in found if candidate.width > 1), found[0])
    for other in found:
        if other.line <= header.line or other.width <= 1:
            continue
        if other.width > header.width or other.line - 1 == header.line or other.line - 1 not in filled:
            cause = f"this line or line {header.line} could be the header, as both have a cell {prompt_column!r}."
            raise FileError(path, other.line, f"{cause} Remove the title, or if this is a row, move it down.")
    if filled[0] < header.line:
        notice(f"line {header.line} is the header, and the text above it is skipped.")
    return header


def _candidates(top: list[str], delimiters: str, name: str) -> Iterator[_Header]:
    """The lines that have the name as a cell, each with the delimiter that gives it the most cells."""
    seen = False
    for number, line in enumerate(top, start=1):
        readings = []
        for delimiter in delimiters:
            reader = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
            cells = [plain_name(cell) for cell in next(reader, [])]
            if name in cells:
                readings.append(_Header(number, delimiter, sum(map(bool, cells))))
        opens_cell = line.count('"') % 2 and re.search(f'(^|[{re.escape(delimiters)}]) *"', line)
        if seen and opens_cell:  # The next lines are text inside it.
            return
        if readings:
            seen = True
            yield max(readings, key=lambda reading: reading.width)
