"""Matrix products of a few rows with large weights, where the time goes to reading the weights once."""

# mypy: allow-untyped-defs, allow-incomplete-defs

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from grpokit_generation.kernels.chaining import chaining, prefetch, wait_for_inputs

# Inputs of each weight row that are fetched while the previous kernel runs. More only takes bandwidth from that kernel.
_PREFETCHED = tl.constexpr(256)
_LEAST_SPAN = 512


class Tiles(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    splits: int  # of the inputs, so that a narrow product still fills the GPU
    stages: int


@triton.jit(do_not_specialize=["rows"])
def _project(
    x_ptr, first_ptr, second_ptr, third_ptr, out_ptr, rows, first_size, second_size, third_size, depth, span,
    GATED: tl.constexpr, ROWS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    row_block, tile, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    weight_ptr, size, column, width = first_ptr, first_size, 0, first_size
    if not GATED:
        width = first_size + second_size + third_size
        if tile >= tl.cdiv(size, OUTPUTS):
            tile, weight_ptr, size, column = tile - tl.cdiv(size, OUTPUTS), second_ptr, second_size, first_size
            if tile >= tl.cdiv(size, OUTPUTS):
                tile, weight_ptr, size, column = tile - tl.cdiv(size, OUTPUTS), third_ptr, third_size, column + size
    members = row_block * ROWS + tl.arange(0, ROWS)
    outputs = tile * OUTPUTS + tl.arange(0, OUTPUTS)
    begin = split * span
    end = tl.minimum(begin + span, depth)
    # Rows and outputs past the end repeat the last one, which spares the loads a mask.
    x_starts = tl.minimum(members, rows - 1) * depth
    weight_starts = tl.minimum(outputs, size - 1).to(tl.int64) * depth

    if CHAINED:
        amount = tl.minimum(_PREFETCHED, end - begin) * (first_ptr.dtype.element_ty.primitive_bitwidth // 8)
        prefetch(weight_ptr + weight_starts + begin, amount)
        if GATED:
            prefetch(second_ptr + weight_starts + begin, amount)
    wait_for_inputs(CHAINED)

    # The product is transposed, because tensor cores want 64 on the left side, which few rows cannot give.
    total = tl.zeros([OUTPUTS, ROWS], tl.float32)
    other = tl.zeros_like(total)
    for block in range(begin, end, INPUTS):
        inputs = (block + tl.arange(0, INPUTS))[None, :]
        x = tl.trans(tl.load(x_ptr + x_starts[:, None] + inputs, inputs < end, 0.0))
        offsets = weight_starts[:, None] + inputs
        total = tl.dot(tl.load(weight_ptr + offsets, inputs < end, 0.0), x, total, input_precision="ieee")
        if GATED:
            other = tl.dot(tl.load(second_ptr + offsets, inputs < end, 0.0), x, other, input_precision="ieee")
    if GATED:
        total = total * tl.sigmoid(total) * other
    targets = out_ptr + (split * rows + members[:, None]) * width + column + outputs[None, :]
    tl.store(targets, tl.trans(total), (members < rows)[:, None] & (outputs < size)[None, :])


def project(x: Tensor, weights: Sequence[Tensor]) -> Tensor:
    """`x` times up to three weights side by side, as fp32 parts [splits, rows, outputs] that the next kernel sums."""
    return _launch(x, weights, gated=False)


def project_gated(x: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    """`silu(x @ gate.T) * (x @ up.T)`"""
    return _launch(x, (gate, up), gated=True)[0]


def _launch(x: Tensor, weights: Sequence[Tensor], gated: bool) -> Tensor:
    rows, depth = x.shape
    sizes = [len(weight) for weight in (weights[:1] if gated else weights)]
    tiles = choose_tiles(rows, sum(sizes), depth, gated, x.dtype.itemsize, x.device)
    span = triton.cdiv(triton.cdiv(depth, tiles.splits), tiles.inputs) * tiles.inputs
    splits = triton.cdiv(depth, span)
    out = x.new_empty((splits, rows, sum(sizes)), dtype=x.dtype if gated else torch.float32)
    grid = triton.cdiv(rows, tiles.rows), sum(triton.cdiv(size, tiles.outputs) for size in sizes), splits
    _project[grid](
        x, *(*weights, weights[0], weights[0])[:3], out, rows, *(*sizes, 0, 0)[:3], depth, span,
        GATED=gated, ROWS=tiles.rows, OUTPUTS=tiles.outputs, INPUTS=tiles.inputs,
        num_stages=tiles.stages, num_warps=4, **chaining(x.device),
    )  # fmt: skip
    return out


@cache
def choose_tiles(rows: int, outputs: int, depth: int, gated: bool, itemsize: int, device: torch.device) -> Tiles:
    """About one program for each processor, with as deep a pipeline as shared memory holds."""
    gpu = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
    # A short product is over before a pipeline fills, so it gains more from splitting its rows than its inputs.
    block_rows = max(16, min(128 if gated or depth > 2048 else 64, triton.next_power_of_2(rows)))
    programs = triton.cdiv(rows, block_rows) * triton.cdiv(outputs, 64)
    splits = 1 if gated else max(1, min(8, depth // _LEAST_SPAN, (gpu.multi_processor_count if gpu else 8) // programs))
    deep = not gated and gpu is not None and gpu.shared_memory_per_block_optin >= 200 * 1024
    return Tiles(block_rows, 64, (256 if deep else 128) // itemsize, splits, 4 if deep else 3)
