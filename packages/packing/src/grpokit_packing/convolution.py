"""A causal convolution of each channel of a pack [T, C] in Triton, in which a completion continues its prompt.

A program is one warp, and takes a few channels of one of `SharedTiles`' tiles. Its sums never leave a thread.
"""

# Triton reads annotations as instructions to its compiler, so kernels carry only those.
# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from grpokit_packing.layout import SharedTiles

TILE = 64  # tokens
_CHANNELS = tl.constexpr(256)
_ROWS = tl.constexpr(2)  # of a tile, at once


@triton.jit
def _program(tiles_ptr, weight_ptr, CHANNELS: tl.constexpr, WIDTH: tl.constexpr):
    """Its tile, its channels, and the weights [taps, 1, channels] that meet the token `taps` places back."""
    strips: tl.constexpr = (CHANNELS + _CHANNELS - 1) // _CHANNELS
    number = tl.program_id(0) // strips
    entry = tiles_ptr + 5 * number
    tile = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3), tl.load(entry + 4)
    channels = tl.program_id(0) % strips * _CHANNELS + tl.arange(0, _CHANNELS)[None, None, :]
    taps = tl.arange(0, triton.next_power_of_2(WIDTH))[:, None, None]
    weights = tl.load(weight_ptr + taps * CHANNELS + channels, (taps < WIDTH) & (channels < CHANNELS), 0.0)
    return number, tile, channels, taps, weights.to(tl.float32)


@triton.jit
def _load(ptr, tokens, channels, inside, CHANNELS: tl.constexpr):
    return tl.load(ptr + tokens.to(tl.int64) * CHANNELS + channels, inside & (channels < CHANNELS), 0.0).to(tl.float32)


@triton.jit
def _store(ptr, values, tokens, channels, inside, CHANNELS: tl.constexpr):
    tl.store(ptr + tokens.to(tl.int64) * CHANNELS + channels, values, inside & (channels < CHANNELS))


@triton.jit
def _windows(x_ptr, tile, tokens, taps, channels, CHANNELS: tl.constexpr, WIDTH: tl.constexpr):
    _, end, run, prompt, prompt_end = tile
    in_run = tokens - taps >= run
    sources = tl.where(in_run, tokens - taps, tokens - taps - run + prompt_end)
    return _load(x_ptr, sources, channels, (tokens < end) & (taps < WIDTH) & (in_run | (sources >= prompt)), CHANNELS)


@triton.jit
def _mixed(windows, weights, bias_ptr, channels, CHANNELS: tl.constexpr):
    mixed = tl.sum(windows * weights, 0, keep_dims=True)
    if bias_ptr is not None:
        mixed += tl.load(bias_ptr + channels, channels < CHANNELS, 0.0).to(tl.float32)
    return mixed


@triton.jit
def _convolve(
    x_ptr, weight_ptr, bias_ptr, out_ptr, tiles_ptr, CHANNELS: tl.constexpr, WIDTH: tl.constexpr, SILU: tl.constexpr
):
    _, tile, channels, taps, weights = _program(tiles_ptr, weight_ptr, CHANNELS, WIDTH)
    for first in range(tile[0], tile[1], _ROWS):
        tokens = first + tl.arange(0, _ROWS)[None, :, None]
        windows = _windows(x_ptr, tile, tokens, taps, channels, CHANNELS, WIDTH)
        mixed = _mixed(windows, weights, bias_ptr, channels, CHANNELS)
        if SILU:
            mixed *= tl.sigmoid(mixed)
        _store(out_ptr, mixed, tokens, channels, tokens < tile[1], CHANNELS)


