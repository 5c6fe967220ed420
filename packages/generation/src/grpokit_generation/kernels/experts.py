"""A mixture's experts in four kernels: sort, gate, down and sum. An adapter adds one more to its matmul.

The time goes to reading the weights of the experts that have a token, and no others are read. Shapes: T tokens, each
sent to K experts, and W the hidden size. A pair is one token with one of its experts.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs

from functools import cache
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from grpokit_generation.kernels.expert_blocks import Blocks, experts_of, sort_into_blocks
from grpokit_generation.kernels.gpu import Gpu, gpu_of
from grpokit_generation.kernels.pdl import pdl_options, wait_for_inputs
from grpokit_models import ExpertWeights, Gate, Stacked

_MOST_TOKENS = 8192  # at once, since each pair has a row of W in memory
_SUMMED = tl.constexpr(512)


class Tiles(NamedTuple):
    lines: int  # of the weight. They are the matmul's left side, where tensor cores want 64.
    inputs: int
    warps: int
    stages: int


@triton.jit
def _add_matmul(total, weight_ptrs, x_ptrs, present, STRIDE: tl.constexpr, DEPTH: tl.constexpr, INPUTS: tl.constexpr):
    """Add `weight @ x.T`, from a pointer to each line of the weight and to each row of `x`."""
    for start in range(0, DEPTH, INPUTS):
        inputs = start + tl.arange(0, INPUTS)[None, :]
        if DEPTH % INPUTS == 0:
            weight = tl.load(weight_ptrs[:, None] + inputs * STRIDE)
            x = tl.load(x_ptrs[:, None] + inputs, present[:, None], 0.0)
        else:
            weight = tl.load(weight_ptrs[:, None] + inputs * STRIDE, inputs < DEPTH, 0.0)
            x = tl.load(x_ptrs[:, None] + inputs, present[:, None] & (inputs < DEPTH), 0.0)
        total = tl.dot(weight, tl.trans(x), total, input_precision="ieee")
    return total


@triton.jit
def _gated(joint, SLOPE: tl.constexpr, CUBIC: tl.constexpr, SHIFT: tl.constexpr, LIMIT: tl.constexpr):
    gates, values = tl.split(tl.reshape(joint, (joint.shape[0], joint.shape[1] // 2, 2)))
    if LIMIT is not None:
        gates = tl.minimum(gates, LIMIT)
        values = tl.maximum(tl.minimum(values, LIMIT), -LIMIT)
    return gates * tl.sigmoid(gates * (SLOPE + CUBIC * gates * gates)) * (values + SHIFT)


@triton.jit
def _project(
    x_ptr, out_ptr, order_ptr, table_ptr, weight_ptr, bias_ptr, low_ptr, up_ptr, scale,
    SIZE: tl.constexpr, DEPTH: tl.constexpr, LINE_STRIDE: tl.constexpr, STRIDE: tl.constexpr, K: tl.constexpr,
    RANK: tl.constexpr, RANKS: tl.constexpr, UP_LINE_STRIDE: tl.constexpr, UP_STRIDE: tl.constexpr,
    GATED: tl.constexpr, SLOPE: tl.constexpr, CUBIC: tl.constexpr, SHIFT: tl.constexpr, LIMIT: tl.constexpr,
    INTERLEAVED: tl.constexpr, ROWS: tl.constexpr, LINES: tl.constexpr, INPUTS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One block of pairs through LINES of its expert's SIZE lines. K pairs share a row of `x`."""
    tile, entry = tl.program_id(0), table_ptr + 3 * tl.program_id(1)
    wait_for_inputs(PDL)
    expert, begin, end = tl.load(entry).to(tl.int64), tl.load(entry + 1), tl.load(entry + 2)
    if begin < end:
        places = begin + tl.arange(0, ROWS)
        present = places < end
        pairs = tl.load(order_ptr + places, present, 0)
        lines = tile * LINES + tl.arange(0, LINES)
        if SIZE % LINES != 0:
            lines %= SIZE  # Unlike a minimum, this lets the compiler see that lines come in whole pieces.
        if GATED and not INTERLEAVED:
            lines = lines // 2 + lines % 2 * (SIZE // 2)

        total = tl.zeros([LINES, ROWS], tl.float32)
        if RANK:
            up_ptrs = up_ptr + expert * (SIZE * RANK) + lines * UP_LINE_STRIDE
            total = scale * _add_matmul(total, up_ptrs, low_ptr + pairs * RANK, present, UP_STRIDE, RANK, RANKS)
        weight_ptrs = weight_ptr + expert * (SIZE * DEPTH) + lines * LINE_STRIDE
        x_ptrs = x_ptr + (pairs // K).to(tl.int64) * DEPTH
        out = tl.trans(_add_matmul(total, weight_ptrs, x_ptrs, present, STRIDE, DEPTH, INPUTS))
        if bias_ptr is not None:
            out += tl.load(bias_ptr + expert * SIZE + lines).to(tl.float32)[None, :]
        if GATED:
            out = _gated(out, SLOPE, CUBIC, SHIFT, LIMIT)

        WIDTH: tl.constexpr = SIZE // 2 if GATED else SIZE
        columns = tile * out.shape[1] + tl.arange(0, out.shape[1])[None, :]
        tl.store(out_ptr + pairs.to(tl.int64)[:, None] * WIDTH + columns, out, present[:, None] & (columns < WIDTH))


@triton.jit
def _sum(
    parts_ptr, routes_ptr, shares_ptr, widths_ptr, out_ptr,
    WIDTH: tl.constexpr, EXPERTS: tl.constexpr, K: tl.constexpr, CHOICES: tl.constexpr, PADDED: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    token, columns = tl.program_id(0), tl.program_id(1) * _SUMMED + tl.arange(0, _SUMMED)
    wait_for_inputs(PDL)
    pairs = token * K + tl.arange(0, CHOICES)
    live = experts_of(routes_ptr, widths_ptr, pairs, tl.arange(0, CHOICES) < K, EXPERTS, K, PADDED) < EXPERTS
    shares = tl.load(shares_ptr + pairs, live, 0.0).to(tl.float32)
    offsets = pairs.to(tl.int64)[:, None] * WIDTH + columns[None, :]
    parts = tl.load(parts_ptr + offsets, live[:, None] & (columns < WIDTH)[None, :], 0.0)
    total = tl.sum(parts.to(tl.float32) * shares[:, None], 0)
    tl.store(out_ptr + token.to(tl.int64) * WIDTH + columns, total, columns < WIDTH)


def mix_experts(x: Tensor, routes: Tensor, shares: Tensor, weights: ExpertWeights, widths: Tensor | None) -> Tensor:
    """What `grpokit_models.mix_experts` computes, and 0 for a token whose width is 0. The weights have one type."""
    out = x.new_empty(x.shape)
    x, routes, shares = x.to(weights.gate_up.weight.dtype).contiguous(), routes.contiguous(), shares.contiguous()
    for start in range(0, len(x), _MOST_TOKENS):
        part = slice(start, start + _MOST_TOKENS)
        _mix(x[part], routes[part], shares[part], weights, None if widths is None else widths[part], out[part])
    return out


def _mix(x: Tensor, routes: Tensor, shares: Tensor, weights: ExpertWeights, widths: Tensor | None, out: Tensor) -> None:
    (tokens, width), choices, experts = x.shape, routes.shape[1], len(weights.down.weight)
    rows = choose_rows(tokens, choices, experts, x.dtype.itemsize == 2 and gpu_of(x.device).tensor_cores)
    blocks = sort_into_blocks(routes, widths, experts, rows)
    gated = _matmul(x, weights.gate_up, blocks, weights.gate)
    parts = _matmul(gated, weights.down, blocks, None)
    _sum[tokens, -(-width // _SUMMED.value)](
        parts, routes, shares, widths, out, WIDTH=width, EXPERTS=experts, K=choices, PADDED=widths is not None,
        CHOICES=1 << (choices - 1).bit_length(), num_warps=2, **pdl_options(x.device), enable_fp_fusion=True,
    )  # fmt: skip


def _matmul(x: Tensor, stacked: Stacked, blocks: Blocks, gate: Gate | None) -> Tensor:
    """A row for each pair, from a row for each token or for each pair."""
    weight, bias, lora = stacked
    _, size, depth = weight.shape
    low, up, scale = None, None, 0.0
    rank = up_line_stride = up_stride = 0
    if lora:
        low, up, scale = _matmul(x, Stacked(lora.down), blocks, None), lora.up, lora.scale
        rank, (_, up_line_stride, up_stride) = up.shape[2], up.stride()
    pairs = len(blocks.order)
    tiles = choose_tiles(blocks.rows, size, depth, x.dtype.itemsize, gpu_of(x.device))
    slope, cubic, shift, limit, interleaved = gate or Gate()
    out = x.new_empty((pairs, size // 2 if gate else size))
    _project[-(-size // tiles.lines), len(blocks.table)](
        x, out, blocks.order, blocks.table, weight, bias, low, up, scale,
        SIZE=size, DEPTH=depth, LINE_STRIDE=weight.stride(1), STRIDE=weight.stride(2), K=pairs // len(x),
        RANK=rank, RANKS=16 if rank <= 16 else 32, UP_LINE_STRIDE=up_line_stride, UP_STRIDE=up_stride,
        GATED=gate is not None, SLOPE=slope, CUBIC=cubic, SHIFT=shift, LIMIT=limit, INTERLEAVED=interleaved,
        ROWS=blocks.rows, LINES=tiles.lines, INPUTS=tiles.inputs,
        num_warps=tiles.warps, num_stages=tiles.stages, **pdl_options(x.device), enable_fp_fusion=True,
    )  # fmt: skip
    return out


def choose_rows(tokens: int, choices: int, experts: int, tensor_cores: bool) -> int:
    """Room for twice an expert's even share, since each further block reads the weights again.

    A row that is not there costs only arithmetic, of which there is plenty to spare up to 32 rows.
    """
    if tokens <= 32:
        return 16
    wanted = min(tokens, max(32, 2 * tokens * choices // experts))
    return min(1 << (wanted - 1).bit_length(), 128 if tensor_cores else 32)


@cache
def choose_tiles(rows: int, size: int, depth: int, itemsize: int, gpu: Gpu) -> Tiles:
    """Narrow tiles, so that even one token's experts give each SM a program.

    Several programs share an SM, and one streams weights while another looks up its rows.
    """
    if not gpu.tensor_cores:  # More inputs would spill registers.
        return Tiles(64, 32, 8, 1)
    inputs = 128 // itemsize
    if rows >= 64 and size >= 128:
        return Tiles(128, inputs, rows // 16, 4 if gpu.roomy and rows == 64 else 3)
    if gpu.roomy and rows <= 32 and depth % (2 * inputs) == 0:
        return Tiles(64, 2 * inputs, 4, 3)
    return Tiles(64, inputs, 4, 4 if rows <= 32 else 3)
