"""Find the dataset that the flags name, and give its columns the names that training expects."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from grpokit.data.files.columns import Record, find_column, require_column
from grpokit.data.files.images import sources_in
from grpokit.data.files.options import DataOptions
from grpokit.data.files.single import SUFFIXES, Reading, read_file
from grpokit.data.files.table import Table
from grpokit.data.images.messages import COLUMNS
from grpokit.data.prompt_shape import without_saved_nulls
from grpokit.errors import UsageError

if TYPE_CHECKING:  # A stream needs torch, which `grpokit data` does without.
    from grpokit.data.files.row_stream import RowStream


@dataclass(frozen=True)
class Naming:
    """Gives a row `prompt` and, where it has those, `solution` and `images`."""

    prompt_column: str
    answer_columns: Sequence[str]  # A row's answer is in the first of these that it has.
    as_chat: bool
    system_prompt: str | None
    columns: Mapping[str, str]  # by the name that rewards get
    image_column: str | None

    def __call__(self, row: Record) -> Record:
        prompt = without_saved_nulls(row.get(self.prompt_column))
        if isinstance(prompt, str) and prompt and (self.as_chat or self.system_prompt or self.image_column):
            prompt = [{"role": "user", "content": prompt}]
        if isinstance(prompt, list) and self.system_prompt:
            others = [message for message in prompt if not isinstance(message, dict) or message.get("role") != "system"]
            prompt = [{"role": "system", "content": self.system_prompt}, *others]
        renamed = {name: row.get(column) for name, column in self.columns.items()}
        named = {"prompt": None, **renamed, **row}  # so that the prompt is the first column
        named["prompt"] = prompt
        if self.answer_columns:
            named["solution"] = next((row[column] for column in self.answer_columns if column in row), None)
        if self.image_column:
            named["images"] = sources_in(row.get(self.image_column))
        return named


def load_rows(name: str, split: str, options: DataOptions, wanted: Sequence[str] = ()) -> Table | RowStream:
    if options.datasets is None:
        streaming = options.dataset_streaming
        config = options.dataset_config
    else:
        streaming = options.streaming
        config = None
    reading = Reading(options.prompt_column, options.dataset_encoding, options.image_column)
    rows = load_split(name, split, reading, streaming, name=config)
    return name_columns(rows, name, options, wanted)


def load_split(source: str, split: str, reading: Reading, streaming: bool, **choice: Any) -> Table | RowStream:
    """A file's `Table`, or one split of a folder or a Hub dataset, which may be a `RowStream`."""
    path = Path(source).expanduser()
    if path.is_file():
        return read_file(path, reading)
    if not path.exists() and (path.suffix.lower() in SUFFIXES or path.is_absolute() or source.startswith(".")):
        raise UsageError(f"The dataset {source!r} does not exist. Check the path; the working folder is {Path.cwd()}.")
    from grpokit.data.files.folders import Choice, load_folder  # Only these wait for datasets to load.

    location = str(path) if path.exists() else source
    rows = load_folder(location, split, Choice(**choice), streaming, reading)
    if not rows.columns:
        raise UsageError(f"{source} has no rows in its split {split!r}. Add at least one prompt.")
    return rows


def name_columns(
    rows: Table | RowStream, source: str, options: DataOptions, wanted: Sequence[str] = ()
) -> Table | RowStream:
    """`wanted` holds the rewards' parameters. A column also goes by their spelling of its name."""
    columns = rows.columns
    prompt = require_column(options.prompt_column, "--prompt_column", columns, source)
    names = {column: column for column in sorted(columns)}
    for name in wanted:
        if column := find_column(name, columns, source):
            names[name] = column
    answers, images = _answer_columns(columns, source, options), _image_column(columns, source, options)
    naming = Naming(prompt, answers, options.as_chat, options.system_prompt, names, images)
    return rows.map(naming, list(naming({})))


def _answer_columns(columns: Sequence[str], source: str, options: DataOptions) -> list[str]:
    if options.answer_column is not None:
        return [require_column(options.answer_column, "--answer_column", columns, source)]
    # The files of one folder or mixture may differ in which they have, and a stream shows only its first columns.
    found = {name: find_column(name, columns, source) for name in ("solution", "answer")}
    if not any(found.values()):
        return []
    return [column or name for name, column in found.items()]


def _image_column(columns: Sequence[str], source: str, options: DataOptions) -> str | None:
    if options.image_column is not None:
        return require_column(options.image_column, "--image_column", columns, source)
    return next(filter(None, (find_column(name, columns, source) for name in COLUMNS)), None)


def first_row(rows: Iterable[Record], source: str) -> Record:
    for row in rows:
        return row
    raise UsageError(f"{source} has no rows. Add at least one prompt.")
