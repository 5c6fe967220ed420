"""Variable-length attention for any device, one bounded tile of scores at a time, in fp32 or wider.

Shapes: Q queries, K keys, H query heads, G key heads, D channels a head.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from grpokit_packing.layout import Segments

# A CPU pays for every masked score, and an accelerator for every call.
CPU_TILE_ROWS = 128
CPU_MERGED_ROWS = 64
ACCELERATOR_TILE_ROWS = 512
MAX_SCORES_PER_HEAD = 2**21


class Tile(NamedTuple):
    queries: slice
    keys: slice
    masked: bool


class Tiling:
    """Short runs share a tile and long runs take several. Masks are made on demand, as keeping them is quadratic."""

    def __init__(self, segments: Segments) -> None:
        device = segments.query_offsets.device
        rows, merged = (CPU_TILE_ROWS, CPU_MERGED_ROWS) if device.type == "cpu" else (ACCELERATOR_TILE_ROWS,) * 2
        self.tiles: list[Tile] = []
        for tile in _cut(segments, max(1, min(rows, MAX_SCORES_PER_HEAD // segments.max_keys))):
            last = self.tiles[-1] if self.tiles else None
            if last and max(tile.queries.stop - last.queries.start, tile.keys.stop - last.keys.start) <= merged:
                queries, keys = slice(last.queries.start, tile.queries.stop), slice(last.keys.start, tile.keys.stop)
                self.tiles[-1] = Tile(queries, keys, masked=True)
            else:
                self.tiles.append(tile)

        query = torch.arange(segments.query_starts[-1], dtype=torch.int32, device=device)
        after = torch.bucketize(query, segments.query_offsets, right=True)
        first, stop = segments.key_offsets[after - 1], segments.key_offsets[after]
        if segments.causal:
            stop = stop - (segments.query_offsets[after] - 1 - query)
        if segments.window is not None:
            first = torch.maximum(first, stop - segments.window)
        self._first, self._stop = first[:, None], stop[:, None]  # the keys that each query sees
        self._key = torch.arange(segments.key_starts[-1], dtype=torch.int32, device=device)

    def bias(self, tile: Tile, dtype: torch.dtype) -> Tensor | None:
        """[Q, K]: zero where the query sees the key, and minus infinity elsewhere."""
        if not tile.masked:
            return None
        key = self._key[tile.keys]
        hidden = (key < self._first[tile.queries]) | (key >= self._stop[tile.queries])
        return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)


def _cut(segments: Segments, rows: int) -> Iterator[Tile]:
    for (q0, q1), (k0, k1) in zip(pairwise(segments.query_starts), pairwise(segments.key_starts), strict=True):
        for start in range(q0, q1, rows):
            stop = min(start + rows, q1)
            first = k0 if segments.window is None else max(k0, k1 - (q1 - start) + 1 - segments.window)
            yield Tile(slice(start, stop), slice(first, k1 - (q1 - stop) if segments.causal else k1), segments.causal)


_tilings: WeakKeyDictionary[Segments, Tiling] = WeakKeyDictionary()


def _tiles(segments: Segments, dtype: torch.dtype) -> Iterator[tuple[slice, slice, Tensor | None]]:
    if segments not in _tilings:
        _tilings[segments] = Tiling(segments)
    tiling = _tilings[segments]
    return ((tile.queries, tile.keys, tiling.bias(tile, dtype)) for tile in tiling.tiles)


@dataclass(frozen=True, slots=True)
class TiledKernel:
    """Computes each tile with matmuls."""

    scale: float
    softcap: float | None = None

    def forward(self, q: Tensor, k: Tensor, v: Tensor, segments: Segments) -> tuple[Tensor, Tensor]:
        dtype = q.dtype
        q, k, v = map(_widen, (q, k, v))
        out, lse = torch.empty_like(q), q.new_empty(q.shape[:2])
        with torch.autocast(q.device.type, enabled=False):
            for rows, keys, bias in _tiles(segments, q.dtype):
                out[:, rows], lse[:, rows] = self.tile_forward(q[:, rows], k[:, keys], v[:, keys], bias)
        return out.transpose(0, 1).to(dtype), lse

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, segments: Segments
    ) -> tuple[Tensor, Tensor, Tensor]:
        grad, q, k, v, out = map(_widen, (grad, q, k, v, out))
        dq, dk, dv = torch.empty_like(q), torch.zeros_like(k), torch.zeros_like(v)
        with torch.autocast(q.device.type, enabled=False):
            for rows, keys, bias in _tiles(segments, q.dtype):
                dq[:, rows], tile_dk, tile_dv = self.tile_backward(
                    grad[:, rows], q[:, rows], k[:, keys], v[:, keys], out[:, rows], lse[:, rows], bias
                )
                dk[:, keys].add_(tile_dk)
                dv[:, keys].add_(tile_dv)
        return dq.transpose(0, 1), dk.transpose(0, 1), dv.transpose(0, 1)

    def tile_forward(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        scores = self._scores(q, k)
        if bias is not None:
            scores += bias
        lse = scores.logsumexp(-1)
        weights = scores.sub_(lse[..., None]).exp_()
        return (_by_key_head(weights, k) @ v).view(q.shape), lse

    def tile_backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, bias: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        scores = self._scores(q, k)
        weights = scores - lse[..., None]
        if bias is not None:
            weights += bias
        weights.exp_()
        grouped_grad = _by_key_head(grad, k)
        dscores = (grouped_grad @ v.mT).view(scores.shape).sub_((grad * out).sum(-1, keepdim=True)).mul_(weights)
        if self.softcap is not None:
            dscores.addcmul_(dscores, scores.square_(), value=-(self.softcap**-2))
        dscores = _by_key_head(dscores, k)
        dq = (dscores @ k).view(q.shape) * self.scale
        return dq, dscores.mT @ _by_key_head(q, k) * self.scale, _by_key_head(weights, k).mT @ grouped_grad

    def _scores(self, q: Tensor, k: Tensor) -> Tensor:
        scores = (_by_key_head(q * self.scale, k) @ k.mT).view(*q.shape[:2], -1)
        return scores if self.softcap is None else scores.div_(self.softcap).tanh_().mul_(self.softcap)


class CpuKernel(TiledKernel):
    """Computes each tile with SDPA's fused CPU operator, called directly for its log-sum-exp. It has no soft-cap."""

    def tile_forward(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        out, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default(
            q[None], k[None], v[None], attn_mask=bias, scale=self.scale
        )
        return out[0], lse[0]

    def tile_backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, bias: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        dq, dk, dv = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default(
            grad[None], q[None], k[None], v[None], out[None], lse[None], 0.0, False, attn_mask=bias, scale=self.scale
        )
        return dq[0], dk[0], dv[0]


def _widen(tensor: Tensor) -> Tensor:
    """[Q, H, D] -> [H, Q, D], in at least fp32."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32)).transpose(0, 1)


def _by_key_head(tensor: Tensor, k: Tensor) -> Tensor:
    """[H, Q, *] -> [G, H / G * Q, *], so that the keys need not be repeated."""
    return tensor.reshape(len(k), -1, tensor.shape[-1])
