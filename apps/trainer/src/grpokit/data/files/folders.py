"""One split of a folder or a Hub dataset.

`datasets` finds and fetches the files. It parses only those that state their own types, since it guesses the types of
CSV cells and forces one schema on JSON.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import datasets
import huggingface_hub
from datasets.data_files import DataFilesDict, get_data_patterns, sanitize_patterns
from datasets.utils.file_utils import xopen

from grpokit.data import limits
from grpokit.data.arrow_nulls import row_cleaner
from grpokit.data.files.columns import find_column, listing
from grpokit.data.files.decoding import text_chunks
from grpokit.data.files.single import ENCODING_ADVICE, SUFFIXES, DataFile, Reading, file_rows
from grpokit.data.files.table import Table, column_names
from grpokit.errors import UsageError

if TYPE_CHECKING:  # A stream needs torch, which `grpokit data` does without.
    from grpokit.data.files.row_stream import RowStream

_TEXT_FORMATS = ("csv", "json")
_NO_NUMBER = ["", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "None"]


@dataclass(frozen=True)
class Choice:
    """Of a dataset's files, under the names of `datasets.load_dataset`."""

    name: str | None = None
    data_dir: str | None = None
    data_files: Any = None


def load_folder(
    source: str, split: str, choice: Choice, streaming: bool, prompt_column: str, encoding: str | None
) -> "Table | RowStream":
    try:
        if any((Path(source) / marker).is_file() for marker in ("state.json", "dataset_dict.json")):
            return _arrow_rows(_saved(source, split, streaming), source, prompt_column)
        path = _offline_copy(source, choice) or source
        reading = Reading(prompt_column, encoding, published=path != source or _is_published(source))
        if not reading.published and (splits := _own_files(source, choice, reading)):
            return _file_rows(source, splits, split, streaming, None, reading)
        builder = datasets.load_dataset_builder(path, **asdict(choice))
        if _is_for_our_readers(builder, reading.published):
            return _file_rows(source, builder.config.data_files, split, streaming, builder.name, reading)
        options = asdict(choice) | _parser_options(builder, encoding)
        try:
            dataset = datasets.load_dataset(path, split=split, streaming=streaming, **options)
        except datasets.exceptions.DatasetGenerationError:
            _check_text(builder, encoding)
            raise
        return _arrow_rows(dataset, source, prompt_column)
    except UsageError:
        raise
    except Exception as error:  # datasets and the Hub client have many error types with no common base.
        cause = " ".join(str(error).split())[:400]
        raise UsageError(
            f"Cannot load the dataset {source!r}. Check its name (a file, a folder or a Hub id), "
            f"its configuration and the split. Cause: {cause}"
        ) from error


def _saved(source: str, split: str, streaming: bool) -> Any:
    dataset = datasets.load_from_disk(source)
    if isinstance(dataset, Mapping):
        _check_split(source, split, dataset)
        dataset = dataset[split]
    return dataset.to_iterable_dataset() if streaming else dataset


def _check_split(source: str, split: str, splits: Mapping[str, Any]) -> None:
    if split not in splits:
        raise UsageError(f"{source} has no split {split!r}. Choose one of: {', '.join(map(str, splits))}.")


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
    """On the Hub, or with a dataset card as a copy from there has."""
    if source in (*_TEXT_FORMATS, "parquet") and not Path(source).is_dir():  # a format's name, beside `data_files`
        return False
    readme, card = Path(source, "README.md"), Path(source, ".huggingface.yaml")
    return not Path(source).is_dir() or card.is_file() or (readme.is_file() and readme.read_bytes().startswith(b"---"))


def _is_for_our_readers(builder: Any, published: bool) -> bool:
    if not published:
        return builder.name in (*_TEXT_FORMATS, "parquet")
    # A card can give CSV columns their types, or describe a layout that only the parser of `datasets` knows.
    if builder.name not in _TEXT_FORMATS or (builder.name == "csv" and builder.info.features):
        return False
    common = {"features", *(item.name for item in fields(datasets.BuilderConfig))}
    settings = {item.name: item.default for item in fields(builder.config) if item.name not in common}
    changed = {name: value for name, default in settings.items() if (value := getattr(builder.config, name)) != default}
    return changed in ({}, {"sep": "\t"})


def _parser_options(builder: Any, encoding: str | None) -> dict[str, Any]:
    """For `load_dataset`. A CSV cell stays text, unless the card gives its column another type."""
    options: dict[str, Any] = {"encoding": encoding} if encoding and hasattr(builder.config, "encoding") else {}
    if builder.name != "csv":
        return options
    declared = builder.info.features or {}
    if not declared:
        options["converters"] = dict.fromkeys(range(limits.COLUMNS), str)
    if builder.config.na_values is None:
        typed = [name for name, feature in declared.items() if not getattr(feature, "dtype", "").endswith("string")]
        options |= {"keep_default_na": False, "na_values": dict.fromkeys(typed, _NO_NUMBER)}
    return options


