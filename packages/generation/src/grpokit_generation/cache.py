"""The memory for keys and values, which exists only during a rollout."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from grpokit_generation.rows import upload

_HOST_BUDGET = 4 * 2**30
# The rest is for prefill activations, logits and the graphs' own pool.
_SHARE_OF_FREE_MEMORY = 0.6


class CacheShape(NamedTuple):
    layers: int
    kv_heads: int
    head_dim: int

    @classmethod
    def of(cls, config: Any) -> "CacheShape":
        """From the config of a model whose layers are alike, or from that of one layer."""
        heads = _size(config, "num_attention_heads") or 1
        head_dim = _size(config, "head_dim") or _size(config, "hidden_size") // heads or 1
        kv_heads = _size(config, "num_key_value_heads") or heads
        return cls(_size(config, "num_hidden_layers") or 1, kv_heads, head_dim)


def _size(config: Any, name: str) -> int:
    """The largest if the config lists several, and 0 if it has no such number."""
    try:
        value = getattr(config, name)
        return int(max(value) if isinstance(value, list | tuple) else value)
    except Exception:  # Some configs raise from a property for what does not apply to them.
        return 0


def bytes_per_token(config: Any, dtype: torch.dtype) -> int:
    """Exact for the models that the engine serves, and an estimate for the others."""
    if getattr(config, "is_heterogeneous", False):
        shapes = [CacheShape.of(layer) for layer in config.per_layer_config]
    else:
        shape = CacheShape.of(config)
        shapes = [shape] * shape.layers
    # The last layers may borrow the keys and values of earlier ones.
    owners = max(1, len(shapes) - _size(config, "num_kv_shared_layers"))
    return sum(2 * shape.kv_heads * shape.head_dim for shape in shapes[:owners]) * dtype.itemsize


class Cache:
    """One slot a token. Kernels find the memory through `header`, so a graph outlives any one allocation."""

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
