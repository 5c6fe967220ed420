"""A step of a recurrent layer in Triton. The programs of a row's first token go through all its tokens in the step."""

# Triton reads annotations as instructions to its compiler, so kernels carry only those.
# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from grpokit_generation.cache import Cache
from grpokit_generation.kernels.pdl import pdl_options, wait_for_inputs
from grpokit_generation.kernels.records import COUNT, RECORD, SHARED
from grpokit_generation.rows import RowTable
from grpokit_generation.steps import Step
from grpokit_models import UNIT_EPS

_UNIT_EPS = tl.constexpr(UNIT_EPS)
_CHANNELS = tl.constexpr(512)
_MATRIX_TILE = 4096  # entries of a state that one program holds


@triton.jit
def _row(step, token):
    """The token's width if it is its row's first, or 0. Then the state to read, whether there is one, and to write."""
    slots_ptr, offsets_ptr, widths_ptr, numbers_ptr, records_ptr, table_ptr, columns, address_ptr, page_size = step
    width = tl.where(tl.load(offsets_ptr + token) == 0, tl.load(widths_ptr + token), 0).to(tl.int32)
    slot, is_new = tl.load(slots_ptr + token), tl.load(numbers_ptr + token) == 0
    own_column = tl.minimum(tl.load(records_ptr + slot * RECORD + SHARED), 1)
    own = tl.load(table_ptr + slot * columns + own_column).to(tl.int64)
    source = tl.load(table_ptr + slot * columns + tl.where(is_new, 0, own_column)).to(tl.int64)
    states_ptr = tl.multiple_of(tl.load(address_ptr).to(tl.pointer_type(tl.float32)), 16)
    return width, states_ptr + source * page_size, tl.where(is_new, own_column, 1), states_ptr + own * page_size


@triton.jit
def _is_padding(step, token):
    return tl.load(step[2] + token) == 0


@triton.jit
def _last_certain(step, token, width):
    """The offset of the row's last token that is no draft. The state after it is the one to store."""
    slots_ptr, numbers_ptr, records_ptr = step[0], step[3], step[4]
    count = tl.load(records_ptr + tl.load(slots_ptr + token) * RECORD + COUNT)
    return tl.minimum(width - 1, count - tl.load(numbers_ptr + token).to(tl.int32))


@triton.jit
def _inputs(
    x_ptr, stride, window_ptr, has_window, offsets, channels, inside, CHANNELS: tl.constexpr, WIDTH: tl.constexpr
):
    """The row's inputs at these offsets in the step. Negative ones lie in its window."""
    fresh = tl.load(x_ptr + offsets * stride + channels, inside & (offsets >= 0), 0.0).to(tl.float32)
    in_window = inside & (offsets < 0) & (offsets > -WIDTH * has_window)
    return fresh + tl.load(window_ptr + (WIDTH - 1 + offsets) * CHANNELS + channels, in_window, 0.0)


