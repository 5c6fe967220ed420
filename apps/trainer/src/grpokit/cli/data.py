"""Find the dataset that the flags name, and give its columns the names that training expects."""

from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from grpokit.cli.columns import Record, find_column, require_column
from grpokit.cli.errors import UsageError
from grpokit.cli.files import SUFFIXES, read_file
from grpokit.cli.job import Job


@dataclass(frozen=True)
class Naming:
    """Gives a row `prompt` and, where there are answers, `solution`."""

    prompt_column: str
    answer_column: str | None
    as_chat: bool
    system_prompt: str | None
    columns: Mapping[str, str]  # by the name that rewards get

    def __call__(self, row: Mapping[str, Any]) -> Record:
        prompt = row.get(self.prompt_column)
        if isinstance(prompt, str) and prompt and (self.as_chat or self.system_prompt):
            prompt = [{"role": "user", "content": prompt}]
        if isinstance(prompt, list) and self.system_prompt:
            others = [message for message in prompt if not isinstance(message, dict) or message.get("role") != "system"]
            prompt = [{"role": "system", "content": self.system_prompt}, *others]
        answer = {} if self.answer_column is None else {"solution": row.get(self.answer_column)}
        named = {name: row.get(column) for name, column in self.columns.items()}
        return {"prompt": None, **named, **row} | {"prompt": prompt, **answer}


@dataclass(frozen=True)
class NamedRows:
    rows: Any
    naming: Naming

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Record:
        return self.naming(self.rows[index])


Named = Any  # `NamedRows`, or a `datasets.IterableDataset` of such rows


def load_rows(name: str, split: str, job: Job, wanted: Sequence[str] = ()) -> Named:
    streaming = job.dataset_streaming if job.datasets is None else job.streaming
    config = job.dataset_config if job.datasets is None else None
    return name_columns(load_split(name, split, job.prompt_column, streaming, name=config), name, job, wanted)


def load_split(source: str, split: str, prompt_column: str, streaming: bool, **options: Any) -> Any:
    """A file's list of rows, or one split of a folder or a Hub dataset. The options are those of `load_dataset`."""
    path = Path(source).expanduser()
    if path.is_file():
        return read_file(path, prompt_column)
    if not path.exists() and (path.suffix.lower() in SUFFIXES or path.is_absolute() or source.startswith(".")):
        raise UsageError(f"The dataset {source!r} does not exist. Check the path; the working folder is {Path.cwd()}.")
    return _load_split(str(path) if path.exists() else source, split, streaming, options)


def name_columns(rows: Any, source: str, job: Job, wanted: Sequence[str] = ()) -> Named:
    """`wanted` holds the rewards' parameters. A column also goes by their spelling of its name."""
    columns = columns_of(rows, source)
    prompt = require_column(job.prompt_column, "--prompt_column", columns, source)
    if job.answer_column is None:
        answer = find_column("solution", columns, source) or find_column("answer", columns, source)
    else:
        answer = require_column(job.answer_column, "--answer_column", columns, source)
    names = {column: column for column in sorted(columns)}
    names |= {name: column for name in wanted if (column := find_column(name, columns, source))}
    naming = Naming(prompt, answer, job.as_chat, job.system_prompt, names)
    return NamedRows(rows, naming) if isinstance(rows, Sized) else rows.map(naming)


def columns_of(rows: Any, source: str) -> list[str]:
    if isinstance(rows, list):
        return list(dict.fromkeys(key for row in rows for key in row))
    return rows.column_names or list(first_row(rows, source))


def first_row(rows: Any, source: str) -> Record:
    for row in rows:
        return row
    raise UsageError(f"{source} has no rows. Add at least one prompt.")


def _load_split(name: str, split: str, streaming: bool, options: Mapping[str, Any]) -> Any:
    import datasets

    saved = any((Path(name) / marker).is_file() for marker in ("state.json", "dataset_dict.json"))
    try:
        if saved:
            dataset = datasets.load_from_disk(name)
        else:
            dataset = datasets.load_dataset(name, split=split, streaming=streaming, **options)
    except Exception as error:  # datasets and the Hub client have many error types with no common base.
        cause = " ".join(str(error).split())[:400]
        raise UsageError(
            f"Cannot load the dataset {name!r}. Check its name (a file, a folder or a Hub id), "
            f"its configuration and the split. Cause: {cause}"
        ) from error
    if isinstance(dataset, Mapping) and split not in dataset:
        raise UsageError(f"{name} has no split {split!r}. Choose one of: {', '.join(dataset)}.")
    dataset = dataset[split] if isinstance(dataset, Mapping) else dataset
    return dataset.to_iterable_dataset() if saved and streaming else dataset