def _check_text(builder: Any, encoding: str | None) -> None:
    """For bytes that do not decode, the parsers of `datasets` name neither the line nor the fix."""
    if builder.name not in (*_TEXT_FORMATS, "text"):
        return
    for name in chain.from_iterable(builder.config.data_files.values()):
        for file in _unpacked(name, name, builder.name):
            with file.open() as opened:
                for _ in text_chunks(opened, file.path, encoding or builder.config.encoding, ENCODING_ADVICE):
                    pass


def _own_files(source: str, choice: Choice, reading: Reading) -> dict[str, list[str]]:
    """A folder's data files by split. `datasets` would keep one format, and refuse splits that differ in it."""
    if not Path(source).is_dir() or choice.name is not None:
        return {}
    folder = Path(source, choice.data_dir or "").resolve().as_posix()

    def matching(patterns: Any) -> dict[str, list[str]]:
        found = DataFilesDict.from_patterns(sanitize_patterns(patterns), base_path=folder)
        return {str(split): kept for split, names in found.items() if (kept := list(filter(_is_data, names)))}

    if choice.data_files:
        return matching(choice.data_files)
    splits = matching(get_data_patterns(folder))
    if others := set(matching("**").get("train", ())).difference(*splits.values()):
        names = listing(sorted(name.removeprefix(f"{folder}/") for name in others))
        reading.notice(Path(source), f"these files are not read, as only others are named for a split: {names}.")
    return splits


def _is_data(name: str) -> bool:
    return bool(_suffix(name)) or name.endswith(".zip")


def _suffix(name: str) -> str | None:
    """That of the format, also before `.gz` or the like."""
    return next((suffix for suffix in Path(name.lower()).suffixes[:-3:-1] if suffix in SUFFIXES), None)


def _file_rows(
    source: str, splits: Mapping[str, Sequence[str]], split: str, streaming: bool, kind: str | None, reading: Reading
) -> "Table | RowStream":
    """Unless it is streamed, `split` may join and slice splits, as in `train[:10%]+test`."""
    if streaming:
        from grpokit.data.files.row_stream import RowStream

        _check_split(source, split, splits)
        files = [file for name in splits[split] for file in _unpacked(name, name, kind)]
        return RowStream.of([partial(file_rows, file, reading) for file in files])
    split = "+".join(map(str, splits)) if split == "all" else split
    # All splits are fetched, so that a later run can evaluate offline.
    copies = datasets.DownloadManager(record_checksums=False).download({str(key): [*splits[key]] for key in splits})
    tables = {}
    for wanted in dict.fromkeys(re.split(r"\[|$", term)[0].strip() for term in split.split("+")):
        _check_split(source, wanted, splits)
        pairs = zip(splits[wanted], copies[wanted], strict=True)
        files = [file for name, copy in pairs for file in _unpacked(name, copy, kind)]
        tables[wanted] = Table.of([row for file in files for row in file_rows(file, reading)])
    slices = datasets.ReadInstruction.from_spec(split).to_absolute({name: len(rows) for name, rows in tables.items()})
    return Table.joined([tables[part.splitname].select(range(part.from_, part.to)) for part in slices])


def _unpacked(name: str, location: str, kind: str | None) -> Iterator[DataFile]:
    """The file itself, or those in it if it is an archive. `kind` is the format of a file with no known suffix."""
    manager = datasets.StreamingDownloadManager()
    inside = manager.extract(location)
    if not inside.startswith("zip://"):
        yield DataFile(Path(name), _suffix(name) or f".{kind}", partial(xopen, inside, "rb"))
        return
    for member in manager.iter_files(inside):
        inner = member.removeprefix("zip://").partition("::")[0]
        if suffix := _suffix(inner):
            yield DataFile(Path(name, inner), suffix, partial(xopen, manager.extract(member), "rb"))


def _arrow_rows(dataset: Any, source: str, prompt_column: str) -> "Table | RowStream":
    columns = dataset.column_names or column_names(islice(dataset, 1))
    clean = row_cleaner(dataset, find_column(prompt_column, columns, source) or prompt_column)
    if isinstance(dataset, datasets.Dataset):
        return Table(columns, range(len(dataset)), lambda index: clean(dataset[index]))
    from grpokit.data.files.row_stream import RowStream

    return RowStream(columns, lambda seed: map(clean, dataset if seed is None else dataset.shuffle(seed=seed)))
