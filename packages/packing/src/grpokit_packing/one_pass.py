"""Attention over a pack through `kernels`, which need no merging of two calls and no atomic sums."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from grpokit_models import reason_against_triton
from grpokit_packing.layout import Layout

FORWARD = {"QUERIES": 64, "KEYS": 64, "num_warps": 4, "num_stages": 3}
QUERY_GRADIENT = {"QUERIES": 64, "KEYS": 64, "num_warps": 4, "num_stages": 2}
KEY_GRADIENTS = {"QUERIES": 32, "KEYS": 64, "num_warps": 4, "num_stages": 3}
_PROGRAMS_THAT_FILL = 512


def serves(query: Tensor, scale: float) -> bool:
    """Before Hopper, torch's FlashAttention already uses all that the chip has."""
    usual = query.shape[-1] in (64, 128) and query.dtype in (torch.bfloat16, torch.float16) and scale > 0
    return usual and _is_hopper(query.device)


@cache
def _is_hopper(device: torch.device) -> bool:
    nvidia = device.type == "cuda" and torch.version.hip is None
    return nvidia and torch.cuda.get_device_capability(device)[0] == 9 and reason_against_triton(device) is None


class OnePassAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, layout: Layout, scale: float) -> Tensor:
        from grpokit_packing import kernels

        tokens, heads, dim = q.shape
        tiles = layout.tiles(q.device, FORWARD["QUERIES"]).queries
        out = torch.empty_like(q)
        lse = q.new_empty((heads, tokens), dtype=torch.float32)
        ctx.sizes = {"HEADS": heads, "KV_HEADS": k.shape[1], "DIM": dim}
        with torch.cuda.device_of(q):
            kernels.attend[heads, len(tiles)](
                q, k, v, out, lse, tiles, tokens, scale, **ctx.sizes, **FORWARD, enable_fp_fusion=True
            )
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.layout, ctx.scale = layout, scale
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        from grpokit_packing import kernels

        q, k, v, out, lse = ctx.saved_tensors
        tokens, heads, dim = q.shape
        kv_heads = k.shape[1]
        grad = grad.contiguous()
        dq, dk, dv, delta = map(torch.empty_like, (q, k, v, lse))
        queries = ctx.layout.tiles(q.device, QUERY_GRADIENT["QUERIES"]).queries
        tiles = ctx.layout.tiles(q.device, KEY_GRADIENTS["KEYS"])
        parts = _parts(heads // kv_heads, len(tiles.prompt_keys) * kv_heads)
        sums = lse.new_empty((parts, tiles.prompt_tokens, 2 * kv_heads, dim))
        tensors = q, k, v, grad, lse, delta, dk, dv, sums
        numbers = tokens, tiles.prompt_tokens, parts, ctx.scale
        with torch.cuda.device_of(q):
            kernels.query_gradient[heads, len(queries)](
                q, k, v, out, grad, lse, delta, dq, queries, tokens, ctx.scale,
                **ctx.sizes, **QUERY_GRADIENT, enable_fp_fusion=True,
            )  # fmt: skip
            for shared, programs, keys in ((True, parts * kv_heads, tiles.prompt_keys), (False, kv_heads, tiles.keys)):
                kernels.key_gradients[programs, len(keys)](
                    *tensors, keys, *numbers, SHARED=shared, **ctx.sizes, **KEY_GRADIENTS, enable_fp_fusion=True
                )
        return dq, dk, dv, None, None


def _parts(group: int, programs: int) -> int:
    """The fewest equal parts of a group of query heads that give the GPU enough programs."""
    return next((n for n in range(1, group) if group % n == 0 and n * programs >= _PROGRAMS_THAT_FILL), group)