@triton.jit
def _convolve(
    step, x_ptr, stride, weight_ptr, bias_ptr, out_ptr,
    CHANNELS: tl.constexpr, WIDTH: tl.constexpr, TAPS: tl.constexpr, SILU: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(1).to(tl.int64)
    channels, taps = tl.program_id(0) * _CHANNELS + tl.arange(0, _CHANNELS), tl.arange(0, TAPS)[:, None]
    inside = (taps < WIDTH) & (channels < CHANNELS)[None, :]
    wait_for_inputs(PDL)
    weights = tl.load(weight_ptr + channels[None, :] * WIDTH + taps, inside, 0.0).to(tl.float32)
    width, source_ptr, has_source, target_ptr = _row(step, token)
    if width == 0:
        if _is_padding(step, token):
            tl.store(out_ptr + token * CHANNELS + channels, 0.0, channels < CHANNELS)
        return
    x_ptr += token * stride
    stored, last = tl.zeros([TAPS, _CHANNELS], tl.float32), _last_certain(step, token, width)
    for offset in range(width):
        offsets = offset + 1 - WIDTH + taps
        inputs = _inputs(x_ptr, stride, source_ptr, has_source, offsets, channels[None, :], inside, CHANNELS, WIDTH)
        stored = tl.where(offset == last, inputs, stored)
        output = tl.sum(inputs * weights, 0)
        if bias_ptr is not None:
            output += tl.load(bias_ptr + channels, channels < CHANNELS, 0.0).to(tl.float32)
        if SILU:
            output *= tl.sigmoid(output)
        tl.store(out_ptr + (token + offset) * CHANNELS + channels, output, channels < CHANNELS)
    tl.debug_barrier()  # Every thread has read the window that the next line moves on.
    tl.store(target_ptr + (taps - 1) * CHANNELS + channels[None, :], stored, inside & (taps > 0))


@triton.jit
def _unit(pointers, inside):
    head = tl.load(pointers, inside, 0.0).to(tl.float32)
    return head * tl.rsqrt(tl.sum(head * head, 0) + _UNIT_EPS)


@triton.jit
def _delta_rule(
    step, query_ptr, query_stride, key_ptr, key_stride, value_ptr, value_stride, log_decay_ptr, beta_ptr, out_ptr,
    scale, START: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    KEYS: tl.constexpr, VALUES: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A state's columns do not depend on each other, so a program holds some of them."""
    head, heads, first = tl.program_id(1), tl.num_programs(1), tl.program_id(2).to(tl.int64)
    keys, values = tl.arange(0, KEYS), tl.program_id(0) * VALUES + tl.arange(0, VALUES)
    entries = START + (head * KEY_DIM + keys[:, None]) * VALUE_DIM + values[None, :]
    in_values = values < VALUE_DIM
    wait_for_inputs(PDL)
    width, source_ptr, has_source, target_ptr = _row(step, first)
    if width == 0:
        if _is_padding(step, first):
            tl.store(out_ptr + (first * heads + head) * VALUE_DIM + values, 0.0, in_values)
        return
    state = tl.load(source_ptr + entries, (keys < KEY_DIM * has_source)[:, None] & in_values[None, :], 0.0)
    last = _last_certain(step, first, width)
    for offset in range(width):
        token = first + offset
        query = _unit(query_ptr + token * query_stride + head // GROUP * KEY_DIM + keys, keys < KEY_DIM) * scale
        key = _unit(key_ptr + token * key_stride + head // GROUP * KEY_DIM + keys, keys < KEY_DIM)
        value = tl.load(value_ptr + token * value_stride + head * VALUE_DIM + values, in_values, 0.0).to(tl.float32)
        state *= tl.exp(tl.load(log_decay_ptr + token * heads + head).to(tl.float32))
        beta = tl.load(beta_ptr + token * heads + head).to(tl.float32)
        state += key[:, None] * (beta * (value - tl.sum(key[:, None] * state, 0)))[None, :]
        tl.store(out_ptr + (token * heads + head) * VALUE_DIM + values, tl.sum(query[:, None] * state, 0), in_values)
        if offset == last:
            tl.store(target_ptr + entries, state, (keys < KEY_DIM)[:, None] & in_values[None, :])


class StepRecurrence:
    """Padding and drafts change no state. Padding gets zeros."""

    def __init__(self, cache: Cache, table: RowTable, step: Step) -> None:
        self._cache = cache
        self._rows = *step[:4], table.records

    def _step(self, layer: int) -> tuple[Any, ...]:
        pool = self._cache.state_pools[layer]
        return *self._rows, pool.table, pool.table.shape[1], self._cache.addresses[layer:], pool.page_shape[0]

    def convolve(self, layer: int, x: Tensor, weight: Tensor, bias: Tensor | None, *, silu: bool) -> Tensor:
        channels, width = weight.shape
        x, output = _dense_rows(x), x.new_empty(x.shape)
        _convolve[triton.cdiv(channels, _CHANNELS.value), len(x)](
            self._step(layer), x, x.stride(0), weight.contiguous(), bias, output,
            CHANNELS=channels, WIDTH=width, TAPS=triton.next_power_of_2(width), SILU=silu,
            **pdl_options(x.device), enable_fp_fusion=True,
        )  # fmt: skip
        return output

    def delta_rule(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor
    ) -> Tensor:
        (size, heads, value_dim), key_dim = value.shape, key.shape[2]
        keys = triton.next_power_of_2(key_dim)
        values = min(triton.next_power_of_2(value_dim), max(1, _MATRIX_TILE // keys))
        inputs = [_dense_rows(tensor) for tensor in (query, key, value)]
        output = value.new_empty(value.shape)
        _delta_rule[triton.cdiv(value_dim, values), heads, size](
            self._step(layer), *(argument for tensor in inputs for argument in (tensor, tensor.stride(0))),
            log_decay.contiguous(), beta.contiguous(), output, key_dim**-0.5,
            START=self._cache.state_pools[layer].matrix_start, GROUP=heads // key.shape[1], KEY_DIM=key_dim,
            VALUE_DIM=value_dim, KEYS=keys, VALUES=values, **pdl_options(output.device), enable_fp_fusion=True,
        )  # fmt: skip
        return output


def _dense_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor[0].is_contiguous() else tensor.contiguous()
