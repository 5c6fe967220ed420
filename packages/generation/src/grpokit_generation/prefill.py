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
from grpokit_models import ImageBlocks

# cuDNN is left out because it builds a new plan for every prompt length.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_QUERY_BLOCK = 256


def _can_flash(query: Tensor, key: Tensor, value: Tensor) -> bool:
    return query.is_cuda and can_use_flash_attention(SDPAParams(query, key, value, None, 0.0, True, True))


def _flash(query: Tensor, key: Tensor, value: Tensor, starts: Tensor, longest: int, layer: AttentionLayer) -> Tensor:
    """All are [T, H or K, D]. SDPA does not pass on this kernel's window, or the log-sum-exp that sinks need."""
    # A bound of one query selects a decoding kernel, which lays its log-sum-exp out differently.
    geometry = starts, starts, max(longest, 2), longest
    left = -1 if layer.window is None else layer.window - 1
    output, lse, *_ = torch.ops.aten._flash_attention_forward.default(
        query, key, value, *geometry, 0.0, True, False, scale=layer.scale, window_size_left=left, window_size_right=0
    )
    return output if layer.sinks is None else output.mul_((lse.T - layer.sinks).sigmoid()[..., None])


def _causal_attention(query: Tensor, key: Tensor, value: Tensor, layer: AttentionLayer) -> Tensor:
    """All are [N, H or K, L, D]. Padding is on the right, where causality hides it."""
    length = query.shape[2]
    window = min(layer.window or length, length)
    beyond_sdpa = bool(layer.softcap) or layer.sinks is not None
    plain = window == length and not beyond_sdpa
    with sdpa_kernel(_BACKENDS):
        # Without FlashAttention, SDPA's own grouping of heads would go to the kernel with quadratic memory.
        if plain and _can_flash(query, key, value):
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
            if beyond_sdpa:
                blocks.append(attention_weights(q @ k.mT, hidden, layer, (-1, 1, 1)).to(v.dtype) @ v)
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

    def __init__(
        self,
        cache: Cache,
        lengths: Sequence[int],
        pages: Sequence[Sequence[Sequence[int]]],
        blocks: ImageBlocks | None = None,
    ) -> None:
        self._cache = cache
        self._blocks = blocks
        self._grid = len(lengths), max(lengths)
        self._ragged = min(lengths) < max(lengths)
        sizes = np.array(lengths)
        first = sizes.cumsum() - sizes
        owner = np.repeat(np.arange(len(sizes)), sizes)
        positions = np.arange(len(owner)) - first[owner]
        self.positions, self._unpad = upload(np.stack([positions, owner * sizes.max() + positions]), cache.device)
        self._starts = upload(np.append(first, len(owner)), cache.device, torch.int32)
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

    def _store(self, layer: int, keys_and_values: Tensor) -> None:
        tokens, places = self._stored[self._cache.pool_of[layer]]
        kept = keys_and_values if tokens is None else keys_and_values.index_select(1, tokens)
        self._cache.vectors(layer).index_copy_(0, places, kept.flatten(0, 1))

    def _needs_flash(self, layer: AttentionLayer, dim: int) -> bool:
        """Whether FlashAttention's own operator can do in one call what SDPA would do block by block."""
        is_cut = layer.window is not None and layer.window < self._grid[1]
        return (is_cut or layer.sinks is not None) and not layer.softcap and dim % 8 == 0

    def __call__(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """[1, H or K, T, D] -> [1, T, H, D]"""
        query, key, value = (tensor[0].to(self._cache.dtype) for tensor in (query, key, value))
        if not self._cache.borrows(layer.number):
            self._store(layer.number, torch.cat([key, value]))
        elif query.shape[1] < key.shape[1]:
            # Past the last layer with keys, a model may keep only the tokens that get logits, and nothing reads those.
            return torch.zeros_like(query).transpose(0, 1)[None]
        output = self._causal(layer, query, key, value)
        if self._blocks:
            query, key, value = (tensor.transpose(0, 1) for tensor in (query, key, value))
            output = self._blocks.mend(output, query, key, value, layer.scale, layer.window)
        return output[None]

    def _causal(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if self._needs_flash(layer, query.shape[2]) and _can_flash(query[None], key[None], value[None]):
            query, key, value = (tensor.transpose(0, 1).contiguous() for tensor in (query, key, value))
            return _flash(query, key, value, self._starts, self._grid[1], layer)
        query, key, value = map(self._batched, (query, key, value))
        output = _causal_attention(query, key, value, layer).transpose(1, 2).flatten(0, 1)
        return output.index_select(0, self._unpad) if self._ragged else output
