"""Matmuls of a few rows with large weights, where the time goes to reading the weights once."""

# mypy: allow-untyped-defs, allow-incomplete-defs

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from grpokit_generation.kernels import four_bit, gating
from grpokit_generation.kernels.four_bit import load_codes, unpack
from grpokit_generation.kernels.gating import activate
from grpokit_generation.kernels.gpu import gpu_of
from grpokit_generation.kernels.pdl import pdl_options, prefetch, wait_for_inputs
from grpokit_generation.kernels.projection_tiles import ceil_div, choose_four_bit_tiles, choose_tiles, power_of_two
from grpokit_models import FourBit, Linear

# Weights for each output that are fetched while the previous kernel runs. More only takes bandwidth from that kernel.
_PREFETCHED = tl.constexpr(256)
MAX_ROWS = 256  # With more, a matmul is bound by arithmetic, where cuBLAS does better.


@triton.jit
def _block(ptr, first, size, depth, inputs, end, COUNT: tl.constexpr):
    """Rows past the end repeat the last one, which spares the load a mask for them."""
    starts = tl.minimum(first + tl.arange(0, COUNT), size - 1).to(tl.int64) * depth
    return tl.load(ptr + starts[:, None] + inputs[None, :], (inputs < end)[None, :], 0.0)


@triton.jit
def _shared_block(ptr, first, size, depth, inputs, end, COUNT: tl.constexpr):
    """Of what all programs read. Rows past the end are masked, or they would queue for the last one's cache lines."""
    lines = first + tl.arange(0, COUNT)[:, None]
    return tl.load(ptr + lines * depth + inputs[None, :], (lines < size) & (inputs < end)[None, :], 0.0)


@triton.jit
def _weights(ptr, ptr2, first, size, depth, inputs, end, COUNT: tl.constexpr, GATED: tl.constexpr):
    """A gated block interleaves the rows of its two weights, so that one matmul reads the input for both."""
    if GATED:
        lines = tl.arange(0, 2 * COUNT)
        starts = tl.where(lines % 2 == 0, ptr, ptr2) + tl.minimum(first + lines // 2, size - 1).to(tl.int64) * depth
        # Newer Triton forgets the alignment in `where`, and would load each weight singly, outside the pipeline.
        block = tl.load(tl.multiple_of(starts, 16)[:, None] + inputs[None, :], (inputs < end)[None, :], 0.0)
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
    codes_ptr, scales_ptr, scales2_ptr, scales3_ptr,
    ACTIVATION: tl.constexpr, RANK: tl.constexpr, ROWS: tl.constexpr, OUTPUTS: tl.constexpr, MORE: tl.constexpr,
    BIASED: tl.constexpr, INPUTS: tl.constexpr, TRANSPOSED: tl.constexpr, PTX: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A gated program works on the first two weights. Any other works on the one that its tile falls in."""
    GATED: tl.constexpr = ACTIVATION is not None
    PACKED: tl.constexpr = codes_ptr is not None
    top, first, split, column = tl.program_id(0) * ROWS, tl.program_id(1) * (OUTPUTS + MORE), tl.program_id(2), 0
    if not GATED:  # noqa: SIM102 - settled at compile time, and the next at run time
        if first >= size:
            first, column = first - tl.cdiv(size, OUTPUTS) * OUTPUTS, size
            weight_ptr, size, bias_ptr = weight2_ptr, size2, bias2_ptr
            down_ptr, up_ptr, rank, scale = down2_ptr, up2_ptr, rank2, scale2
            if PACKED:
                scales_ptr = scales2_ptr
            if first >= size:
                first, column = first - tl.cdiv(size, OUTPUTS) * OUTPUTS, column + size
                weight_ptr, size, bias_ptr = weight3_ptr, size3, bias3_ptr
                down_ptr, up_ptr, rank, scale = down3_ptr, up3_ptr, rank3, scale3
                if PACKED:
                    scales_ptr = scales3_ptr
    begin = split * span
    end = tl.minimum(begin + span, depth)

    if PACKED:
        codes, lines = load_codes(codes_ptr), tl.minimum(first + tl.arange(0, OUTPUTS), size - 1)
    elif PDL:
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
        x = _shared_block(x_ptr, top, rows, depth, inputs, end, ROWS)
        if PACKED:
            weights = unpack(weight_ptr, scales_ptr, codes_ptr, codes, lines, depth, block, end, x.dtype, INPUTS, PTX)
        else:
            weights = _weights(weight_ptr, weight2_ptr, first, size, depth, inputs, end, OUTPUTS, GATED)
        total = _add_matmul(total, x, weights, TRANSPOSED)
        if MORE:
            others = _weights(weight_ptr, weight2_ptr, first + OUTPUTS, size, depth, inputs, end, MORE, True)
            more = _add_matmul(more, x, others, False)
        if RANK:
            low = _add_matmul(low, x, _shared_block(down_ptr, 0, rank, depth, inputs, end, RANK), False)
        if RANK and GATED:
            low2 = _add_matmul(low2, x, _shared_block(down2_ptr, 0, rank2, depth, inputs, end, RANK), False)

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
    if _suits_the_kernel(x, linears):
        return _launch(x, linears, None)
    return _with_libraries(x, linears)[None]


def project_gated(x: Tensor, gate: Linear, up: Linear, activation: str) -> Tensor:
    """`activation(gate(x)) * up(x)`, for layers without a bias whose rows start at multiples of 16 bytes."""
    if not _suits_the_kernel(x, (gate, up)):
        gates, values = _with_libraries(x, [gate])[None], _with_libraries(x, [up])[None]
    elif isinstance(gate.weight, FourBit):  # Unpacking needs splits to fill the GPU, and a gate needs their sum.
        gates, values = _launch(x, (gate, up), None).chunk(2, dim=2)
    else:
        return _launch(x, (gate, up), activation)[0]
    return gating.gate(gates[:, :, None], values[:, :, None], activation, x.dtype)[:, 0]


def _suits_the_kernel(x: Tensor, linears: Sequence[Linear]) -> bool:
    packed = _packed(linears)
    if packed and not (len(packed) == len(linears) and four_bit.can_unpack(packed)):
        return False
    return len(x) <= MAX_ROWS and gpu_of(x.device).tensor_cores


def _packed(linears: Sequence[Linear]) -> list[FourBit]:
    return [linear.weight for linear in linears if isinstance(linear.weight, FourBit)]


def _with_libraries(x: Tensor, linears: Sequence[Linear]) -> Tensor:
    """cuBLAS writes each layer's outputs in place. bitsandbytes cannot, so they are joined afterwards."""
    if _packed(linears):
        outputs = [_one_layer(x, linear, None) for linear in linears]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)
    sizes = [len(linear.weight) for linear in linears]
    joint = x.new_empty((len(x), sum(sizes)))
    for linear, out in zip(linears, joint.split(sizes, dim=1), strict=True):
        _one_layer(x, linear, out)
    return joint


