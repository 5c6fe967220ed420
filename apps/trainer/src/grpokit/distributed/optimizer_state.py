"""An optimizer's state in one safetensors file per rank, which any number of ranks can read."""

import json
import warnings
from pathlib import Path
from typing import Any, TypedDict

import torch
from torch import Tensor
from torch.optim.optimizer import StateDict

from grpokit.distributed.ranks import Ranks
from grpokit.distributed.tensors import is_sharded, split_like

FOLDER = "optimizer_shards"
_SCALARS = "scalars.json"


class _Scalar(TypedDict):
    """A tensor with no dimensions, as JSON holds it."""

    scalar: float
    dtype: str


def exists(checkpoint: Path) -> bool:
    return (checkpoint / "optimizer.pt").is_file() or (checkpoint / FOLDER).is_dir()


def save_shards(optimizer: Any, checkpoint: Path, ranks: Ranks) -> None:
    import torch.distributed.checkpoint as dcp

    saved = optimizer.state_dict()
    folder = checkpoint / FOLDER
    entries = {f"{index}.{name}": value for index, state in saved["state"].items() for name, value in state.items()}
    tensors = {key: value for key, value in entries.items() if torch.is_tensor(value) and value.ndim}
    scalars = {key: value for key, value in entries.items() if key not in tensors}
    text = json.dumps({"param_groups": saved["param_groups"], "state": scalars}, default=_describe)
    ranks.barrier()
    try:
        # The default writer's index is a pickle, which would run code on loading.
        writer = dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True)
        dcp.save(tensors, storage_writer=writer, process_group=ranks.group)
    except dcp.CheckpointException as error:
        raise OSError("; ".join(f"rank {rank}: {cause}" for rank, (cause, _) in error.failures.items())) from None
    if ranks.is_main:
        (folder / _SCALARS).write_text(text)


def load(optimizer: Any, checkpoint: Path) -> None:
    """From shards or from one file, into an optimizer of sharded or of whole weights."""
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    if (checkpoint / FOLDER).is_dir():
        optimizer.load_state_dict(_read_shards(checkpoint, weights))
    else:
        optimizer.load_state_dict(_read_whole(checkpoint, weights))


def _read_whole(checkpoint: Path, weights: list[Tensor]) -> StateDict:
    saved = torch.load(checkpoint / "optimizer.pt", "cpu", weights_only=True, mmap=True)
    for index, state in saved["state"].items():
        for name, value in state.items():
            if torch.is_tensor(value):
                if value.shape == weights[index].shape:
                    value = split_like(value, weights[index])
                state[name] = value.clone()
    return saved


def _read_shards(checkpoint: Path, weights: list[Tensor]) -> StateDict:
    import torch.distributed.checkpoint as dcp

    saved = json.loads((checkpoint / FOLDER / _SCALARS).read_text(), object_hook=_rebuild)
    reader = dcp.HuggingFaceStorageReader(str(checkpoint / FOLDER))
    stored: dict[str, Any] = reader.read_metadata().state_dict_metadata
    tensors = {}
    for key, entry in stored.items():
        weight = weights[int(key.partition(".")[0])]
        if is_sharded(weight) and entry.size == weight.shape:
            tensors[key] = torch.empty_like(weight, dtype=entry.properties.dtype)
        else:
            tensors[key] = torch.empty(entry.size, dtype=entry.properties.dtype)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is")  # Each rank reads its own shard, and needs no other.
        dcp.load(tensors, storage_reader=reader, no_dist=True)
    state: dict[int, dict[str, object]] = {}
    for key, value in (saved["state"] | tensors).items():
        index, _, name = key.partition(".")
        state.setdefault(int(index), {})[name] = value
    return saved | {"state": state}


def _describe(scalar: Tensor) -> _Scalar:
    return {"scalar": scalar.item(), "dtype": str(scalar.dtype).removeprefix("torch.")}


def _rebuild(entry: dict[str, Any]) -> object:
    if entry.keys() == _Scalar.__required_keys__:
        return torch.tensor(entry["scalar"], dtype=getattr(torch, entry["dtype"]))
    return entry
