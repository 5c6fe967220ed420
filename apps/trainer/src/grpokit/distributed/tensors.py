"""Treat plain and sharded tensors alike."""

from typing import Any

from torch import Tensor


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def local(tensor: Any) -> Tensor:
    """This rank's part, as a view."""
    return tensor.detach().to_local() if is_sharded(tensor) else tensor.detach()


def whole(tensor: Any) -> Tensor:
    """All of it. Every rank must ask."""
    return tensor.detach().full_tensor() if is_sharded(tensor) else tensor.detach()


def split_like(values: Tensor, model: Any) -> Tensor:
    """Whole values that every rank has, laid out as `model` is."""
    if not is_sharded(model):
        return values
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(values, model.device_mesh, model.placements, src_data_rank=None)
