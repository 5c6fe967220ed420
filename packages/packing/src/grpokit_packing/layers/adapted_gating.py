"""An MLP's gating of [T, I] together with the adapters on either side of it, forward and backward.

The adapters of the gates and the values, `first`, are added as a tile is read. The next matmul's adapter takes its
input from the tile that is written. All three have rank R. Each program leaves fp32 sums, added in a fixed order.
"""

# Triton reads annotations as instructions to its compiler, so kernels carry only those.
# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from grpokit_packing.layers.adapters import Joined
from grpokit_packing.layers.gating import activate

# A program takes STEPS tiles: along a row in the forward pass, and down a column in the backward pass.
FORWARD = {"ROWS": 64, "COLUMNS": 64, "STEPS": 8, "num_warps": 4}
BACKWARD = {"ROWS": 16, "COLUMNS": 128, "STEPS": 64, "num_warps": 4}
_MOST_RANK_BYTES = 64


class Gradients(NamedTuple):
    gates: Tensor  # [T, I]
    values: Tensor  # [T, I]
    low: Tensor  # [T, 2R], of `first.low`
    gate_up: Tensor  # [I, R], of the two blocks of `first.up`
    value_up: Tensor  # [I, R]
    last_down: Tensor  # [R, I]


@triton.jit
def _load(ptr, rows, columns, stride, row_count, column_count):
    inside = (rows < row_count)[:, None] & (columns < column_count)[None, :]
    return tl.load(ptr + rows[:, None] * stride + columns[None, :], inside, 0.0)


@triton.jit
def _store(ptr, tile, rows, columns, stride, row_count, column_count):
    inside = (rows < row_count)[:, None] & (columns < column_count)[None, :]
    tl.store(ptr + rows[:, None] * stride + columns[None, :], tile, inside)


@triton.jit
def _add_product(total, left, right):
    return tl.dot(left, right, total.to(tl.float32), input_precision="ieee")


@triton.jit
def _transposed(tile, identity):
    """As a matmul's operand a tile is loaded ahead into shared memory, and it comes out in the layout of the next."""
    return tl.dot(tl.trans(tile), identity, input_precision="ieee")


