"""Attention over a pack through `kernels`, which need no merging of two calls and no atomic sums."""

import math
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from grpokit_packing.devices import kernels_serve
from grpokit_packing.layout import Layout


class _Launches(NamedTuple):
    forward: dict[str, int]
    query_gradient: dict[str, int]
    key_gradients: dict[str, int]


_USUAL = _Launches(
    {"QUERIES": 64, "KEYS": 64, "num_warps": 4, "num_stages": 3},
    {"QUERIES": 64, "KEYS": 64, "num_warps": 4, "num_stages": 2},
    {"QUERIES": 32, "KEYS": 64, "num_warps": 4, "num_stages": 3},
)
# These spill no register, and fit the 99 KB of shared memory that the smallest GPUs have.
_WIDE = _Launches(
    {"QUERIES": 32, "KEYS": 32, "num_warps": 8, "num_stages": 2},
    {"QUERIES": 16, "KEYS": 32, "num_warps": 8, "num_stages": 2},
    {"QUERIES": 32, "KEYS": 16, "num_warps": 8, "num_stages": 2},
)
_WIDE_HEAD = 512
_PROGRAMS_THAT_FILL = 512


def serves(query: Tensor, scale: float) -> bool:
    """Before Hopper, torch's FlashAttention already uses all that the chip has, but it takes no wide heads."""
    width, device = query.shape[-1], query.device
    if query.dtype not in (torch.bfloat16, torch.float16) or scale <= 0:
        return False
    is_faster = width == _WIDE_HEAD or (width in (64, 128) and _is_hopper(device))
    return is_faster and kernels_serve(device)


@cache
def _is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9


class OnePassAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, layout: Layout, scale: float
    ) -> Tensor:
        from grpokit_packing import kernels

        tokens, heads, dim = q.shape
        ctx.launches = launches = _WIDE if dim == _WIDE_HEAD else _USUAL
        tiles = layout.tiles(q.device, launches.forward["QUERIES"]).queries
        out = torch.empty_like(q)
        lse = q.new_empty((heads, tokens), dtype=torch.float32)
        ctx.sizes = {"HEADS": heads, "KV_HEADS": k.shape[1], "DIM": dim}
        with torch.cuda.device_of(q):
            kernels.attend[heads, len(tiles)](
                q, k, v, sinks, out, lse, tiles, tokens, scale, **ctx.sizes, **launches.forward, enable_fp_fusion=True
            )
        ctx.save_for_backward(q, k, v, out, lse, sinks)
        ctx.layout, ctx.scale = layout, scale
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        from grpokit_packing import kernels

        q, k, v, out, lse, sinks = ctx.saved_tensors
        tokens, heads, dim = q.shape
        kv_heads, launches = k.shape[1], ctx.launches
        grad = grad.contiguous()
        dq, dk, dv, delta = map(torch.empty_like, (q, k, v, lse))
        queries = ctx.layout.tiles(q.device, launches.query_gradient["QUERIES"]).queries
        tiles = ctx.layout.tiles(q.device, launches.key_gradients["KEYS"])
        parts = _parts(heads // kv_heads, len(tiles.prompt_keys) * kv_heads)
        sums = lse.new_empty((parts, tiles.prompt_tokens, 2 * kv_heads, dim))
        tensors = q, k, v, grad, lse, delta, dk, dv, sums
        numbers = tokens, tiles.prompt_tokens, parts, ctx.scale
        with torch.cuda.device_of(q):
            kernels.query_gradient[heads, len(queries)](
                q, k, v, out, grad, lse, delta, dq, queries, tokens, ctx.scale,
                **ctx.sizes, **launches.query_gradient, enable_fp_fusion=True,
            )  # fmt: skip
            for shared, programs, keys in ((True, parts * kv_heads, tiles.prompt_keys), (False, kv_heads, tiles.keys)):
                kernels.key_gradients[programs, len(keys)](
                    *tensors,
                    keys,
                    *numbers,
                    SHARED=shared,
                    **ctx.sizes,
                    **launches.key_gradients,
                    enable_fp_fusion=True,
                )
        dsinks = -((sinks[:, None] - lse * math.log(2)).exp() * delta).sum(1) if ctx.needs_input_grad[3] else None
        return dq, dk, dv, dsinks, None, None


def _parts(group: int, programs: int) -> int:
    """The fewest equal parts of a group of query heads that give the GPU enough programs."""
    return next((n for n in range(1, group) if group % n == 0 and n * programs >= _PROGRAMS_THAT_FILL), group)
