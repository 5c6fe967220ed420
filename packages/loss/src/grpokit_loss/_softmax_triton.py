"""The `Backend` on Triton kernels."""

import math
from typing import Any

import torch
from torch import Tensor

from grpokit_loss import _softmax_torch
from grpokit_loss._kernels import gradient_kernel, rescale_kernel, sweep_kernel, weigh_kernel
from grpokit_loss._matmul import linearize_matmul, serves
from grpokit_loss._softmax import FP16_LIFT, FusedMatmul, Statistics, Transform

# With at least one element a thread, no two threads load the same logit, which makes overwriting it safe.
BLOCK = 4096
WARPS = 8


def chunk_elements() -> int:
    return 2048 * 160_000


def reduce(logits: Tensor, ids: Tensor, transform: Transform) -> Statistics:
    return _sweep(logits, ids, transform, write=False)[0]


def linearize_(logits: Tensor, ids: Tensor, transform: Transform) -> tuple[Statistics, Tensor]:
    if logits.dtype != torch.float16:
        return _sweep(logits, ids, transform, write=True)
    # fp16 lacks the range for unnormalised probabilities, so it takes a second pass.
    statistics = reduce(logits, ids, transform)
    lift = torch.full_like(statistics.logprobs, FP16_LIFT / transform.slope)
    gradient(logits, ids, transform, statistics, (lift, None), logits)
    return statistics, lift.reciprocal()


def fused_matmul(states: Tensor, weight: Tensor, transform: Transform) -> FusedMatmul | None:
    return linearize_matmul if serves(states, weight, transform) else None


def gradient(
    logits: Tensor,
    ids: Tensor,
    transform: Transform,
    statistics: Statistics,
    upstream: tuple[Tensor, Tensor | None],
    out: Tensor,
) -> None:
    grad_logprob, grad_entropy = upstream
    with torch.cuda.device_of(logits):
        gradient_kernel[(len(logits) * math.ceil(logits.shape[1] / BLOCK),)](
            logits,
            logits.stride(0),
            out,
            out.stride(0),
            ids,
            statistics.entropy,
            statistics.logsumexp,
            grad_logprob,
            grad_logprob if grad_entropy is None else grad_entropy,
            ENTROPY=grad_entropy is not None,
            **_settings(logits, transform),
            enable_fp_fusion=True,
        )


def weigh(states: Tensor, scalars: Tensor) -> Tensor:
    """By columns, with which cuBLAS adds to an fp32 sum 7% faster, as long as they are aligned."""
    count, width = states.shape
    if count % 8 or not count or not states.is_contiguous():
        return _softmax_torch.weigh(states, scalars)
    out = states.new_empty(width, count)
    with torch.cuda.device_of(states):
        weigh_kernel[math.ceil(count / 64), math.ceil(width / 64)](
            states, scalars, out, count // 8, width, TILE=64, enable_fp_fusion=True
        )
    return out.T


def rescale(values: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    out = values if values.dtype == dtype else torch.empty_like(values, dtype=dtype)
    with torch.cuda.device_of(values):
        grid = (math.ceil(values.numel() / BLOCK),)
        rescale_kernel[grid](values, factor, out, values.numel(), BLOCK=BLOCK, num_warps=WARPS, enable_fp_fusion=True)
    return out


def _sweep(logits: Tensor, ids: Tensor, transform: Transform, *, write: bool) -> tuple[Statistics, Tensor]:
    results = [logits.new_empty(len(logits), dtype=torch.float32) for _ in range(4)]
    with torch.cuda.device_of(logits):
        sweep_kernel[(len(logits),)](
            logits, logits.stride(0), ids, *results, WRITE=write, **_settings(logits, transform), enable_fp_fusion=True
        )
    return Statistics(*results[:3]), results[3]


def _settings(logits: Tensor, transform: Transform) -> dict[str, Any]:
    cap = transform.softcap
    return {
        "gain": (transform.scale if cap is None else cap) / transform.temperature / math.log(2),
        "squash": 0.0 if cap is None else transform.scale / cap,
        "slope": transform.slope,
        "VOCAB": logits.shape[1],
        "BLOCK": BLOCK,
        "CAPPED": cap is not None,
        "num_warps": WARPS,
    }
