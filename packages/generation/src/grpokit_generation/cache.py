"""The memory for keys and values, which exists only during a rollout."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from grpokit_generation.rows import upload
from grpokit_models import Attention, ModelSpec

_HOST_BUDGET = 4 * 2**30
# The rest is for prefill activations, logits and the graphs' own pool.
_SHARE_OF_FREE_MEMORY = 0.6


class CacheShape(NamedTuple):
    layers: int
    kv_heads: int
    head_dim: int

    @classmethod
    def of(cls, spec: ModelSpec) -> "CacheShape":
        """For a model whose layers are all attention of one shape."""
        attention = spec.layers[0].mixer
        assert isinstance(attention, Attention)
        return cls(len(spec.layers), attention.kv_heads, attention.head_dim)


class Cache:
    """One cache slot a token. Kernels find the memory through `header`, so a graph outlives any one allocation."""

    def __init__(self, shape: CacheShape, dtype: torch.dtype, device: torch.device) -> None:
        self.shape = shape
        self.dtype = dtype
        self.header = torch.zeros(2, dtype=torch.int64, device=device)  # The address and the number of slots.
        self.data = self._empty(0)  # [layer, key or value, kv head, slot, head_dim]
        self.has_had_long_rows = False  # It never goes back, because graphs are captured again when it changes.

    def _empty(self, slots: int) -> Tensor:
        layers, kv_heads, head_dim = self.shape
        return torch.empty(layers, 2, kv_heads, slots, head_dim, dtype=self.dtype, device=self.header.device)

    @contextmanager
    def allocated(self, slots: int) -> Iterator[None]:
        try:
            self.data = self._empty(slots)
            self.header.copy_(upload([self.data.data_ptr(), slots], self.header.device))
            yield
        finally:
            self.data = self._empty(0)


def default_budget(device: torch.device) -> int:
    """The bytes that the cache may take when the caller names no cap."""
    if device.type != "cuda":
        return _HOST_BUDGET
    free, total = torch.cuda.mem_get_info(device)
    allowed = total * torch.cuda.get_per_process_memory_fraction(device)
    reachable = min(free + torch.cuda.memory_reserved(device), allowed)
    return max(0, int(_SHARE_OF_FREE_MEMORY * (reachable - torch.cuda.memory_allocated(device))))