@triton.jit(do_not_specialize=["tokens"])
def _gate(
    gates_ptr, values_ptr, low_ptr, up_ptr, last_down_ptr, out_ptr, sums_ptr, tokens,
    ACTIVATION: tl.constexpr, WIDTH: tl.constexpr, RANK: tl.constexpr, RANKS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEPS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    parts: tl.constexpr = (WIDTH + STEPS * COLUMNS - 1) // (STEPS * COLUMNS)
    part, top = tl.program_id(0) % parts, tl.program_id(0) // parts * ROWS
    rows, ranks, count, start = tl.arange(0, ROWS), tl.arange(0, RANKS), tokens - top, top.to(tl.int64)
    gate_low = _load(low_ptr + start * 2 * RANK, rows, ranks, 2 * RANK, count, RANK)
    value_low = _load(low_ptr + start * 2 * RANK + RANK, rows, ranks, 2 * RANK, count, RANK)
    last_low = tl.zeros([ROWS, RANKS], tl.float32)
    for step in tl.range(part * STEPS, tl.minimum((part + 1) * STEPS, tl.cdiv(WIDTH, COLUMNS)), num_stages=STAGES):
        columns = step * COLUMNS + tl.arange(0, COLUMNS)
        gates = _load(gates_ptr + start * WIDTH, rows, columns, WIDTH, count, WIDTH)
        values = _load(values_ptr + start * WIDTH, rows, columns, WIDTH, count, WIDTH)
        gate_up = _load(up_ptr, columns, ranks, 2 * RANK, WIDTH, RANK)
        value_up = _load(up_ptr + WIDTH * 2 * RANK + RANK, columns, ranks, 2 * RANK, WIDTH, RANK)
        last_down = _load(last_down_ptr, ranks, columns, WIDTH, RANK, WIDTH)
        gates = _add_product(gates, gate_low, tl.trans(gate_up))
        values = _add_product(values, value_low, tl.trans(value_up))
        opened, _ = activate(gates, ACTIVATION)
        gated = (opened * values).to(last_down.dtype)
        _store(out_ptr + start * WIDTH, gated, rows, columns, WIDTH, count, WIDTH)
        last_low = _add_product(last_low, gated, tl.trans(last_down))
    _store(sums_ptr + (part.to(tl.int64) * tokens + top) * RANK, last_low, rows, ranks, RANK, count, RANK)


@triton.jit(do_not_specialize=["tokens"])
def _gate_backward(
    grad_ptr, gates_ptr, values_ptr, low_ptr, up_ptr, last_down_ptr, grad_last_ptr,
    grad_values_ptr, token_sums_ptr, weight_sums_ptr, tokens,
    ACTIVATION: tl.constexpr, WIDTH: tl.constexpr, RANK: tl.constexpr, RANKS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEPS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Tiles are transposed, [COLUMNS, ROWS], so that the sums over tokens take them straight from registers."""
    strip, part = tl.program_id(0), tl.program_id(1)
    columns, ranks = strip * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, RANKS)
    start, count = part.to(tl.int64) * STEPS * ROWS, tl.minimum(tokens - part * STEPS * ROWS, STEPS * ROWS)
    token_sums_ptr += (strip.to(tl.int64) * tokens + start) * 2 * RANK
    gate_up = _load(up_ptr, columns, ranks, 2 * RANK, WIDTH, RANK)
    value_up = _load(up_ptr + WIDTH * 2 * RANK + RANK, columns, ranks, 2 * RANK, WIDTH, RANK)
    last_down = tl.trans(_load(last_down_ptr, ranks, columns, WIDTH, RANK, WIDTH))
    identity = (tl.arange(0, ROWS)[:, None] == tl.arange(0, ROWS)[None, :]).to(gate_up.dtype)
    grad_gate_up = tl.zeros([COLUMNS, RANKS], tl.float32)
    grad_value_up = tl.zeros([COLUMNS, RANKS], tl.float32)
    grad_last_down = tl.zeros([COLUMNS, RANKS], tl.float32)
    for step in tl.range(tl.cdiv(count, ROWS), num_stages=STAGES):
        rows = step * ROWS + tl.arange(0, ROWS)
        grad = _transposed(_load(grad_ptr + start * WIDTH, rows, columns, WIDTH, count, WIDTH), identity)
        gates = _transposed(_load(gates_ptr + start * WIDTH, rows, columns, WIDTH, count, WIDTH), identity)
        values = _transposed(_load(values_ptr + start * WIDTH, rows, columns, WIDTH, count, WIDTH), identity)
        gate_low = _load(low_ptr + start * 2 * RANK, rows, ranks, 2 * RANK, count, RANK)
        value_low = _load(low_ptr + start * 2 * RANK + RANK, rows, ranks, 2 * RANK, count, RANK)
        grad_last = _load(grad_last_ptr + start * RANK, rows, ranks, RANK, count, RANK)
        grad = _add_product(grad, last_down, tl.trans(grad_last))
        gates = _add_product(gates, gate_up, tl.trans(gate_low))
        values = _add_product(values, value_up, tl.trans(value_low))
        opened, slope = activate(gates, ACTIVATION)
        gated = (opened * values).to(gate_up.dtype)
        grad_gates = (grad * values * slope).to(gate_up.dtype)
        grad_values = (grad * opened).to(gate_up.dtype)
        grad_last_down = _add_product(grad_last_down, gated, grad_last)
        grad_gate_up = _add_product(grad_gate_up, grad_gates, gate_low)
        grad_value_up = _add_product(grad_value_up, grad_values, value_low)
        grad_gates, grad_values = tl.trans(grad_gates), tl.trans(grad_values)
        _store(grad_ptr + start * WIDTH, grad_gates, rows, columns, WIDTH, count, WIDTH)
        _store(grad_values_ptr + start * WIDTH, grad_values, rows, columns, WIDTH, count, WIDTH)
        grad_gate_low = tl.dot(grad_gates, gate_up, input_precision="ieee")
        grad_value_low = tl.dot(grad_values, value_up, input_precision="ieee")
        _store(token_sums_ptr, grad_gate_low, rows, ranks, 2 * RANK, count, RANK)
        _store(token_sums_ptr + RANK, grad_value_low, rows, ranks, 2 * RANK, count, RANK)
    weight_sums_ptr += part.to(tl.int64) * 3 * WIDTH * RANK
    _store(weight_sums_ptr, grad_gate_up, columns, ranks, RANK, WIDTH, RANK)
    _store(weight_sums_ptr + WIDTH * RANK, grad_value_up, columns, ranks, RANK, WIDTH, RANK)
    _store(weight_sums_ptr + 2 * WIDTH * RANK, tl.trans(grad_last_down), ranks, columns, WIDTH, RANK, WIDTH)


def holds(rank: int, dtype: torch.dtype) -> bool:
    """The adapters' tiles share the registers with the wide ones."""
    return 0 < rank * dtype.itemsize <= _MOST_RANK_BYTES


def forward(gates: Tensor, values: Tensor, first: Joined, last_down: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    """The product, and that times `last_down.T`."""
    tokens, width = gates.shape
    parts = -(-width // (FORWARD["STEPS"] * FORWARD["COLUMNS"]))
    out = torch.empty_like(gates)
    sums = gates.new_empty((parts, tokens, last_down.shape[0]), dtype=torch.float32)
    _gate[(parts * -(-tokens // FORWARD["ROWS"]),)](
        gates, values, first.low, first.up, last_down, out, sums, tokens, activation,
        **_sizes(last_down), **FORWARD, enable_fp_fusion=True,
    )  # fmt: skip
    return out, sums.sum(0).to(gates.dtype)


def backward(
    grad: Tensor,
    gates: Tensor,
    values: Tensor,
    first: Joined,
    last_down: Tensor,
    grad_last_low: Tensor,
    activation: str,
) -> Gradients:
    """`grad` is the product's gradient without the last adapter's share. That of the gates overwrites it."""
    tokens, width = gates.shape
    rank = last_down.shape[0]
    strips, parts = -(-width // BACKWARD["COLUMNS"]), -(-tokens // (BACKWARD["STEPS"] * BACKWARD["ROWS"]))
    grad_values = torch.empty_like(values)
    token_sums = gates.new_empty((strips, tokens, 2 * rank), dtype=torch.float32)
    weight_sums = gates.new_empty((parts, 3, width, rank), dtype=torch.float32)
    _gate_backward[strips, parts](
        grad, gates, values, first.low, first.up, last_down, grad_last_low, grad_values, token_sums, weight_sums,
        tokens, activation, **_sizes(last_down), **BACKWARD, enable_fp_fusion=True,
    )  # fmt: skip
    grad_gate_up, grad_value_up, grad_last_down = weight_sums.sum(0)
    grad_low = token_sums.sum(0).to(gates.dtype)
    return Gradients(grad, grad_values, grad_low, grad_gate_up, grad_value_up, grad_last_down.view(rank, width))


def _sizes(last_down: Tensor) -> dict[str, int]:
    rank, width = last_down.shape
    stages = 3 if last_down.element_size() == 2 else 1  # to fit the shared memory of every GPU
    return {"WIDTH": width, "RANK": rank, "RANKS": max(16, 1 << (rank - 1).bit_length()), "STAGES": stages}