def _one_layer(x: Tensor, linear: Linear, out: Tensor | None) -> Tensor:
    weight, bias, lora = linear
    bias = None if bias is None else bias.to(x.dtype)
    if isinstance(weight, FourBit):
        out = weight.project(x, bias)
    elif bias is None:
        out = torch.mm(x, weight.T, out=out)
    else:
        out = torch.addmm(bias, x, weight.T, out=out)
    return out.addmm_(x @ lora.down.T, lora.up.T, alpha=lora.scale) if lora else out


def _launch(x: Tensor, linears: Sequence[Linear], activation: str | None) -> Tensor:
    gated = activation is not None
    rows, depth = x.shape
    sizes = [linear.weight.shape[0] for linear in (linears[:1] if gated else linears)]
    rank = max(linear.rank for linear in linears)
    if rank:
        rank = max(16, power_of_two(rank))
    if packed := _packed(linears):
        tiles = choose_four_bit_tiles(rows, sum(sizes), depth, rank, gpu_of(x.device))
    else:
        tiles = choose_tiles(rows, sum(sizes), depth, gated, rank, x.dtype.itemsize, gpu_of(x.device))
    span = ceil_div(ceil_div(depth, tiles.splits), tiles.inputs) * tiles.inputs
    splits = ceil_div(depth, span)
    out = x.new_empty((splits, rows, sum(sizes)), dtype=x.dtype if gated else torch.float32)
    output_blocks = sum(ceil_div(size, tiles.outputs + tiles.more_outputs) for size in sizes)
    grid = ceil_div(rows, tiles.rows), output_blocks, splits
    three_linears = (*linears, linears[0], linears[0])[:3]
    operands = [operand for linear in three_linears for operand in _operands(linear, x)]
    _project[grid](
        x, out, rows, depth, span, sum(sizes), *operands, *four_bit.operands(packed),
        ACTIVATION=activation, RANK=rank, ROWS=tiles.rows, OUTPUTS=tiles.outputs, MORE=tiles.more_outputs,
        INPUTS=tiles.inputs, BIASED=linears[0].bias is not None, TRANSPOSED=tiles.transposed,
        PTX=four_bit.has_ptx(x.dtype),
        num_stages=tiles.stages, num_warps=tiles.warps, **pdl_options(x.device), enable_fp_fusion=True,
    )  # fmt: skip
    return out


def _operands(linear: Linear, x: Tensor) -> tuple[Any, ...]:
    """`x` stands in for what a layer lacks, since the kernel's branches must agree on their types."""
    weight, bias, lora = linear
    down, up, scale = lora or (x, x, 0.0)
    stored = weight.packed.view(-1).view(torch.int32) if isinstance(weight, FourBit) else weight
    return stored, len(weight), x if bias is None else bias, down, up, linear.rank, scale
