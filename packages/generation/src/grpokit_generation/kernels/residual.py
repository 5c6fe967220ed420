"""The residual stream and its RMS norms, from the parts of the matmul before it."""

# mypy: allow-untyped-defs, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from grpokit_generation.kernels.pdl import pdl_options, wait_for_inputs
from grpokit_models import Norm

_NO_NORM = Norm(None, 0.0)


@triton.jit
def sum_parts(pointers, mask, stride, PARTS: tl.constexpr):
    total = tl.load(pointers, mask, 0.0).to(tl.float32)
    for part in tl.static_range(1, PARTS):
        total += tl.load(pointers + part * stride, mask, 0.0)
    return total


@triton.jit
def normalised(x, eps, WIDTH: tl.constexpr):
    return x * tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) / WIDTH + eps)


@triton.jit
def _add_and_normalise(
    stream_ptr, parts_ptr, update_weight_ptr, update_eps, update_offset, scale_ptr, weight_ptr, eps, offset, out_ptr,
    WIDTH: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    columns = tl.arange(0, BLOCK)
    offsets, inside = tl.program_id(0) * WIDTH + columns, columns < WIDTH
    if weight_ptr is not None:
        weight = offset + tl.load(weight_ptr + columns, inside, 0.0).to(tl.float32)
    if update_weight_ptr is not None:
        update_weight = update_offset + tl.load(update_weight_ptr + columns, inside, 0.0).to(tl.float32)
    wait_for_inputs(PDL)
    stream = tl.load(stream_ptr + offsets, inside, 0.0)
    update = sum_parts(parts_ptr + offsets, inside, tl.num_programs(0) * WIDTH, PARTS)
    if update_weight_ptr is not None:
        update = normalised(update, update_eps, WIDTH) * update_weight
    stream += update
    if scale_ptr is not None:
        stream *= tl.load(scale_ptr).to(tl.float32)
    tl.store(stream_ptr + offsets, stream, inside)
    if weight_ptr is not None:
        stream = normalised(stream, eps, WIDTH) * weight
    tl.store(out_ptr + offsets, stream, inside)


class Stream:
    """The residual stream [T, W] in float32. Each `add` waits for the next `read`, so that one kernel does both."""

    def __init__(self, start: Tensor) -> None:
        self._values = torch.zeros(start.shape, dtype=torch.float32, device=start.device)
        self.add(start[None].contiguous())

    def add(self, parts: Tensor, norm: Norm | None = None, scale: Tensor | None = None) -> None:
        """The stream becomes `(stream + norm(sum(parts))) * scale`."""
        self._pending = parts, norm or _NO_NORM, scale

    def read(self, norm: Norm | None, dtype: torch.dtype) -> Tensor:
        parts, update_norm, scale = self._pending
        del self._pending
        rows, width = self._values.shape
        out = torch.empty_like(self._values, dtype=dtype)
        block = triton.next_power_of_2(width)
        _add_and_normalise[(rows,)](
            self._values, parts, *update_norm, scale, *(norm or _NO_NORM), out,
            WIDTH=width, PARTS=len(parts), BLOCK=block,
            num_warps=max(1, min(16, block // 128)), **pdl_options(out.device), enable_fp_fusion=True,
        )  # fmt: skip
        return out
