"""Read a file of prompts as people save it. Nothing here imports torch."""

from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import BinaryIO

from grpokit.data import limits
from grpokit.data.files.columns import Record, listing, plain_name, plain_names, require_column
from grpokit.data.files.csv_rows import read_table
from grpokit.data.files.decoding import text_chunks
from grpokit.data.files.images import ImageCells
from grpokit.data.files.json_rows import read_json
from grpokit.data.files.spool import spooled
from grpokit.data.files.table import Table
from grpokit.data.prompt_shape import prompt_fault
from grpokit.errors import FileError, UsageError
from grpokit.escaping import notify

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")

ENCODING_ADVICE = "Name the file's encoding with --dataset_encoding, such as cp1252 or cp1251, or save it as UTF-8."
_SEARCHED_LINES = 1000  # for a first row with a prompt, as a streamed file may be too long to search to its end


@dataclass(frozen=True)
class DataFile:
    path: Path  # for messages
    suffix: str  # of its format
    open: Callable[[], AbstractContextManager[BinaryIO]]


@dataclass(frozen=True)
class Reading:
    """How one dataset's files are read."""

    prompt_column: str
    encoding: str | None = None
    image_column: str | None = None
    published: bool = False  # Others' code knows such a dataset's column names, and the user cannot edit it.
    _noticed: set[str] = field(default_factory=set)

    @cached_property
    def images(self) -> ImageCells:
        return ImageCells(self.prompt_column, self.image_column)

    def notice(self, path: Path, sentence: str) -> None:
        """Once, however many files and passes it holds for."""
        if sentence not in self._noticed:
            self._noticed.add(sentence)
            notify(f"{path}: {sentence}")


def read_file(path: Path, reading: Reading) -> Table:
    file = DataFile(path, path.suffix.lower(), lambda: path.open("rb"))
    if rows := spooled(file_rows(file, reading), reading.images.holds_pixels):
        return rows
    raise UsageError(f"{path} has no rows. Add at least one prompt.")


def file_rows(file: DataFile, reading: Reading) -> Iterator[Record]:
    """The rows that are not blank, each with a valid prompt. Names are trimmed and in lower case, unless published."""
    path = file.path
    prompt = plain_name(reading.prompt_column)
    columns = _Columns(path)
    lacking = None  # the first line whose row has no prompt
    with closing(_numbered_rows(file, reading)) as numbered:
        for line, found in numbered:
            if all(value is None or (isinstance(value, str) and not value.strip()) for value in found.values()):
                continue
            if fault := limits.size_or_text_fault(found):
                raise FileError(path, line, fault)
            row = columns.renamed(found, line)
            if prompt not in row:
                lacking = lacking or line
            elif fault := prompt_fault(row[prompt]):
                raise FileError(path, line, f"the prompt {fault}. Fix or remove that row.")
            if lacking is None:
                yield reading.images.within(found if reading.published else row, path.parent)
            elif prompt in columns.spellings:
                raise FileError(path, lacking, f"the row has no {reading.prompt_column!r}. Add it, or remove that row.")
            elif line > lacking + _SEARCHED_LINES:
                break
    if lacking:
        require_column(prompt, "--prompt_column", columns.spellings, str(path))
    others = (name for plain, name in columns.spellings.items() if plain not in (prompt, "answer", "solution"))
    lowered = [name.strip() for name in others if name != name.lower()]
    if lowered and not reading.published:
        reading.notice(path, f"these column names are read in lower case: {listing(lowered)}.")


def _numbered_rows(file: DataFile, reading: Reading) -> Generator[tuple[int, Record], None, None]:
    path = file.path
    if file.suffix not in SUFFIXES:
        raise UsageError(f"{path} is not a kind of file that grpokit reads. Save it as one of: {', '.join(SUFFIXES)}.")
    try:
        with file.open() as opened:
            if file.suffix == ".parquet":
                from grpokit.data.files.parquet_rows import read_parquet  # Only this format waits for pyarrow to load.

                yield from read_parquet(opened, path, reading.prompt_column)
            else:
                yield from _text_rows(opened, file, reading)
    except (OSError, EOFError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UsageError(f"Cannot read {path}: {cause}. Check the file and its permissions.") from error


def _text_rows(opened: BinaryIO, file: DataFile, reading: Reading) -> Iterator[tuple[int, Record]]:
    path = file.path
    chunks = text_chunks(opened, path, reading.encoding, ENCODING_ADVICE)
    start = next(chunks, "").removeprefix("\ufeff")  # A named encoding may leave the byte-order mark in.
    if start.startswith("```"):
        raise FileError(path, 1, "this is a Markdown fence, as copied from a chat. Remove it, and the one at the end.")
    text = chain([start], chunks)
    if file.suffix in (".csv", ".tsv"):
        return read_table(text, path, reading.prompt_column, partial(reading.notice, path))
    return read_json(text, path, only_finite=not reading.published)


class _Columns:
    def __init__(self, path: Path) -> None:
        self.spellings: dict[str, str] = {}  # the first of each plain name
        self._path = path
        self._plain: dict[tuple[str, ...], list[str]] = {}

    def renamed(self, row: Record, line: int) -> Record:
        names = tuple(row)
        if names not in self._plain:
            self._plain[names] = plain_names(names, self._path, line)
            for plain, name in zip(self._plain[names], names, strict=True):
                self.spellings.setdefault(plain, name)
            if len(self.spellings) > limits.COLUMNS:
                raise FileError(self._path, line, limits.TOO_MANY_COLUMNS)
        return dict(zip(self._plain[names], row.values(), strict=True))
