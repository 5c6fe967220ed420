"""Data parallelism: each rank holds the whole model, and the gradients are summed once a step."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
import torch.distributed as dist
from torch import Tensor, nn

from grpokit.distributed.ranks import Ranks

Backward = Callable[[Tensor], None]

_BUCKET = 2**27  # bytes


class Replicas:
    """A whole model on each rank.

    This is not torch's DDP wrapper, which all-reduces during the last backward pass: that pass could not run again on
    one rank after it ran out of memory, and a rank with nothing to compute would have to make up a pass.
    """

    sharded = False

    def __init__(self, model: nn.Module, ranks: Ranks) -> None:
        self._model = model
        self._ranks = ranks

    def gathered(self, *, write_back: bool = False) -> AbstractContextManager[None]:
        """In this block the model is a plain one, which a rank can run on its own without gradients."""
        return nullcontext()

    @contextmanager
    def training(self, passes: int, backward: Backward, with_images: bool) -> Iterator[tuple[int, Backward]]:
        """Around this rank's passes. Yields how many dummy passes the rank must add, and the backward function."""
        yield 0, backward

    def with_gradient(self) -> list[bool]:
        return [parameter.grad is not None for parameter in self._model.parameters()]

    def reduce(self, with_gradient: Sequence[Sequence[bool]]) -> None:
        """All-reduce the gradients, given which each rank has. A gradient that no rank has stays None."""
        if self._ranks.group is None:
            return
        gradients = []
        with self._ranks.lockstep():
            for parameter, *held in zip(self._model.parameters(), *with_gradient, strict=True):
                if not any(held):
                    continue
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
                gradients.append(parameter.grad)
            _in_buckets(gradients, dist.all_reduce)


def start_alike(model: nn.Module, ranks: Ranks) -> None:
    """Broadcast the first rank's weights. A new adapter, for example, may have been drawn from another seed."""
    if ranks.group is None:
        return
    tensors = [tensor.data for tensor in (*model.parameters(), *model.buffers())]
    shapes = ranks.all_gather([(tuple(tensor.shape), tensor.dtype) for tensor in tensors])
    if odd := [rank for rank, theirs in enumerate(shapes) if theirs != shapes[0]]:
        raise ValueError(f"Ranks 0 and {odd[0]} have different models. Build the same one, in the same dtype, on each.")
    with ranks.lockstep():
        _in_buckets(tensors, lambda values: dist.broadcast(values, 0))


def _in_buckets(tensors: Sequence[Tensor], collective: Callable[[Tensor], object]) -> None:
    """Apply an in-place collective, with small tensors joined."""
    for bucket in _buckets(tensors):
        if len(bucket) == 1 and bucket[0].is_contiguous():
            collective(bucket[0])
            continue
        joined = torch.cat([tensor.flatten() for tensor in bucket])
        collective(joined)
        parts = joined.split([tensor.numel() for tensor in bucket])
        torch._foreach_copy_(bucket, [part.view(tensor.shape) for part, tensor in zip(parts, bucket, strict=True)])


def _buckets(tensors: Sequence[Tensor]) -> list[list[Tensor]]:
    """Each bucket has one dtype."""
    buckets: list[list[Tensor]] = []
    size = 0
    for tensor in sorted(tensors, key=lambda tensor: str(tensor.dtype)):
        if not buckets or tensor.dtype != buckets[-1][0].dtype or size + tensor.nbytes >= _BUCKET:
            buckets.append([])
            size = 0
        buckets[-1].append(tensor)
        size += tensor.nbytes
    return buckets
