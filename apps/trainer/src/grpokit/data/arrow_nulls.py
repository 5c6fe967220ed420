"""Arrow gives each dict of a column the keys of all the others, as nulls, which a chat template would print.

Only prompts lose them. In other columns a reward function may look up any key of the column's schema, as under TRL.
"""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import pyarrow

from grpokit.data.prompt_shape import without_nulls, without_saved_nulls

Row = Mapping[str, Any]


def without_added_nulls(value: object, kind: pyarrow.DataType) -> object:
    """Only a struct adds nulls. JSON and maps keep theirs."""
    if isinstance(value, dict) and pyarrow.types.is_struct(kind):
        kinds = {field.name: field.type for field in kind}
        return {key: without_added_nulls(item, kinds.get(key, kind)) for key, item in value.items() if item is not None}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [without_added_nulls(item, kind.value_type) for item in value]
    return value


def row_cleaner(dataset: object, column: str = "prompt") -> Callable[[Row], dict[str, Any]]:
    """Copies a row of the dataset, without Arrow's nulls in the column of prompts."""
    clean = _prompt_cleaner(dataset, column)
    return lambda row: {name: clean(value) if name == column else value for name, value in row.items()}


def _prompt_cleaner(dataset: object, column: str) -> Callable[[object], object]:
    datasets = sys.modules.get("datasets")  # Without the import there can be no such dataset.
    if datasets is None or not isinstance(dataset, datasets.Dataset | datasets.IterableDataset):
        return without_saved_nulls
    if column not in (dataset.features or {}):  # A transform makes the column, or a stream forgot its type in `map`.
        return without_nulls
    kind = datasets.Features({column: dataset.features[column]}).type[column].type
    return lambda prompt: without_saved_nulls(without_added_nulls(prompt, kind))
