"""Join the datasets that a `datasets` setting lists."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import cast

import datasets

from grpokit.data.files.columns import Record, find_column
from grpokit.data.files.decoding import check_encoding
from grpokit.data.files.loading import load_split, name_columns
from grpokit.data.files.options import DataOptions
from grpokit.data.files.row_stream import RowStream
from grpokit.data.files.single import Reading
from grpokit.data.files.splits import Patterns
from grpokit.data.files.table import Table
from grpokit.errors import UsageError, did_you_mean


@dataclass(frozen=True)
class Part:
    path: str
    name: str | None = None
    data_dir: str | None = None
    data_files: Patterns | None = None
    split: str = "train"
    columns: list[str] | None = None
    fraction: float | None = None
    encoding: str | None = None


def load_mixture(
    options: DataOptions, splits: Sequence[str], seed: int, wanted: Sequence[str] = ()
) -> list[Table | RowStream]:
    """The named splits. The seed chooses the test rows, so that a resumed run holds out the same."""
    parts = _read_parts(str(options.datasets))
    _check(parts, splits, options)
    loaded = _spelt_alike([_load(part, options) for part in parts])
    if options.streaming:
        stream = RowStream.joined(cast(list[RowStream], loaded))
        return [name_columns(stream, "The mixture", options, wanted) for _ in splits]
    tables = cast(list[Table], loaded)
    whole = Table.joined(_in_proportion(tables, [part.fraction for part in parts]))
    found = {"train": whole}
    if options.test_split_size:
        found = _divided(whole, options.test_split_size, seed)
    return [name_columns(found[split], "The mixture", options, wanted) for split in splits]


def _divided(whole: Table, size: float, seed: int) -> dict[str, Table]:
    if not 0 < size < len(whole) or (size > 1 and size % 1):
        raise UsageError(f"test_split_size is {size:g}. Give a share below 1, or a count below {len(whole)} rows.")
    numbers = datasets.Dataset.from_dict({"row": range(len(whole))})
    splits = numbers.train_test_split(test_size=size if size < 1 else int(size), seed=seed)
    return {name: whole.select(chosen[:]["row"]) for name, chosen in splits.items()}


def _read_parts(text: str) -> list[Part]:
    try:
        entries = json.loads(text)
    except json.JSONDecodeError:
        entries = None
    if not entries or not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise UsageError(f'datasets is {text:.80}. Give a list of entries, such as [{{"path": "problems.jsonl"}}].')
    keys = [item.name for item in fields(Part)]
    for number, entry in enumerate(entries, start=1):
        where = f"Entry {number} of datasets"
        if unknown := [key for key in entry if key not in keys]:
            advice = did_you_mean(unknown[0], keys) or f" The keys are: {', '.join(keys)}."
            raise UsageError(f"{where} has the key {unknown[0]!r}.{advice}")
        if not isinstance(entry.get("path"), str):
            raise UsageError(f"{where} has no path. Give a file, a folder or a Hub id.")
        if not isinstance(entry.get("columns"), list | None):
            raise UsageError(f"{where} has columns: {entry['columns']}. Give a list, such as [prompt, solution].")
        if entry.get("encoding") is not None:
            check_encoding(entry["encoding"], f"The encoding of entry {number} of datasets")
        fraction = entry.get("fraction")
        if fraction is not None and not (isinstance(fraction, int | float) and 0 <= fraction < math.inf):
            raise UsageError(f"{where} has fraction: {fraction}. Give a number, 0 or more.")
    return [Part(**{key: value for key, value in entry.items() if value is not None}) for entry in entries]


def _check(parts: Sequence[Part], splits: Sequence[str], options: DataOptions) -> None:
    fractions = [part.fraction for part in parts if part.fraction is not None]
    if fractions and (len(fractions) < len(parts) or not sum(fractions)):
        raise UsageError("Give a fraction to every entry of datasets, one of them above 0, or give it to none.")
    if options.streaming and fractions:
        raise UsageError("A fraction needs the size of its dataset, which a stream lacks. Drop it, or drop streaming.")
    if options.streaming and options.test_split_size:
        raise UsageError("test_split_size cannot split a stream. Name other data with --eval_dataset_name.")
    for split in splits:
        if split == "test" and not options.test_split_size:
            raise UsageError("The mixture has no test split to evaluate on. Set test_split_size or eval_dataset_name.")
        if split not in ("train", "test"):
            raise UsageError(f"A mixture has the splits train and test, not {split!r}. Set `split` in its entries.")


def _load(part: Part, options: DataOptions) -> Table | RowStream:
    choice = {"name": part.name, "data_dir": part.data_dir, "data_files": part.data_files}
    given = [key for key in (*choice, "split") if getattr(part, key) != getattr(Part, key)]
    if given and Path(part.path).expanduser().is_file():
        raise UsageError(f"{part.path} is a single file, so `{given[0]}` cannot apply. Remove it from that entry.")
    reading = Reading(options.prompt_column, part.encoding or options.dataset_encoding, options.image_column)
    rows = load_split(part.path, part.split, reading, options.streaming, **choice)
    columns = rows.columns
    if missing := [column for column in part.columns or () if not find_column(str(column), columns, part.path)]:
        raise UsageError(f"{part.path} has no column {missing[0]!r}. Choose `columns` among: {', '.join(columns)}.")
    kept = [find_column(str(column), columns, part.path) or column for column in part.columns or columns]
    if not find_column(options.prompt_column, kept, part.path):
        raise UsageError(
            f"{part.path} gives the mixture no column {options.prompt_column!r}. "
            f"Set --prompt_column to one of: {', '.join(kept)}."
        )
    if options.streaming and isinstance(rows, Table):
        rows = RowStream.of([rows.__iter__])
    if part.columns:
        return rows.map(partial(_only, kept), kept)
    return rows


def _only(columns: Sequence[str], row: Record) -> Record:
    return {column: row[column] for column in columns if column in row}


def _renamed(names: dict[str, str], row: Record) -> Record:
    return {names.get(name, name): value for name, value in row.items()}


def _spelt_alike(loaded: list[Table | RowStream]) -> list[Table | RowStream]:
    """Give a column the first dataset's spelling, or `Answer` and `answer` would each be half empty."""
    known: list[str] = []
    alike = []
    for rows in loaded:
        own = rows.columns
        names = {}
        for name in own:
            first = find_column(name, known, "The mixture")
            if first and first not in own:
                names[name] = first
        known += [name for name in own if name not in names and name not in known]
        alike.append(rows.map(partial(_renamed, names), [names.get(name, name) for name in own]))
    return alike


def _in_proportion(loaded: list[Table], fractions: Sequence[float | None]) -> list[Table]:
    """The first rows of each table: as many as keep the proportions without repeating a row."""
    if fractions[0] is None:
        return loaded
    pairs = [(rows, fraction) for rows, fraction in zip(loaded, fractions, strict=True) if fraction]
    scale = min(len(rows) / fraction for rows, fraction in pairs)
    return [rows.select(range(round(scale * fraction))) for rows, fraction in pairs]
