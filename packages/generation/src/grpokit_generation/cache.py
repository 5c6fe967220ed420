"""Each layer's keys and values or its recurrent state, in pages that exist only during a rollout."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from grpokit_generation.pages import PAGE, PoolShape
from grpokit_generation.rows import SLOTS
from grpokit_generation.transfers import upload
from grpokit_models import Attention, DeltaRule, ModelSpec, Recurrent

GIB = 2**30
_HOST_BUDGET = 4 * GIB
_TABLE_COLUMNS = 1024  # Graphs are captured again when a row needs more pages.


class Pool:
    """Attention layers of one shape and one window. They use the same pages, each in memory of its own."""

    def __init__(self, attention: Attention, layers: list[int], dtype: torch.dtype, device: torch.device) -> None:
        self.kv_heads = attention.kv_heads
        self.head_dim = attention.head_dim
        self.layers = layers
        self.dtype = dtype
        self.page_shape = self.kv_heads, 2, PAGE, self.head_dim  # The 2 are keys and values.
        self.shape = PoolShape(attention.window, len(layers) * 2 * self.kv_heads * self.head_dim * dtype.itemsize)
        self.table = torch.zeros(SLOTS, _TABLE_COLUMNS, dtype=torch.int32, device=device)  # [slot, column] -> page
        self._planes = PAGE * torch.arange(2 * self.kv_heads, device=device).view(-1, 2).T.contiguous()

    def places(self, pages: Tensor, indices: Tensor) -> Tensor:
        """Where tokens lie among a layer's vectors, from their pages and their indices in the row: [2, K, ...]."""
        starts = pages.long() * (2 * self.kv_heads * PAGE) + indices % PAGE
        return self._planes.view(2, -1, *[1] * pages.ndim) + starts


class StatePool:
    """Recurrent layers of one shape. A page holds the convolution's last inputs, and then each head's matrix."""

    def __init__(self, mixer: Recurrent, layers: list[int], dtype: torch.dtype, device: torch.device) -> None:
        conv = mixer.conv if isinstance(mixer, DeltaRule) else mixer
        self.layers = layers
        self.dtype = torch.promote_types(dtype, torch.float32)
        self.window_shape = conv.width - 1, conv.channels
        self.matrix_shape = (
            (mixer.value_heads, mixer.key_dim, mixer.value_dim) if isinstance(mixer, DeltaRule) else (0,)
        )
        self.matrix_start = math.prod(self.window_shape)
        self.page_shape = (max(1, self.matrix_start + math.prod(self.matrix_shape)),)
        self.shape = PoolShape(None, 0, len(layers) * self.page_shape[0] * self.dtype.itemsize)
        self.table = torch.zeros(SLOTS, 2, dtype=torch.int32, device=device)  # The prompt's page, and the row's own.


class Cache:
    """Kernels find the memory through `addresses`, so a graph outlives any one allocation."""

    def __init__(self, spec: ModelSpec, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype = dtype
        self.device = device
        kinds: dict[Attention | Recurrent, list[int]] = {}
        self._lenders: dict[int, int] = {}  # A layer that borrows keys has no memory of its own.
        for number, layer in enumerate(spec.layers):
            mixer = layer.mixer
            assert isinstance(mixer, Attention | Recurrent)
            if not isinstance(mixer, Attention):
                kinds.setdefault(mixer, []).append(number)
            elif mixer.keys_from is None:
                kinds.setdefault(replace(mixer, softcap=None), []).append(number)
            else:
                self._lenders[number] = mixer.keys_from
        self.pools = [
            Pool(kind, layers, dtype, device) if isinstance(kind, Attention) else StatePool(kind, layers, dtype, device)
            for kind, layers in kinds.items()
        ]
        self.key_pools = [pool for pool in self.pools if isinstance(pool, Pool)]
        self.pool_of = {number: pool for pool in self.key_pools for number in pool.layers}
        self.pool_of |= {number: self.pool_of[lender] for number, lender in self._lenders.items()}
        self.state_pools = {
            number: pool for pool in self.pools if isinstance(pool, StatePool) for number in pool.layers
        }
        self.addresses = torch.zeros(len(spec.layers), dtype=torch.int64, device=device)
        self.data = [self._empty(number, 0) for number in range(len(spec.layers))]

    def borrows(self, layer: int) -> bool:
        """Whether an earlier layer has stored the keys and values that it reads."""
        return layer in self._lenders

    def vectors(self, layer: int) -> Tensor:
        """A layer's keys and values as rows, which `Pool.places` counts."""
        return self._memory(layer).flatten(0, -2)

    def states(self, layer: int) -> tuple[Tensor, Tensor]:
        """A recurrent layer's windows and matrices, page by page."""
        pool, data = self.state_pools[layer], self.data[layer]
        matrices = data[:, pool.matrix_start :][:, : math.prod(pool.matrix_shape)]
        return data[:, : pool.matrix_start].unflatten(1, pool.window_shape), matrices.unflatten(1, pool.matrix_shape)

    def widen_tables(self, columns: int) -> tuple[int, ...]:
        """Let a row have this many pages of keys. Returns how many it can have."""
        for pool in self.key_pools:
            if columns > pool.table.shape[1]:
                pool.table = pool.table.new_zeros(SLOTS, 2 * columns)
        return tuple(pool.table.shape[1] for pool in self.key_pools)

    def grow(self, sizes: Sequence[int]) -> None:
        """Give each pool this many pages. One layer moves at a time, so that little is held twice."""
        grown = False
        for pool, size in zip(self.pools, sizes, strict=True):
            for number in pool.layers:
                if size > len(self.data[number]):
                    larger = self._empty(number, size)
                    larger[: len(self.data[number])] = self.data[number]
                    self.data[number] = larger
                    grown = True
        if grown:
            addresses = [self._memory(number).data_ptr() for number in range(len(self.data))]
            self.addresses.copy_(upload(addresses, self.device))

    def map_pages(self, entries: Sequence[Sequence[tuple[int, int, int]]]) -> None:
        """Write each pool's (slot, column, page) into its table."""
        for pool, triples in zip(self.pools, entries, strict=True):
            if triples:
                slots, columns, pages = upload(triples, self.device, torch.int32).T
                pool.table[slots, columns] = pages

    @contextmanager
    def in_use(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.data = [self._empty(number, 0) for number in range(len(self.data))]

    def _memory(self, layer: int) -> Tensor:
        return self.data[self._lenders.get(layer, layer)]

    def _empty(self, layer: int, pages: int) -> Tensor:
        pool = self.pool_of.get(layer) or self.state_pools[layer]
        return torch.empty(pages, *pool.page_shape, dtype=pool.dtype, device=self.device)


def free_bytes(device: torch.device) -> int | None:
    """What this process could still allocate on a GPU. A CPU may have swap."""
    if device.type != "cuda":
        return None
    free, total = torch.cuda.mem_get_info(device)
    allowed = total * torch.cuda.get_per_process_memory_fraction(device)
    reachable = min(free + torch.cuda.memory_reserved(device), allowed)
    return max(0, int(reachable - torch.cuda.memory_allocated(device)))


def default_budget(free: int | None) -> int:
    """The bytes that the cache may take when the caller names no cap. The rest is for activations and logits."""
    return _HOST_BUDGET if free is None else int(max(0.6 * free, 0.95 * free - 3 * GIB))
