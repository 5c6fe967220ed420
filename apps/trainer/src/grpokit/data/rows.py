"""A dataset's rows by position, and the checks of them that need no model."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

from datasets import Dataset
from datasets.features.features import require_decoding
from PIL.Image import DecompressionBombError

from grpokit.data.arrow_nulls import row_cleaner
from grpokit.data.files.table import Table
from grpokit.data.images.messages import COLUMNS as IMAGE_COLUMNS
from grpokit.data.images.messages import has_media
from grpokit.data.limits import size_or_text_fault
from grpokit.data.prompt_shape import prompt_fault


class DatasetRows(Protocol):
    """A `datasets.Dataset`, or any sequence of dicts."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Mapping[str, Any]: ...


def check_dataset(dataset: DatasetRows, name: str, *, needs_prompt: bool = True) -> None:
    """Raise unless the dataset has rows and each row has a well-formed prompt. This needs no model."""
    if isinstance(dataset, Mapping):
        raise TypeError(f"{name} is a mapping with the keys {list(dataset)}. Pass one split, or a list of rows.")
    if isinstance(dataset, str) or not hasattr(dataset, "__len__"):
        raise TypeError(
            f"{name} is a {type(dataset).__name__}. Pass a datasets.Dataset, a streaming one or a list of dicts."
        )
    if len(dataset) == 0:
        raise ValueError(f"{name} has no rows. Pass at least one row with a 'prompt'.")
    first = row_at(dataset, 0, name)
    if not isinstance(first, Mapping):
        raise TypeError(f"A row of {name} is a {type(first).__name__}. Make each a dict such as {{'prompt': '...'}}.")
    if needs_prompt and "prompt" not in first:
        raise ValueError(f"{name} has no 'prompt' column. Rename the one that holds the prompts, among {list(first)}.")
    for index, content in enumerate(prompt_contents(dataset, name)):
        if fault := size_or_text_fault({"prompt": content}):
            raise ValueError(f"In the prompt of row {index} of {name} (counted from 0), {fault}")
        if content is None and not needs_prompt:
            continue
        if fault := prompt_fault(content):
            raise ValueError(f"The prompt in row {index} of {name} (counted from 0) {fault}. Fix or remove that row.")


def prompt_contents(dataset: Any, name: str = "the dataset") -> Iterator[Any]:
    clean = row_cleaner(dataset)
    prompts = dataset.features.get("prompt") if isinstance(dataset, Dataset) else None
    if prompts is not None and dataset.format["type"] is None and not require_decoding(prompts):
        for batch in dataset.select_columns("prompt").iter(batch_size=4096):
            yield from (clean({"prompt": content})["prompt"] for content in batch["prompt"])
    else:
        yield from (clean(row_at(dataset, index, name)).get("prompt") for index in range(len(dataset)))


def row_at(dataset: DatasetRows, index: int, name: str) -> Mapping[str, Any]:
    """`datasets` opens a row's images as it reads the row."""
    try:
        return dataset[index]
    except (OSError, DecompressionBombError) as error:
        raise ValueError(
            f"Row {index} of {name} (counted from 0) cannot be read: {error}. Fix or remove it."
        ) from error


def is_plain(dataset: object) -> bool:
    """Whether reading a row runs no code of the user's, so that any thread may do it at any time."""
    if isinstance(dataset, Dataset):
        return dataset.format["type"] != "custom"
    return type(dataset) in (list, tuple, Table)


def has_image_column(dataset: DatasetRows) -> bool:
    if isinstance(dataset, Table):
        return any(name in dataset.columns for name in IMAGE_COLUMNS)
    rows = dataset if isinstance(dataset, list | tuple) else [dataset[0]]
    return any(name in row for row in rows for name in IMAGE_COLUMNS)


def rows_with_images(dataset: DatasetRows) -> Sequence[int]:
    """Those that may have any."""
    if has_image_column(dataset):
        return range(len(dataset))
    return [index for index, content in enumerate(prompt_contents(dataset)) if has_media(content)]
