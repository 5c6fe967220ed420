"""Matmuls of a few rows with large weights, where the time goes to reading the weights once."""

# mypy: allow-untyped-defs, allow-incomplete-defs

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from grpokit_generation.kernels import gating
from grpokit_generation.kernels.gating import activate
from grpokit_generation.kernels.gpu import Gpu, gpu_of
from grpokit_generation.kernels.pdl import pdl_options, prefetch, wait_for_inputs
from grpokit_models import Linear

# Weights for each output that are fetched while the previous kernel runs. More only takes bandwidth from that kernel.
_PREFETCHED = tl.constexpr(256)
_MIN_SPLIT_DEPTH = 512
_GATED_BLOCKS = ((16, 0), (32, 0), (32, 16), (64, 0), (64, 8), (64, 16), (64, 32))
MAX_ROWS = 256  # With more, a matmul is bound by arithmetic, where cuBLAS does better.


class Tiles(NamedTuple):
    rows: int
    outputs: int
    more_outputs: int  # Blocks are powers of two, and a second one lets the tiles match the number of SMs.
    inputs: int
    splits: int  # of the inputs, so that a narrow matmul still fills the GPU
    transposed: bool  # Tensor cores want 64 on the left side, which few rows cannot give.
    warps: int
    stages: int


@triton.jit
def _block(ptr, first, size, depth, inputs, end, COUNT: tl.constexpr):
    """Rows past the end repeat the last one, which spares the load a mask for them."""
    starts = tl.minimum(first + tl.arange(0, COUNT), size - 1).to(tl.int64) * depth
    return tl.load(ptr + starts[:, None] + inputs[None, :], (inputs < end)[None, :], 0.0)