@triton.jit
def _weight_gradient(
    grad_ptr, x_ptr, weight_ptr, bias_ptr, inner_ptr, sums_ptr, tiles_ptr,
    CHANNELS: tl.constexpr, WIDTH: tl.constexpr, SILU: tl.constexpr,
):  # fmt: skip
    """Leaves each tile's sums [WIDTH + 1, C], the bias's last. With SILU, `inner` gets the gradient ahead of that."""
    number, tile, channels, taps, weights = _program(tiles_ptr, weight_ptr, CHANNELS, WIDTH)
    grad_weights, grad_bias = tl.zeros(weights.shape, tl.float32), tl.zeros(channels.shape, tl.float32)
    for first in range(tile[0], tile[1], _ROWS):
        tokens = first + tl.arange(0, _ROWS)[None, :, None]
        windows = _windows(x_ptr, tile, tokens, taps, channels, CHANNELS, WIDTH)
        grad = _load(grad_ptr, tokens, channels, tokens < tile[1], CHANNELS)
        if SILU:
            mixed = _mixed(windows, weights, bias_ptr, channels, CHANNELS)
            opening = tl.sigmoid(mixed)
            grad *= opening * (1 + mixed * (1 - opening))
            _store(inner_ptr, grad, tokens, channels, tokens < tile[1], CHANNELS)
        grad_weights += tl.sum(windows * grad, 1, keep_dims=True)
        grad_bias += tl.sum(grad, 1, keep_dims=True)
    _store(sums_ptr, grad_weights, number * (WIDTH + 1) + taps, channels, taps < WIDTH, CHANNELS)
    _store(sums_ptr, grad_bias, number * (WIDTH + 1) + WIDTH, channels, True, CHANNELS)


@triton.jit
def _input_gradient(inner_ptr, weight_ptr, out_ptr, tiles_ptr, ends_ptr, CHANNELS: tl.constexpr, WIDTH: tl.constexpr):
    """A prompt's last tokens also take from the first ones of each completion, in a fixed order."""
    _, tile, channels, taps, weights = _program(tiles_ptr, weight_ptr, CHANNELS, WIDTH)
    begin, end, run_end, completions, completions_end = tile
    for first in range(begin, end, _ROWS):
        tokens = first + tl.arange(0, _ROWS)[None, :, None]
        later = _load(inner_ptr, tokens + taps, channels, (taps < WIDTH) & (tokens + taps < run_end), CHANNELS)
        total = tl.sum(later * weights, 0, keep_dims=True)
        start = tl.where(run_end - first < _ROWS + WIDTH, completions, completions_end)
        while start < completions_end:
            stop, readers = tl.load(ends_ptr + start), tokens + taps - run_end + start
            later = _load(
                inner_ptr, readers, channels, (taps < WIDTH) & (readers >= start) & (readers < stop), CHANNELS
            )
            total += tl.sum(later * weights, 0, keep_dims=True)
            start = stop
        _store(out_ptr, total, tokens, channels, tokens < end, CHANNELS)


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, tiles: SharedTiles, ends: Tensor, silu: bool) -> Tensor:
    """`weight` is [C, width], and `ends` [T] says where each token's run ends."""
    with torch.cuda.device_of(x):
        return _Convolution.apply(x.contiguous(), weight.T.flip(0).contiguous(), bias, tiles, ends, silu)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, tiles: SharedTiles, ends: Tensor, silu: bool
    ) -> Tensor:
        width, channels = weight.shape
        ctx.grid = (len(tiles.queries) * triton.cdiv(channels, _CHANNELS.value),)
        ctx.sizes = {"CHANNELS": channels, "WIDTH": width, "num_warps": 1}
        ctx.tiles, ctx.ends, ctx.silu = tiles, ends, silu
        ctx.save_for_backward(x, weight, bias)
        out = torch.empty_like(x)
        _convolve[ctx.grid](x, weight, bias, out, tiles.queries, SILU=silu, **ctx.sizes, enable_fp_fusion=True)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias = ctx.saved_tensors
        grad, tiles = grad.contiguous(), ctx.tiles
        inner = torch.empty_like(grad) if ctx.silu else grad
        sums = x.new_empty((len(tiles.queries), len(weight) + 1, x.shape[1]), dtype=torch.float32)
        grad_x = torch.empty_like(x)
        _weight_gradient[ctx.grid](
            grad, x, weight, bias, inner, sums, tiles.queries, SILU=ctx.silu, **ctx.sizes, enable_fp_fusion=True
        )
        _input_gradient[ctx.grid](inner, weight, grad_x, tiles.keys, ctx.ends, **ctx.sizes, enable_fp_fusion=True)
        sums = sums.sum(0)
        return grad_x, sums[:-1], None if bias is None else sums[-1], None, None, None
