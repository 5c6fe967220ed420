"""Variable-length attention by the FlashAttention kernels that ship with torch.

These are the operators behind `torch.nn.attention.varlen`. That wrapper cannot run a backward pass against an output
and a log-sum-exp that were merged from two calls.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from grpokit_packing.layout import Segments


def can_flash(query: Tensor) -> bool:
    width = query.shape[-1]
    # Consumer GPUs have no backward kernel for widths from 193 to 224.
    supported_width = width % 8 == 0 and (width <= 192 or 224 < width <= 256)
    return supported_width and query.dtype in (torch.bfloat16, torch.float16) and _has_kernels(query.device)


@cache
def _has_kernels(device: torch.device) -> bool:
    return (
        device.type == "cuda"
        and torch.version.hip is None
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(device)[0] >= 8
    )


@dataclass(frozen=True, slots=True)
class FlashKernel:
    scale: float

    def forward(self, q: Tensor, k: Tensor, v: Tensor, segments: Segments) -> tuple[Tensor, Tensor]:
        out, lse, *_ = torch.ops.aten._flash_attention_forward.default(
            q, k, v, *_geometry(segments), False, **self._options(segments)
        )
        return out, lse

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, segments: Segments
    ) -> tuple[Tensor, Tensor, Tensor]:
        rng_state = torch.empty(2, dtype=torch.uint64, device=q.device)  # read only under dropout
        return torch.ops.aten._flash_attention_backward.default(
            grad, q, k, v, out, lse.contiguous(), *_geometry(segments), rng_state, rng_state, **self._options(segments)
        )

    def _options(self, segments: Segments) -> dict[str, Any]:
        left = -1 if segments.window is None else segments.window - 1
        return {"scale": self.scale, "window_size_left": left, "window_size_right": 0 if segments.causal else -1}


def _geometry(segments: Segments) -> tuple[Tensor, Tensor, int, int, float, bool]:
    # A bound of one query selects a decoding kernel, which lays its log-sum-exp out differently.
    max_queries = max(segments.max_queries, 2)
    dropout = 0.0
    return segments.query_offsets, segments.key_offsets, max_queries, segments.max_keys, dropout, segments.causal
