"""The recorded routes of a rollout that later steps still train on."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from grpokit.records import Row
from grpokit_generation import Routes

FILE_NAME = "grpokit_routes.safetensors"


def save_routes(folder: Path, rows: Sequence[Row]) -> bool:
    """Whether any row has routes. Rows that share a prompt's routes store them once."""
    arrays: dict[str, np.ndarray] = {}
    firsts: dict[int, int] = {}
    owners = np.full(len(rows), -1)  # the row that stores each one's prompt
    for i, row in enumerate(rows):
        if routes := row.completion.routes:
            owners[i] = firsts.setdefault(id(routes.prompt), i)
            arrays |= {f"prompt.{owners[i]}": routes.prompt, f"completion.{i}": routes.completion}
    if arrays:
        save_file(arrays | {"owners": owners}, folder / FILE_NAME)
    return bool(arrays)


def with_routes(folder: Path, rows: Sequence[Row]) -> list[Row]:
    path, routed = folder / FILE_NAME, list(rows)
    try:
        arrays = load_file(path)
        for i, (row, owner) in enumerate(zip(rows, arrays["owners"], strict=True)):
            if owner >= 0:
                routes = Routes(arrays[f"prompt.{owner}"], arrays[f"completion.{i}"])
                routed[i] = replace(row, completion=replace(row.completion, routes=routes))
    except (OSError, SafetensorError, KeyError, ValueError) as error:
        raise ValueError(f"{path} is missing or damaged ({error!r}). Resume from an earlier checkpoint.") from error
    return routed
