"""Unpack bitsandbytes' 4-bit weights inside a matmul, to the values that its own `dequantize_4bit` gives.

A byte holds two weights, the first in its high half. Each is an index into 16 codes, times the scale of its block.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from grpokit_generation.kernels.pdl import pdl_options, wait_for_inputs
from grpokit_generation.kernels.projection_tiles import FOUR_BIT_BLOCK, ceil_div
from grpokit_models import FourBit

_BLOCK = tl.constexpr(FOUR_BIT_BLOCK)
_SCALES_A_PROGRAM = 1024


def _look_up_code(half: str) -> str:
    """PTX from a word of 8 indices ($8), their scale ($9) and the codes ($10 on) to 8 weights in a 16-bit type.

    `prmt` looks four indices up among 8 bytes at once. So the 16 weights that a block can hold are laid out as two
    tables of their low bytes and two of their high bytes, which the assembler shares among the words of a block.
    """
    lines = [".reg .f32 c<16>;", ".reg .b32 pair<8>, low<4>, high<4>, place, table, a, b, lows, highs;"]
    lines += [f"mul.rn.f32 c{i}, ${10 + i}, $9;" for i in range(16)]
    lines += [f"cvt.rn.{half}x2.f32 pair{i}, c{2 * i + 1}, c{2 * i};" for i in range(8)]
    for i in range(4):
        lines.append(f"prmt.b32 low{i}, pair{2 * i}, pair{2 * i + 1}, 0x6420;")
        lines.append(f"prmt.b32 high{i}, pair{2 * i}, pair{2 * i + 1}, 0x7531;")
    lines.append("and.b32 place, $8, 0x77777777;")
    lines.append("shr.u32 table, $8, 1; and.b32 table, table, 0x44444444; or.b32 table, table, 0x32103210;")
    for first in (0, 4):
        for name in ("low", "high"):
            lines.append(f"prmt.b32 a, {name}0, {name}1, place; prmt.b32 b, {name}2, {name}3, place;")
            lines.append(f"prmt.b32 {name}s, a, b, table;")
        lines.append(f"prmt.b32 a, lows, highs, 0x4051; mov.b32 {{${first}, ${first + 1}}}, a;")
        lines.append(f"prmt.b32 a, lows, highs, 0x6273; mov.b32 {{${first + 2}, ${first + 3}}}, a;")
        lines.append("shr.u32 place, place, 16; shr.u32 table, table, 16;")
    return "{ " + " ".join(lines) + " }"


_BF16, _FP16 = tl.constexpr(_look_up_code("bf16")), tl.constexpr(_look_up_code("f16"))
_REGISTERS = tl.constexpr("=h," * 8 + "r" + ",f" * 17)
_HALVES = tl.constexpr((tl.int16,) * 8)


@triton.jit
def load_codes(ptr):
    return (
        tl.load(ptr), tl.load(ptr + 1), tl.load(ptr + 2), tl.load(ptr + 3),
        tl.load(ptr + 4), tl.load(ptr + 5), tl.load(ptr + 6), tl.load(ptr + 7),
        tl.load(ptr + 8), tl.load(ptr + 9), tl.load(ptr + 10), tl.load(ptr + 11),
        tl.load(ptr + 12), tl.load(ptr + 13), tl.load(ptr + 14), tl.load(ptr + 15),
    )  # fmt: skip


@triton.jit
def _permuted(words, scales, codes, dtype: tl.constexpr):
    code: tl.constexpr = _BF16 if dtype == tl.bfloat16 else _FP16
    inputs = (words, scales) + codes  # noqa: RUF005 - Triton 3.6 cannot unpack a tuple into another
    a, b, c, d, e, f, g, h = tl.inline_asm_elementwise(code, _REGISTERS, inputs, _HALVES, is_pure=True, pack=1)
    # Each join adds the fastest dimension so far, so this is the order a to h.
    joined = tl.join(tl.join(tl.join(a, e), tl.join(c, g)), tl.join(tl.join(b, f), tl.join(d, h)))
    return joined.to(dtype, bitcast=True)


@triton.jit
def _gathered(words, scales, codes_ptr, dtype: tl.constexpr):
    """The same without PTX, as Triton's interpreter needs it."""
    indices = words[:, :, :, None] >> 4 * (tl.arange(0, 8) ^ 1)[None, None, None, :] & 15
    return (tl.load(codes_ptr + indices) * scales[:, :, :, None]).to(dtype)