@triton.jit
def _weights(ptr, ptr2, first, size, depth, inputs, end, COUNT: tl.constexpr, GATED: tl.constexpr):
    """A gated block interleaves the rows of its two weights, so that one matmul reads the input for both."""
    if GATED:
        lines = tl.arange(0, 2 * COUNT)
        starts = tl.where(lines % 2 == 0, ptr, ptr2) + tl.minimum(first + lines // 2, size - 1).to(tl.int64) * depth
        block = tl.load(starts[:, None] + inputs[None, :], (inputs < end)[None, :], 0.0)
    else:
        block = _block(ptr, first, size, depth, inputs, end, COUNT)
    return block


@triton.jit
def _apart(total):
    return tl.split(tl.reshape(total, (total.shape[0], total.shape[1] // 2, 2)))


@triton.jit
def _add_matmul(total, x, weights, TRANSPOSED: tl.constexpr):
    if TRANSPOSED:
        total = tl.dot(weights, tl.trans(x), total, input_precision="ieee")
    else:
        total = tl.dot(x, tl.trans(weights), total, input_precision="ieee")
    return total


@triton.jit
def _load_up(up_ptr, rank, first, size, COUNT: tl.constexpr, RANK: tl.constexpr):
    outputs, ranks = first + tl.arange(0, COUNT)[:, None], tl.arange(0, RANK)[None, :]
    return tl.load(up_ptr + outputs * rank + ranks, (outputs < size) & (ranks < rank), 0.0)


@triton.jit
def _add_adapter(total, low, up, scale):
    """It is linear, so each split of the inputs adds its own share."""
    return total + scale * tl.dot(low.to(up.dtype), tl.trans(up), input_precision="ieee")


@triton.jit
def _store(targets, total, members, rows, first, size):
    outputs = first + tl.arange(0, total.shape[1])[None, :]
    tl.store(targets + outputs, total, (members < rows) & (outputs < size))


@triton.jit(do_not_specialize=["rows", "rank", "rank2", "rank3"])
def _project(
    x_ptr, out_ptr, rows, depth, span, width,
    weight_ptr, size, bias_ptr, down_ptr, up_ptr, rank, scale,
    weight2_ptr, size2, bias2_ptr, down2_ptr, up2_ptr, rank2, scale2,
    weight3_ptr, size3, bias3_ptr, down3_ptr, up3_ptr, rank3, scale3,
    ACTIVATION: tl.constexpr, RANK: tl.constexpr, ROWS: tl.constexpr, OUTPUTS: tl.constexpr, MORE: tl.constexpr,
    BIASED: tl.constexpr, INPUTS: tl.constexpr, TRANSPOSED: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A gated program works on the first two weights. Any other works on the one that its tile falls in."""
    GATED: tl.constexpr = ACTIVATION is not None
    top, first, split, column = tl.program_id(0) * ROWS, tl.program_id(1) * (OUTPUTS + MORE), tl.program_id(2), 0
    if not GATED:  # noqa: SIM102 - settled at compile time, and the next at run time
        if first >= size:
            first, column = first - tl.cdiv(size, OUTPUTS) * OUTPUTS, size
            weight_ptr, size, bias_ptr = weight2_ptr, size2, bias2_ptr
            down_ptr, up_ptr, rank, scale = down2_ptr, up2_ptr, rank2, scale2
            if first >= size:
                first, column = first - tl.cdiv(size, OUTPUTS) * OUTPUTS, column + size
                weight_ptr, size, bias_ptr = weight3_ptr, size3, bias3_ptr
                down_ptr, up_ptr, rank, scale = down3_ptr, up3_ptr, rank3, scale3
    begin = split * span
    end = tl.minimum(begin + span, depth)

    if PDL:
        itemsize: tl.constexpr = x_ptr.dtype.element_ty.primitive_bitwidth // 8
        count, corner = (
            tl.where(top == 0, tl.minimum(OUTPUTS + MORE, size - first), 0),
            first.to(tl.int64) * depth + begin,
        )
        ahead = tl.minimum(_PREFETCHED, end - begin) * itemsize
        prefetch(weight_ptr + corner, count, depth * itemsize, ahead)
        if GATED:
            prefetch(weight2_ptr + corner, count, depth * itemsize, ahead)
    if BIASED:
        outputs = first + tl.arange(0, OUTPUTS)
        bias = tl.load(bias_ptr + outputs, outputs < tl.where(split == 0, size, 0), 0.0).to(tl.float32)
    if RANK:
        up = _load_up(up_ptr, rank, first, size, OUTPUTS, RANK)
    if RANK and GATED:
        up2 = _load_up(up2_ptr, rank2, first, size, OUTPUTS, RANK)
    if RANK and MORE:
        more_up = _load_up(up_ptr, rank, first + OUTPUTS, size, MORE, RANK)
        more_up2 = _load_up(up2_ptr, rank2, first + OUTPUTS, size, MORE, RANK)
    wait_for_inputs(PDL)

    LINES: tl.constexpr = 2 * OUTPUTS if GATED else OUTPUTS
    total = tl.zeros([LINES if TRANSPOSED else ROWS, ROWS if TRANSPOSED else LINES], tl.float32)
    more, low = tl.zeros([ROWS, 2 * MORE or 1], tl.float32), tl.zeros([ROWS, RANK or 1], tl.float32)
    low2 = low
    for block in range(begin, end, INPUTS):
        inputs = block + tl.arange(0, INPUTS)
        x = _block(x_ptr, top, rows, depth, inputs, end, ROWS)
        weights = _weights(weight_ptr, weight2_ptr, first, size, depth, inputs, end, OUTPUTS, GATED)
        total = _add_matmul(total, x, weights, TRANSPOSED)
        if MORE:
            others = _weights(weight_ptr, weight2_ptr, first + OUTPUTS, size, depth, inputs, end, MORE, True)
            more = _add_matmul(more, x, others, False)
        if RANK:
            low = _add_matmul(low, x, _block(down_ptr, 0, tl.maximum(rank, 1), depth, inputs, end, RANK), False)
        if RANK and GATED:
            low2 = _add_matmul(low2, x, _block(down2_ptr, 0, tl.maximum(rank2, 1), depth, inputs, end, RANK), False)

    if TRANSPOSED:
        total = tl.trans(total)
    if GATED:
        total, total2 = _apart(total)
    if RANK:
        total = _add_adapter(total, low, up, scale)
    if RANK and GATED:
        total2 = _add_adapter(total2, low2, up2, scale2)
    if GATED:
        total = activate(total, ACTIVATION) * total2
    if BIASED:
        total += bias[None, :]
    members = top + tl.arange(0, ROWS)[:, None]
    targets = out_ptr + (split * rows + members) * width + column
    _store(targets, total, members, rows, first, size)
    if MORE:
        more, more2 = _apart(more)
        if RANK:
            more = _add_adapter(more, low, more_up, scale)
            more2 = _add_adapter(more2, low2, more_up2, scale2)
        _store(targets, activate(more, ACTIVATION) * more2, members, rows, first + OUTPUTS, size)


def project(x: Tensor, linears: Sequence[Linear]) -> Tensor:
    """`x` through up to three layers side by side, as parts [splits, rows, outputs] that the next kernel sums."""
    if len(x) > MAX_ROWS:
        return _with_cublas(x, linears)[None]
    return _launch(x, linears, None)


def project_gated(x: Tensor, gate: Linear, up: Linear, activation: str) -> Tensor:
    """`activation(gate(x)) * up(x)`, for layers without a bias."""
    if len(x) <= MAX_ROWS:
        return _launch(x, (gate, up), activation)[0]
    gates, values = _with_cublas(x, [gate]), _with_cublas(x, [up])
    return gating.gate(gates[None, :, None], values[:, None], activation, x.dtype)[:, 0]


def _with_cublas(x: Tensor, linears: Sequence[Linear]) -> Tensor:
    sizes = [len(linear.weight) for linear in linears]
    joint = x.new_empty((len(x), sum(sizes)))
    for (weight, bias, lora), out in zip(linears, joint.split(sizes, dim=1), strict=True):
        if bias is None:
            torch.mm(x, weight.T, out=out)
        else:
            torch.addmm(bias.to(x.dtype), x, weight.T, out=out)
        if lora:
            out.addmm_(x @ lora.down.T, lora.up.T, alpha=lora.scale)
    return joint


def _launch(x: Tensor, linears: Sequence[Linear], activation: str | None) -> Tensor:
    gated = activation is not None
    rows, depth = x.shape
    sizes = [linear.weight.shape[0] for linear in (linears[:1] if gated else linears)]
    rank = max(linear.rank for linear in linears)
    if rank:
        rank = max(16, _power_of_two(rank))
    tiles = choose_tiles(rows, sum(sizes), depth, gated, rank, x.dtype.itemsize, gpu_of(x.device))
    span = _ceil_div(_ceil_div(depth, tiles.splits), tiles.inputs) * tiles.inputs
    splits = _ceil_div(depth, span)
    out = x.new_empty((splits, rows, sum(sizes)), dtype=x.dtype if gated else torch.float32)
    output_blocks = sum(_ceil_div(size, tiles.outputs + tiles.more_outputs) for size in sizes)
    grid = _ceil_div(rows, tiles.rows), output_blocks, splits
    three_linears = (*linears, linears[0], linears[0])[:3]
    operands = [operand for linear in three_linears for operand in _operands(linear)]
    _project[grid](
        x, out, rows, depth, span, sum(sizes), *operands,
        ACTIVATION=activation, RANK=rank, ROWS=tiles.rows, OUTPUTS=tiles.outputs, MORE=tiles.more_outputs,
        INPUTS=tiles.inputs, BIASED=linears[0].bias is not None, TRANSPOSED=tiles.transposed,
        num_stages=tiles.stages, num_warps=tiles.warps, **pdl_options(x.device), enable_fp_fusion=True,
    )  # fmt: skip
    return out


def _operands(linear: Linear) -> tuple[Any, ...]:
    """The weight stands in for what a layer lacks, since the kernel's branches must agree on their types."""
    weight, bias, lora = linear
    down, up, scale = lora or (weight, weight, 0.0)
    return weight, weight.shape[0], weight if bias is None else bias, down, up, linear.rank, scale


@cache
def choose_tiles(rows: int, outputs: int, depth: int, gated: bool, rank: int, itemsize: int, gpu: Gpu) -> Tiles:
    """About one program for each SM, with as deep a pipeline as shared memory holds."""
    # A short matmul is over before a pipeline fills, so it gains more from splitting its rows than its inputs.
    block_rows = max(16, min(128 if gated or depth > 2048 else 64, _power_of_two(rows)))
    row_blocks = _ceil_div(rows, block_rows)
    width = 128 if gpu.roomy and rows > 128 and depth > 2048 else 64
    spare = gpu.sms // (row_blocks * _ceil_div(outputs, width))
    splits = 1 if gated else max(1, min(8, depth // _MIN_SPLIT_DEPTH, spare))
    if not gpu.roomy:
        tiles = Tiles(block_rows, 64, 0, 128 // itemsize, splits, not rank, 4, 4 if block_rows < 64 else 3)
    elif gated:
        tiles = _gated_tiles(block_rows, row_blocks, outputs, rank, itemsize, gpu)
    else:
        stages = 6 if depth > 2048 and block_rows < 64 else 4
        tiles = Tiles(block_rows, width, 0, 16384 // (width * itemsize), splits, not rank or block_rows < 64, 4, stages)
    return _fit_shared_memory(tiles, gated, rank, itemsize, gpu)


def _gated_tiles(rows: int, row_blocks: int, outputs: int, rank: int, itemsize: int, gpu: Gpu) -> Tiles:
    """A gated matmul cannot split its inputs, so only the tiles' width can match it to the number of SMs."""
    if rows < 64:
        if not rank and gpu.sms // 2 < _ceil_div(outputs, 64) <= gpu.sms:
            return Tiles(rows, 64, 0, 256 // itemsize, 1, True, 8, 4)
        return Tiles(rows, 32, 0, 128 // itemsize, 1, True, 4, 4)  # Several of these share an SM.

    def cost(blocks: tuple[int, int]) -> int:
        waves = _ceil_div(row_blocks * _ceil_div(outputs, sum(blocks)), gpu.sms)
        return waves * (2 * sum(blocks) + rows)

    block, more = min(_GATED_BLOCKS, key=cost)
    tiles = Tiles(rows, block, more, 256 // itemsize, 1, False, rows // 16, 4)
    is_narrowed = _fit_shared_memory(tiles, True, rank, itemsize, gpu).inputs < tiles.inputs
    return tiles._replace(stages=5) if is_narrowed else tiles


def _fit_shared_memory(tiles: Tiles, gated: bool, rank: int, itemsize: int, gpu: Gpu) -> Tiles:
    """Narrow the tiles until three stages fit, and take no more stages than do."""
    lines = tiles.rows + (tiles.outputs + tiles.more_outputs + rank) * (1 + gated)
    while (fitting := gpu.shared_bytes // (lines * tiles.inputs * itemsize)) < 3:
        tiles = tiles._replace(inputs=tiles.inputs // 2)
    return tiles._replace(stages=min(tiles.stages, fitting))


# Triton's own versions of these two take microseconds a call.
def _ceil_div(whole: int, part: int) -> int:
    return -(-whole // part)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
