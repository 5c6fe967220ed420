"""The processed images of a rollout that later steps still train on."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from grpokit.records import Row
from grpokit_models import Images

FILE_NAME = "grpokit_images.safetensors"
_IDS = "token_ids"


def save_images(folder: Path, rows: Sequence[Row]) -> bool:
    """Whether any row has images. Each is stored once, under its digest."""
    tensors = {
        f"{images.digest}.{name}": tensor.clone()
        for images in {images for row in rows for _, images in row.images}
        for name, tensor in {**images.tensors, _IDS: torch.tensor(images.token_ids)}.items()
    }
    if tensors:
        places = [[(start, images.digest) for start, images in row.images] for row in rows]
        save_file(tensors, folder / FILE_NAME, {"rows": json.dumps(places)})
    return bool(tensors)


def with_images(folder: Path, rows: Sequence[Row]) -> list[Row]:
    path = folder / FILE_NAME
    stored: dict[str, dict[str, torch.Tensor]] = {}
    try:
        with safe_open(path, "pt") as file:
            places = json.loads(file.metadata()["rows"])
            for key in list(file.keys()):
                digest, _, name = key.partition(".")
                stored.setdefault(digest, {})[name] = file.get_tensor(key).clone()  # The checkpoint may be rotated out.
        found = {digest: Images(tuple(own.pop(_IDS).tolist()), own, digest) for digest, own in stored.items()}
        pairs = zip(rows, places, strict=True)
        return [replace(row, images=tuple((start, found[digest]) for start, digest in own)) for row, own in pairs]
    except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is missing or damaged ({error!r}). Resume from an earlier checkpoint.") from error