@triton.jit
def unpack(
    words_ptr, scales_ptr, codes_ptr, codes, lines, depth, start, end,
    dtype: tl.constexpr, INPUTS: tl.constexpr, PTX: tl.constexpr,
):  # fmt: skip
    """[lines, INPUTS] from input `start` on, with zeros from `end` on."""
    BLOCKS: tl.constexpr = INPUTS // _BLOCK
    WORDS: tl.constexpr = _BLOCK // 8
    blocks = start // _BLOCK + tl.arange(0, BLOCKS)[None, :, None]
    places, inside = lines[:, None, None] * (depth // _BLOCK) + blocks, blocks < end // _BLOCK
    words = tl.load(words_ptr + places * WORDS + tl.arange(0, WORDS)[None, None, :], inside, 0)
    scales = tl.load(scales_ptr + places, inside, 0.0)
    weights = _permuted(words, scales, codes, dtype) if PTX else _gathered(words, scales, codes_ptr, dtype)
    return tl.reshape(weights, (lines.shape[0], INPUTS))


def has_ptx(dtype: torch.dtype) -> bool:
    return dtype.itemsize == 2 and torch.version.hip is None and not triton.knobs.runtime.interpret


@triton.jit(do_not_specialize=["count", "block"])
def _unpack_scales(
    out_ptr, packed_ptr, codes_ptr, scales_ptr, offset_ptr, count, block, SIZE: tl.constexpr, PDL: tl.constexpr
):
    places = tl.program_id(0) * SIZE + tl.arange(0, SIZE)
    codes = tl.load(codes_ptr + tl.load(packed_ptr + places, places < count, 0).to(tl.int32))
    outer = tl.load(scales_ptr + places // block, places < count, 0.0)
    # A plain product would be fused with the sum, where bitsandbytes rounds each.
    scales = tl.fma(codes, outer, 0.0) + tl.load(offset_ptr)
    wait_for_inputs(PDL)
    tl.store(out_ptr + places, scales, places < count)


def can_unpack(weights: Sequence[FourBit]) -> bool:
    """Whether one launch of the matmul kernel can unpack all these weights."""
    if not _is_worthwhile(weights[0].dtype):
        return False
    return len({weight.state.quant_type for weight in weights}) == 1 and all(map(_has_the_usual_form, weights))


def operands(weights: Sequence[FourBit]) -> tuple[Tensor | None, ...]:
    """The codes, and the scales of three layers."""
    if not weights:
        return (None,) * 4
    scales = [_scales_of(weight) for weight in weights]
    return weights[0].state.code, *(*scales, scales[0], scales[0])[:3]


def _is_worthwhile(dtype: torch.dtype) -> bool:
    """On a GPU, gathering the codes would spill registers."""
    return has_ptx(dtype) or triton.knobs.runtime.interpret


def _has_the_usual_form(weight: FourBit) -> bool:
    state = weight.state
    floats = (
        [state.code, state.state2.code, state.state2.absmax, state.offset]
        if state.nested
        else [state.code, state.absmax]
    )
    in_whole_blocks = state.blocksize == FOUR_BIT_BLOCK and weight.shape[1] % FOUR_BIT_BLOCK == 0
    in_place = all(tensor.dtype == torch.float32 and tensor.device == weight.packed.device for tensor in floats)
    return in_whole_blocks and in_place and weight.packed.data_ptr() % 16 == 0


def _scales_of(weight: FourBit) -> Tensor:
    """Scales that are quantised themselves are unpacked for one matmul at a time, so they go on saving memory."""
    state = weight.state
    if not state.nested:
        return state.absmax
    out, inner = torch.empty_like(state.absmax, dtype=torch.float32), state.state2
    _unpack_scales[(ceil_div(len(out), _SCALES_A_PROGRAM),)](
        out, state.absmax, inner.code, inner.absmax, state.offset, len(out), inner.blocksize,
        SIZE=_SCALES_A_PROGRAM, **pdl_options(out.device), enable_fp_fusion=True,
    )  # fmt: skip
    return out
