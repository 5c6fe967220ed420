"""Attention over the engine's cache in plain torch: for prompts, for appended tokens, and for one new token a row.

Shapes: T packed prompt tokens, R rows, N prompts, L the longest prompt, H query heads, K key heads, D head_dim.
"""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from grpokit_generation.cache import Cache
from grpokit_generation.rows import Rows, upload

# cuDNN is left out because it builds a new plan for every prompt length.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_QUERY_BLOCK = 256


class AttentionLayer(NamedTuple):
    """What one layer asks of attention."""

    number: int
    scale: float
    window: int | None  # A query sees this many keys, its own included.
    softcap: float | None


def _weights(scores: Tensor, hidden: Tensor, layer: AttentionLayer) -> Tensor:
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32)) * layer.scale
    if layer.softcap:
        scores = torch.tanh(scores / layer.softcap) * layer.softcap
    return scores.masked_fill(hidden, -math.inf).softmax(-1)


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
                blocks.append(_weights(q @ k.mT, hidden, layer).to(v.dtype) @ v)
            else:
                blocks.append(scaled_dot_product_attention(q, k, v, attn_mask=~hidden, scale=layer.scale))
        return torch.cat(blocks, dim=2)


class PrefillAttention:
    """Stores the keys and values of prompts packed end to end, and attends inside each prompt."""

    def __init__(self, cache: Cache, lengths: Sequence[int], starts: Sequence[int]) -> None:
        device = cache.header.device
        self._cache = cache
        self._grid = len(lengths), max(lengths)
        sizes = upload(lengths, device)
        owner = torch.repeat_interleave(sizes, output_size=sum(lengths))
        first = upload([0, *accumulate(lengths[:-1])], device)
        self.positions = torch.arange(sum(lengths), device=device) - first[owner]
        self.last = first + sizes - 1
        self._slots = upload(starts, device)[owner] + self.positions
        self._ragged = min(lengths) < max(lengths)
        self._pad = (first[:, None] + torch.arange(max(lengths), device=device)).minimum(self.last[:, None]).flatten()
        self._unpad = owner * max(lengths) + self.positions

    def _batched(self, packed: Tensor) -> Tensor:
        tokens = packed.transpose(0, 1)
        padded = tokens.index_select(0, self._pad) if self._ragged else tokens
        return padded.unflatten(0, self._grid).transpose(1, 2)

    def __call__(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """[1, H or K, T, D] -> [1, T, H, D]"""
        query, key, value = (tensor[0].to(self._cache.dtype) for tensor in (query, key, value))
        self._cache.data[layer.number, 0].index_copy_(1, self._slots, key)
        self._cache.data[layer.number, 1].index_copy_(1, self._slots, value)
        query, key, value = map(self._batched, (query, key, value))
        output = _causal_attention(query, key, value, layer).transpose(1, 2).flatten(0, 1)
        return (output.index_select(0, self._unpad) if self._ragged else output)[None]


class Extension(NamedTuple):
    """Tokens that follow what the cache holds of a row."""

    tokens: Sequence[int]
    position: int  # Of the first token, counted from the start of the prompt.
    prompt_start: int
    prompt_length: int
    own_start: int

    @property
    def end(self) -> int:
        return self.position + len(self.tokens)


class ExtensionAttention(PrefillAttention):
    """Stores the keys and values of extensions packed end to end, and attends to each one's whole row."""

    def __init__(self, cache: Cache, extensions: Sequence[Extension]) -> None:
        starts = [row.own_start + row.position - row.prompt_length for row in extensions]
        super().__init__(cache, [len(row.tokens) for row in extensions], starts)
        device = cache.header.device
        self.positions = self.positions + upload([row.position for row in extensions for _ in row.tokens], device)
        places = [(row.prompt_start, row.prompt_length, row.own_start, row.end) for row in extensions]
        prompt_start, prompt_length, own_start, end = upload(places, device).T[:, :, None]
        self._query_positions = self.positions[self._pad].view(self._grid)
        self._key_positions = torch.arange(max(row.end for row in extensions), device=device)
        # Padding repeats a written slot: unwritten ones may hold NaN, which a weight of zero does not remove.
        held = self._key_positions.minimum(end - 1)
        self._row_slots = (held + torch.where(held < prompt_length, prompt_start, own_start - prompt_length)).flatten()

    def __call__(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """[1, H or K, T, D] -> [1, T, H, D]"""
        query, key, value = (tensor[0].to(self._cache.dtype) for tensor in (query, key, value))
        stored = self._cache.data[layer.number]
        stored.index_copy_(2, self._slots, torch.stack([key, value]))
        rows = stored.index_select(2, self._row_slots).unflatten(2, (self._grid[0], -1)).transpose(1, 2)
        key, value = rows.repeat_interleave(len(query) // len(key), 2)
        blocks = []
        queries, positions = self._batched(query).split(_QUERY_BLOCK, 2), self._query_positions.split(_QUERY_BLOCK, 1)
        for block, at in zip(queries, positions, strict=True):
            distance = at[:, None, :, None] - self._key_positions
            hidden = (distance < 0) | (distance >= (layer.window or len(self._key_positions)))
            if layer.softcap:
                blocks.append(_weights(block @ key.mT, hidden, layer).to(value.dtype) @ value)
            else:
                with sdpa_kernel(_BACKENDS):
                    blocks.append(scaled_dot_product_attention(block, key, value, attn_mask=~hidden, scale=layer.scale))
        return torch.cat(blocks, dim=2).transpose(1, 2).flatten(0, 1).index_select(0, self._unpad)[None]


class DecodeAttention:
    """Stores each row's new key and value, and attends to its prompt and itself.

    The twin of `kernels.attention.DecodeAttention`. Neighbouring rows of one prompt read its keys together.
    """

    def __init__(self, cache: Cache, rows: Rows) -> None:
        self._cache = cache
        device = rows.position.device
        starts, prompt, sizes = rows.prompt_start.unique_consecutive(return_inverse=True, return_counts=True)
        first = sizes.cumsum(0) - sizes
        self._grid = len(starts), int(sizes.max())
        self._pad = (first[:, None] + torch.arange(self._grid[1], device=device)).clamp(max=len(prompt) - 1).flatten()
        self._unpad = prompt * self._grid[1] + torch.arange(len(prompt), device=device) - first[prompt]

        newest = rows.position - rows.prompt_length
        in_prompt = torch.arange(int(rows.prompt_length.max()), device=device)
        in_own = torch.arange(int(newest.max()) + 1, device=device)
        self._new_slots = rows.own_start + newest
        # Padding repeats a written slot: unwritten ones may hold NaN, which a weight of zero does not remove.
        self._prompt_slots = (starts[:, None] + in_prompt.minimum(rows.prompt_length[first, None] - 1)).flatten()
        self._own_slots = (rows.own_start[:, None] + in_own.minimum(newest[:, None])).flatten()
        self._widths = [len(in_prompt), len(in_own)]
        self._distance = torch.cat([rows.position[:, None] - in_prompt, newest[:, None] - in_own], 1)[:, None]
        self._padding = torch.cat([in_prompt >= rows.prompt_length[:, None], in_own > newest[:, None]], 1)[:, None]

    def _per_prompt(self, left: Tensor, right: Tensor) -> Tensor:
        """[K, R, H / K, a] times each row's prompt's matrix in [K, N, a, b]."""
        kv_heads, _, group, inner = left.shape
        result = left.index_select(1, self._pad).view(kv_heads, self._grid[0], -1, inner) @ right
        return result.view(kv_heads, len(self._pad), group, -1).index_select(1, self._unpad)

    def __call__(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """[R, H or K, 1, D] -> [R, 1, H, D]"""
        rows, kv_heads, _, head_dim = key.shape
        stored = self._cache.data[layer.number]
        stored.index_copy_(2, self._new_slots, torch.stack([key, value])[:, :, :, 0].transpose(1, 2).to(stored.dtype))
        prompt_key, prompt_value = stored.index_select(2, self._prompt_slots).unflatten(2, (self._grid[0], -1))
        own_key, own_value = stored.index_select(2, self._own_slots).unflatten(2, (rows, -1))
        # Trained keys can be large enough that their scores overflow float16 and lose their differences in bfloat16.
        wide = torch.promote_types(stored.dtype, torch.float32)
        query = query.to(stored.dtype).to(wide).reshape(rows, kv_heads, -1, head_dim).transpose(0, 1)
        with torch.autocast(query.device.type, enabled=False):
            scores = torch.cat([self._per_prompt(query, prompt_key.to(wide).mT), query @ own_key.to(wide).mT], -1)
        hidden = self._padding | (self._distance >= layer.window) if layer.window else self._padding
        on_prompt, on_own = _weights(scores, hidden, layer).to(stored.dtype).split(self._widths, -1)
        output = self._per_prompt(on_prompt, prompt_value) + on_own @ own_value
        return output.transpose(0, 1).reshape(rows, 1, -1, head_dim)
