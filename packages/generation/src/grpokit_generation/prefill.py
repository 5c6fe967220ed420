"""Attention within prompts, in plain torch, which also stores their keys and values.

Shapes: T packed tokens, N prompts, L the longest prompt, H query heads, K key heads, D head_dim.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from grpokit_generation.attention import AttentionLayer, attention_weights
from grpokit_generation.cache import Cache, Pool
from grpokit_generation.pages import PAGE
from grpokit_generation.transfers import upload

# cuDNN is left out because it builds a new plan for every prompt length.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_QUERY_BLOCK = 256


def _causal_attention(query: Tensor, key: Tensor, value: Tensor, layer: AttentionLayer) -> Tensor:
    """All are [N, H or K, L, D]. Padding is on the right, where causality hides it."""
    length = query.shape[2]
    window = min(layer.window or length, length)
    plain = window == length and not layer.softcap
    with sdpa_kernel(_BACKENDS):
        # Without FlashAttention, SDPA's own grouping of heads would go to the kernel with quadratic memory.
        if plain and query.is_cuda and can_use_flash_attention(SDPAParams(query, key, value, None, 0.0, True, True)):
            return scaled_dot_product_attention(query, key, value, is_causal=True, scale=layer.scale, enable_gqa=True)
        key, value = (tensor.repeat_interleave(query.shape[1] // tensor.shape[1], 1) for tensor in (key, value))
        if plain:
            return scaled_dot_product_attention(query, key, value, is_causal=True, scale=layer.scale)
        positions = torch.arange(length, device=query.device)
        blocks = []
        for start in range(0, length, _QUERY_BLOCK):
            queries, keys = slice(start, start + _QUERY_BLOCK), slice(max(0, start - window + 1), start + _QUERY_BLOCK)
            distance = positions[queries, None] - positions[keys]
            hidden = (distance < 0) | (distance >= window)
            q, k, v = query[:, :, queries], key[:, :, keys], value[:, :, keys]
            if layer.softcap:
                blocks.append(attention_weights(q @ k.mT, hidden, layer).to(v.dtype) @ v)
            else:
                blocks.append(scaled_dot_product_attention(q, k, v, attn_mask=~hidden, scale=layer.scale))
        return torch.cat(blocks, dim=2)


class _Stored(NamedTuple):
    tokens: Tensor | None  # those that a pool keeps, or None for all
    places: Tensor  # [2 * K * kept]


def _stored(pool: Pool, lengths: Sequence[int], pages: Sequence[Sequence[int]], device: torch.device) -> _Stored:
    """Each prompt's last tokens fill its pages up to their end."""
    columns = []
    for length, end, held in zip(lengths, np.cumsum(lengths), pages, strict=True):
        back = np.arange(-min(length, PAGE * len(held)), 0)
        columns.append(np.stack([end + back, np.array(held)[back // PAGE], back % PAGE]))
    tokens, page_of, indices = upload(np.concatenate(columns, 1), device)
    return _Stored(tokens if len(tokens) < sum(lengths) else None, pool.places(page_of, indices).flatten())


class PrefillAttention:
    """For prompts packed end to end. `pages` holds each one's pages in each pool."""

    def __init__(self, cache: Cache, lengths: Sequence[int], pages: Sequence[Sequence[Sequence[int]]]) -> None:
        self._cache = cache
        self._grid = len(lengths), max(lengths)
        self._ragged = min(lengths) < max(lengths)
        sizes = np.array(lengths)
        first = sizes.cumsum() - sizes
        owner = np.repeat(np.arange(len(sizes)), sizes)
        positions = np.arange(len(owner)) - first[owner]
        self.positions, self._unpad = upload(np.stack([positions, owner * sizes.max() + positions]), cache.device)
        padded = first[:, None] + np.minimum(np.arange(sizes.max()), sizes[:, None] - 1)
        self._pad = upload(padded.flatten(), cache.device)
        by_pool = zip(cache.pools, zip(*pages, strict=True), strict=True)
        self._stored = {
            pool: _stored(pool, lengths, held, cache.device) for pool, held in by_pool if isinstance(pool, Pool)
        }

    def _batched(self, packed: Tensor) -> Tensor:
        tokens = packed.transpose(0, 1)
        padded = tokens.index_select(0, self._pad) if self._ragged else tokens
        return padded.unflatten(0, self._grid).transpose(1, 2)

    def __call__(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """[1, H or K, T, D] -> [1, T, H, D]"""
        query, key, value = (tensor[0].to(self._cache.dtype) for tensor in (query, key, value))
        tokens, places = self._stored[self._cache.pool_of[layer.number]]
        both = torch.cat([key, value])
        kept = both if tokens is None else both.index_select(1, tokens)
        self._cache.vectors(layer.number).index_copy_(0, places, kept.flatten(0, 1))
        query, key, value = map(self._batched, (query, key, value))
        output = _causal_attention(query, key, value, layer).transpose(1, 2).flatten(0, 1)
        return (output.index_select(0, self._unpad) if self._ragged else output)[None]
