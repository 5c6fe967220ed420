"""Find the data files of each split, and read a split with grpokit's own readers."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, cast
from zipfile import ZipFile

import datasets
import fsspec.compression
from datasets.data_files import DataFilesDict, get_data_patterns, sanitize_patterns
from datasets.utils.file_utils import xopen

from grpokit.data.files.columns import listing
from grpokit.data.files.single import SUFFIXES, DataFile, Reading, file_rows
from grpokit.data.files.spool import spooled
from grpokit.data.files.table import Table
from grpokit.errors import UsageError

if TYPE_CHECKING:  # A stream needs torch, which `grpokit data` does without.
    from grpokit.data.files.row_stream import RowStream


Patterns = str | list[str] | dict[str, str | list[str]]  # of file names, for one split or by split


@dataclass(frozen=True)
class Choice:
    """Which of a dataset's files to read, under the names of `datasets.load_dataset`."""

    name: str | None = None
    data_dir: str | None = None
    data_files: Patterns | None = None


def local_splits(source: str, choice: Choice, reading: Reading) -> dict[str, list[str]]:
    """A folder's data files by split. `datasets` would keep one format, and refuse splits that differ in it."""
    if not Path(source).is_dir() or choice.name is not None:
        return {}
    folder = Path(source, choice.data_dir or "").resolve().as_posix()

    if choice.data_files:
        return _matching(choice.data_files, folder)
    splits = _matching(get_data_patterns(folder), folder)
    all_files = set(_matching("**", folder).get("train", ()))
    if others := all_files.difference(*splits.values()):
        names = listing(sorted(name.removeprefix(f"{folder}/") for name in others))
        reading.notice(Path(source), f"these files are not read, as only others are named for a split: {names}.")
    return splits


def _matching(patterns: Patterns, folder: str) -> dict[str, list[str]]:
    splits = {}
    for split, names in DataFilesDict.from_patterns(sanitize_patterns(patterns), base_path=folder).items():
        if data_files := list(filter(_is_data, names)):
            splits[str(split)] = data_files
    return splits


def _is_data(name: str) -> bool:
    return bool(_suffix(name)) or name.endswith(".zip")


def _suffix(name: str) -> str | None:
    """The suffix of the format, which may stand before `.gz` or the like."""
    last_two = Path(name.lower()).suffixes[-2:]
    return next((suffix for suffix in reversed(last_two) if suffix in SUFFIXES), None)


def read_split(
    source: str, splits: Mapping[str, Sequence[str]], split: str, streaming: bool, kind: str | None, reading: Reading
) -> Table | RowStream:
    """Unless it is streamed, `split` may join and slice splits, as in `train[:10%]+test`."""
    if streaming:
        from grpokit.data.files.row_stream import RowStream

        check_split(source, split, splits)
        files = [file for name in splits[split] for file in unpacked(name, name, kind)]
        return RowStream.of([partial(file_rows, file, reading) for file in files])
    if split == "all":
        split = "+".join(map(str, splits))
    # All splits are fetched, so that a later run can evaluate offline.
    copies = datasets.DownloadManager(record_checksums=False).download({str(key): [*splits[key]] for key in splits})
    tables = {}
    for wanted in dict.fromkeys(re.split(r"\[|$", term)[0].strip() for term in split.split("+")):
        check_split(source, wanted, splits)
        pairs = zip(splits[wanted], copies[wanted], strict=True)
        files = [file for name, copy in pairs for file in unpacked(name, copy, kind)]
        tables[wanted] = spooled(
            (row for file in files for row in file_rows(file, reading)), reading.images.holds_pixels
        )
    slices = datasets.ReadInstruction.from_spec(split).to_absolute({name: len(rows) for name, rows in tables.items()})
    return Table.joined([tables[part.splitname].select(range(part.from_, part.to)) for part in slices])


def unpacked(name: str, location: str, kind: str | None) -> Iterator[DataFile]:
    """The file itself, or those in it if it is an archive. `kind` is the format of a file with no known suffix."""
    inside = datasets.StreamingDownloadManager().extract(location)
    if not inside.startswith("zip://"):
        yield DataFile(Path(name), _suffix(name) or f".{kind}", partial(xopen, inside, "rb"))
        return
    with xopen(location, "rb") as file, ZipFile(file) as archive:
        members = sorted(archive.namelist())
    for member in members:
        is_hidden = any(part.startswith((".", "__")) for part in member.split("/"))
        if (suffix := _suffix(member)) and not is_hidden:
            yield DataFile(Path(name, member), suffix, partial(_open_member, location, member))


@contextmanager
def _open_member(location: str, member: str) -> Iterator[BinaryIO]:
    """Not through a zip:// address, whose archive some versions of fsspec close while the member is being read."""
    with xopen(location, "rb") as file, ZipFile(file) as archive, archive.open(member) as packed:
        compression = fsspec.utils.infer_compression(member)
        yield cast(BinaryIO, fsspec.compression.compr[compression](packed, mode="rb"))


def check_split(source: str, split: str, splits: Mapping[str, object]) -> None:
    if split not in splits:
        raise UsageError(f"{source} has no split {split!r}. Choose one of: {', '.join(map(str, splits))}.")
