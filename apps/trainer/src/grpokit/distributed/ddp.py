"""Data parallelism: each rank holds the whole model, and the gradients are summed once a step."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import groupby

import torch
import torch.distributed as dist
from torch import Tensor, nn

from grpokit.distributed.ranks import Ranks

Backward = Callable[[Tensor], None]

_BUCKET = 2**27  # bytes


class Replicas:
    """Not torch's wrapper, which reduces during the last backward pass: that pass could not run again on one rank after
    it ran out of memory, and a rank with nothing to compute would have to make up a pass.
    """

    sharded = False

    def __init__(self, model: nn.Module, ranks: Ranks) -> None:
        self._model, self._ranks = model, ranks

    def gathered(self, *, write_back: bool = False) -> AbstractContextManager[None]:
        """In this block the model is a plain one, which a rank can run on its own without gradients."""
        return nullcontext()

    @contextmanager
    def training(self, passes: int, backward: Backward) -> Iterator[tuple[int, Backward]]:
        """Around this rank's passes. Gives the number of idle passes that it must add, and the backward function."""
        yield 0, backward

    def with_gradient(self) -> list[bool]:
        return [parameter.grad is not None for parameter in self._model.parameters()]

    def reduce(self, with_gradient: Sequence[Sequence[bool]]) -> None:
        """Sum the gradients, given which ones each rank has. One that none has stays missing, as in one process."""
        if self._ranks.group is None:
            return
        gradients = []
        with self._ranks.lockstep():
            for parameter, *held in zip(self._model.parameters(), *with_gradient, strict=True):
                if any(held):
                    parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                    gradients.append(parameter.grad)
            _in_buckets(gradients, dist.all_reduce)


def start_alike(model: nn.Module, ranks: Ranks) -> None:
    """Give every rank the first one's weights. A new adapter, for one, may have been drawn from another seed."""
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
    for _, alike in groupby(sorted(tensors, key=lambda tensor: str(tensor.dtype)), key=lambda tensor: tensor.dtype):
        buckets: list[list[Tensor]] = []
        size = _BUCKET
        for tensor in alike:
            if size + tensor.nbytes >= _BUCKET:
                buckets.append([])
                size = 0
            buckets[-1].append(tensor)
            size += tensor.nbytes
        for bucket in buckets:
            if len(bucket) == 1 and bucket[0].is_contiguous():
                collective(bucket[0])
                continue
            collective(joined := torch.cat([tensor.flatten() for tensor in bucket]))
            parts = joined.split([tensor.numel() for tensor in bucket])
            torch._foreach_copy_(bucket, [part.view(tensor.shape) for part, tensor in zip(parts, bucket, strict=True)])
