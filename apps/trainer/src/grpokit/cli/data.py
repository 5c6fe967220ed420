"""Find the dataset that the flags name, and give its columns the names that training expects."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from grpokit.cli.errors import UsageError
from grpokit.cli.files import SUFFIXES, Record, read_file, same_name
from grpokit.cli.flags import Job


@dataclass(frozen=True)
class NamedRows:
    """A view of a dataset with `prompt` and, where there are answers, `solution`."""

    rows: Any
    prompt_column: str
    answer_column: str | None
    as_chat: bool
    system_prompt: str | None

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Record:
        row = dict(self.rows[index])
        prompt = row.get(self.prompt_column)
        if isinstance(prompt, str) and prompt and (self.as_chat or self.system_prompt):
            prompt = [{"role": "user", "content": prompt}]
        if isinstance(prompt, list) and self.system_prompt:
            others = [message for message in prompt if not isinstance(message, dict) or message.get("role") != "system"]
            prompt = [{"role": "system", "content": self.system_prompt}, *others]
        answer = {} if self.answer_column is None else {"solution": row.get(self.answer_column)}
        return {**row, "prompt": prompt, **answer}


def load_rows(name: str, split: str, job: Job) -> NamedRows:
    path = Path(name).expanduser()
    if path.is_file():
        records = read_file(path, job.prompt_column)
        return name_columns(records, list(dict.fromkeys(key for record in records for key in record)), name, job)
    if not path.exists() and (path.suffix.lower() in SUFFIXES or path.is_absolute() or name.startswith(".")):
        raise UsageError(f"The dataset {name!r} does not exist. Check the path; the working folder is {Path.cwd()}.")
    dataset = _load_split(str(path) if path.exists() else name, split, job.dataset_config)
    return name_columns(dataset, dataset.column_names, name, job)


def name_columns(rows: Any, columns: Sequence[str], source: str, job: Job) -> NamedRows:
    def require(column: str, flag: str) -> str:
        if (found := _find(column, columns)) is None:
            raise UsageError(f"{source} has no column {column!r}. Set {flag} to one of: {', '.join(columns)}.")
        return found

    prompt = require(job.prompt_column, "--prompt_column")
    if job.answer_column is None:
        answer = _find("solution", columns) or _find("answer", columns)
    else:
        answer = require(job.answer_column, "--answer_column")
    return NamedRows(rows, prompt, answer, job.as_chat, job.system_prompt)


def _find(column: str, columns: Sequence[str]) -> str | None:
    return column if column in columns else next((name for name in columns if same_name(name, column)), None)


def _load_split(name: str, split: str, config: str | None) -> Any:
    import datasets

    saved = any((Path(name) / marker).is_file() for marker in ("state.json", "dataset_dict.json"))
    try:
        dataset = datasets.load_from_disk(name) if saved else datasets.load_dataset(name, name=config, split=split)
    except Exception as error:  # datasets and the Hub client have many error types with no common base.
        cause = " ".join(str(error).split())[:400]
        raise UsageError(
            f"Cannot load the dataset {name!r}. Check --dataset_name (a file, a folder or a Hub id), "
            f"--dataset_config and the split. Cause: {cause}"
        ) from error
    if isinstance(dataset, Mapping) and split not in dataset:
        raise UsageError(f"{name} has no split {split!r}. Choose one of: {', '.join(dataset)}.")
    return dataset[split] if isinstance(dataset, Mapping) else dataset
