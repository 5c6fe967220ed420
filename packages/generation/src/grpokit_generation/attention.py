"""A step's attention over the paged cache, in plain torch.

Shapes: T tokens in the step, R rows, W the widest row, N prompts, H query heads, K key heads, D head_dim.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from grpokit_generation.cache import Cache, Pool
from grpokit_generation.pages import PAGE
from grpokit_generation.rows import Field, RowTable
from grpokit_generation.steps import Step


class AttentionLayer(NamedTuple):
    """What one layer asks of attention."""

    number: int
    scale: float
    window: int | None  # A query sees this many keys, its own included.
    softcap: float | None
    sinks: Tensor | None = None  # [H]: one more score in each head's softmax, which has no value.


def attention_weights(scores: Tensor, hidden: Tensor, layer: AttentionLayer, heads: tuple[int, ...]) -> Tensor:
    """`heads` is the shape in which the query heads broadcast with the scores."""
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32)) * layer.scale
    if layer.softcap:
        scores = torch.tanh(scores / layer.softcap) * layer.softcap
    scores = scores.masked_fill(hidden, -math.inf)
    if layer.sinks is None:
        return scores.softmax(-1)
    return scores.softmax(-1) * (scores.logsumexp(-1, keepdim=True) - layer.sinks.view(heads)).sigmoid()


class _Reads(NamedTuple):
    """Places among a layer's vectors, [2, K, ...], and which of them each query must not see, [R, W, keys]."""

    new: Tensor
    shared: Tensor
    own: Tensor
    hidden: Tensor
    distances: Tensor


class StepAttention:
    """Stores each token's key and value, and attends to its row up to it.

    The twin of `kernels.attention.StepAttention`. Neighbouring rows of one prompt read its keys together.
    """

    def __init__(self, cache: Cache, table: RowTable, step: Step) -> None:
        self._cache = cache
        self._live = (step.widths > 0).nonzero()[:, 0]
        if not len(self._live):
            return
        self._slots, offsets, widths, self._numbers = torch.stack(step[:4]).index_select(1, self._live)
        self._shared = table[Field.SHARED][self._slots].long()
        self._own_columns = (self._shared + PAGE - 1) // PAGE
        firsts = offsets == 0
        self._by_row = _Grid(widths[firsts])
        groups = table[Field.GROUP][self._slots[firsts]]
        self._by_prompt = _Grid(groups.unique_consecutive(return_counts=True)[1])
        self._reads = {pool: self._plan(pool) for pool in cache.key_pools}

    def _plan(self, pool: Pool) -> _Reads:
        """Keys are numbered like own tokens, so the shared ones count down from -1."""
        rows, prompts = self._by_row.firsts, self._by_row.firsts[self._by_prompt.firsts]
        queries = self._numbers[self._by_row.padded]
        window = pool.shape.window or math.inf
        shared = torch.arange(-min(int(self._shared.max()), window), 0, device=rows.device)
        span = min(int(queries.max()) + 1, window + queries.shape[1] - 1)
        own = queries[:, -1:] - torch.arange(span, device=rows.device)
        has_shared = shared >= -self._shared[:, None]
        has_own = (own >= 0) & (own > queries[:, :1] - window)
        new = self._places(pool, slice(None), self._numbers[:, None])
        # What a row lacks reads a written place: others may hold NaN, which a weight of zero does not remove.
        written = new[:, :, :1]
        in_prompt = has_shared[prompts]
        shared_places = self._places(pool, prompts, shared * in_prompt).where(in_prompt, written)
        own_places = self._places(pool, rows, own * has_own).where(has_own, written)
        distances = queries[:, :, None] - torch.cat([shared.expand(len(rows), -1), own], 1)[:, None]
        hidden = (distances < 0) | ~torch.cat([has_shared[rows], has_own], 1)[:, None]
        return _Reads(new, shared_places, own_places, hidden, distances)

    def _places(self, pool: Pool, tokens: Tensor | slice, numbers: Tensor) -> Tensor:
        """Of keys with these numbers, in the rows of these tokens."""
        columns = numbers // PAGE + self._own_columns[tokens, None]
        return pool.places(pool.table[self._slots[tokens, None], columns], numbers)

    def _per_prompt(self, left: Tensor, right: Tensor) -> Tensor:
        """[K, R, a, b] times each row's prompt's matrix in [K, N, b, c]."""
        result = self._by_prompt.spread(left).flatten(2, 3) @ right
        return self._by_prompt.gather(result.unflatten(2, (-1, left.shape[2])))

    def __call__(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """[T, H or K, 1, D] -> [T, 1, H, D]"""
        dtype, kv_heads = self._cache.dtype, key.shape[1]
        output = query.new_zeros(query.transpose(1, 2).shape, dtype=dtype)
        if not len(self._live):
            return output
        reads, vectors = self._reads[self._cache.pool_of[layer.number]], self._cache.vectors(layer.number)
        if not self._cache.borrows(layer.number):
            new = torch.cat([key, value], 1).index_select(0, self._live).transpose(0, 1)
            vectors.index_copy_(0, reads.new.flatten(), new.flatten(0, 2).to(dtype))
        shared_key, shared_value = _read(vectors, reads.shared)
        own_key, own_value = _read(vectors, reads.own)

        # Trained keys can be large enough that their scores overflow float16 and lose their differences in bfloat16.
        wide = torch.promote_types(dtype, torch.float32)
        live = query.index_select(0, self._live).to(dtype).to(wide)
        by_head = live.reshape(len(live), kv_heads, -1, live.shape[-1]).transpose(0, 1)
        queries = self._by_row.spread(by_head)  # [K, R, W, H / K, D]
        lines, flat = queries.shape[2:4], queries.flatten(2, 3)
        with torch.autocast(query.device.type, enabled=False):
            scores = torch.cat([self._per_prompt(flat, shared_key.to(wide).mT), flat @ own_key.to(wide).mT], -1)
        hidden = reads.hidden | (reads.distances >= layer.window) if layer.window else reads.hidden
        weights = attention_weights(scores.unflatten(2, lines), hidden[:, :, None], layer, (kv_heads, 1, 1, -1, 1))
        on_shared, on_own = weights.to(dtype).flatten(2, 3).split([shared_key.shape[2], own_key.shape[2]], -1)
        mixed = self._per_prompt(on_shared, shared_value) + on_own @ own_value
        output[self._live, 0] = self._by_row.gather(mixed.unflatten(2, lines)).transpose(0, 1).flatten(1, 2)
        return output


def _read(vectors: Tensor, places: Tensor) -> Tensor:
    return vectors.index_select(0, places.flatten()).view(*places.shape, vectors.shape[1])


class _Grid:
    """Runs of neighbours along dimension 1, as lines of equal length. A short run repeats its last member."""

    def __init__(self, sizes: Tensor) -> None:
        lengths = sizes.tolist()
        self.firsts = sizes.cumsum(0) - sizes
        self._ragged = min(lengths) < max(lengths)
        columns = torch.arange(max(lengths), device=sizes.device)
        self.padded = self.firsts[:, None] + columns
        if self._ragged:
            self.padded = self.padded.minimum((self.firsts + sizes - 1)[:, None])
            self._real = (columns < sizes[:, None]).flatten().nonzero()[:, 0]

    def spread(self, tensor: Tensor) -> Tensor:
        members = tensor.index_select(1, self.padded.flatten()) if self._ragged else tensor
        return members.unflatten(1, self.padded.shape)

    def gather(self, tensor: Tensor) -> Tensor:
        members = tensor.flatten(1, 2)
        return members.index_select(1, self._real) if self._ragged else members
