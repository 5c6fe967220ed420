"""One split of a folder or a Hub dataset.

`datasets` finds and fetches the files. It parses only those that state their own types, since it guesses the types of
CSV cells and forces one schema on JSON.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import asdict, fields, replace
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING

import datasets
import huggingface_hub

from grpokit.data import limits
from grpokit.data.arrow_nulls import row_cleaner
from grpokit.data.files.columns import Record, find_column
from grpokit.data.files.decoding import text_chunks
from grpokit.data.files.single import ENCODING_ADVICE, Reading
from grpokit.data.files.splits import Choice, check_split, local_splits, read_split, unpacked
from grpokit.data.files.table import Table, column_names
from grpokit.errors import UsageError

if TYPE_CHECKING:  # A stream needs torch, which `grpokit data` does without.
    from grpokit.data.files.row_stream import RowStream

_TEXT_FORMATS = ("csv", "json")
_NO_NUMBER = ["", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "None"]


def load_folder(source: str, split: str, choice: Choice, streaming: bool, reading: Reading) -> Table | RowStream:
    try:
        return _load(source, split, choice, streaming, reading)
    except UsageError:
        raise
    except Exception as error:  # datasets and the Hub client have many error types with no common base.
        cause = " ".join(str(error).split())[:400]
        raise UsageError(
            f"Cannot load the dataset {source!r}. Check its name (a file, a folder or a Hub id), "
            f"its configuration and the split. Cause: {cause}"
        ) from error


def _load(source: str, split: str, choice: Choice, streaming: bool, reading: Reading) -> Table | RowStream:
    if any(Path(source, marker).is_file() for marker in ("state.json", "dataset_dict.json")):
        return _arrow_rows(_saved(source, split, streaming), source, reading)
    path = _offline_copy(source, choice) or source
    reading = replace(reading, published=path != source or _is_published(source))
    if not reading.published:
        splits = local_splits(source, choice, reading)
        if splits:
            return read_split(source, splits, split, streaming, None, reading)
    builder = datasets.load_dataset_builder(path, **asdict(choice))
    if _is_for_our_readers(builder, reading.published):
        return read_split(source, builder.config.data_files, split, streaming, builder.name, reading)
    options = asdict(choice) | _parser_options(builder, reading.encoding)
    try:
        dataset = datasets.load_dataset(path, split=split, streaming=streaming, **options)
    except datasets.exceptions.DatasetGenerationError:
        _check_text(builder, reading.encoding)
        raise
    return _arrow_rows(dataset, source, reading)


def _saved(source: str, split: str, streaming: bool) -> datasets.Dataset | datasets.IterableDataset:
    dataset = datasets.load_from_disk(source)
    if isinstance(dataset, Mapping):
        check_split(source, split, dataset)
        dataset = dataset[split]
    return dataset.to_iterable_dataset() if streaming else dataset


def _offline_copy(source: str, choice: Choice) -> str | None:
    """The folder of a Hub dataset's downloaded text files. Offline, `datasets` looks only for what it has parsed."""
    if Path(source).exists() or not datasets.config.HF_HUB_OFFLINE:
        return None
    try:
        folder = huggingface_hub.snapshot_download(source, repo_type="dataset", local_files_only=True)
        builder = datasets.load_dataset_builder(folder, **asdict(choice))
    except (OSError, ValueError):
        return None
    return folder if builder.name in _TEXT_FORMATS else None


def _is_published(source: str) -> bool:
    """Whether the dataset is on the Hub, or has a dataset card as a copy from there does."""
    if not Path(source).is_dir():
        return source not in (*_TEXT_FORMATS, "parquet")  # a format's name, beside `data_files`
    if Path(source, ".huggingface.yaml").is_file():
        return True
    readme = Path(source, "README.md")
    return readme.is_file() and readme.read_bytes().startswith(b"---")


def _is_for_our_readers(builder: datasets.DatasetBuilder, published: bool) -> bool:
    if not published:
        return builder.name in (*_TEXT_FORMATS, "parquet")
    # A card can give CSV columns their types, or describe a layout that only the parser of `datasets` knows.
    if builder.name not in _TEXT_FORMATS or (builder.name == "csv" and builder.info.features):
        return False
    common = {"features", *(item.name for item in fields(datasets.BuilderConfig))}
    defaults = {item.name: item.default for item in fields(builder.config) if item.name not in common}
    values = {name: getattr(builder.config, name) for name in defaults}
    changed = {name: value for name, value in values.items() if value != defaults[name]}
    return changed in ({}, {"sep": "\t"})


def _parser_options(builder: datasets.DatasetBuilder, encoding: str | None) -> dict[str, object]:
    """For `load_dataset`. A CSV cell stays text, unless the card gives its column another type."""
    options: dict[str, object] = {}
    if encoding and hasattr(builder.config, "encoding"):
        options["encoding"] = encoding
    if builder.name != "csv":
        return options
    declared = builder.info.features or {}
    if not declared:
        options["converters"] = dict.fromkeys(range(limits.COLUMNS), str)
    if builder.config.na_values is None:
        typed = [name for name, feature in declared.items() if not getattr(feature, "dtype", "").endswith("string")]
        options |= {"keep_default_na": False, "na_values": dict.fromkeys(typed, _NO_NUMBER)}
    return options


def _check_text(builder: datasets.DatasetBuilder, encoding: str | None) -> None:
    """For bytes that do not decode, the parsers of `datasets` name neither the line nor the fix."""
    if builder.name not in (*_TEXT_FORMATS, "text"):
        return
    for name in chain.from_iterable(builder.config.data_files.values()):
        for file in unpacked(name, name, builder.name):
            with file.open() as opened:
                for _ in text_chunks(opened, file.path, encoding or builder.config.encoding, ENCODING_ADVICE):
                    pass


def _arrow_rows(
    dataset: datasets.Dataset | datasets.IterableDataset, source: str, reading: Reading
) -> Table | RowStream:
    _leave_images_closed(dataset.info.features)
    columns = dataset.column_names or column_names(islice(dataset, 1))
    without_nulls = row_cleaner(dataset, find_column(reading.prompt_column, columns, source) or reading.prompt_column)

    def clean(row: Record) -> Record:
        return reading.images.within(without_nulls(row), Path(source))

    if isinstance(dataset, datasets.Dataset):
        return Table(columns, range(len(dataset)), lambda index: clean(dataset[index]))
    from grpokit.data.files.row_stream import RowStream

    def read(seed: int | None) -> Iterator[Record]:
        if seed is None:
            return map(clean, dataset)
        return map(clean, dataset.shuffle(seed=seed))

    return RowStream(columns, read)


def _leave_images_closed(feature: object) -> None:
    """`datasets` would decode them each time that a row is read, and fetch any URL."""
    if isinstance(feature, datasets.Image):
        feature.decode = False
    elif isinstance(feature, dict):
        for inner in feature.values():
            _leave_images_closed(inner)
    elif hasattr(feature, "feature"):
        _leave_images_closed(feature.feature)
