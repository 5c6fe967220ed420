"""From logits to tokens in Triton, by the method that `draws` describes and with the same noise.

Every filter keeps the logits above some threshold, so one number a row stands for all of them and nothing is sorted.
"""

# Triton reads annotations as instructions to its compiler, so kernels carry only those.
# mypy: allow-untyped-defs, allow-incomplete-defs

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from grpokit_generation import draws
from grpokit_generation.kernels.pdl import pdl_options, wait_for_inputs
from grpokit_generation.kernels.records import CONTEXT, COUNT, MAX_DRAFT, RECORD
from grpokit_generation.rows import RowTable
from grpokit_generation.steps import Step

_CHUNK = tl.constexpr(draws.CHUNK)
_GAMMA = tl.constexpr(draws.GAMMA)
_MIX_1 = tl.constexpr(draws.MIX_1)
_MIX_2 = tl.constexpr(draws.MIX_2)
_SEARCH_BLOCK = tl.constexpr(8192)


@triton.jit
def _shift(bits, BY: tl.constexpr):
    return (bits >> BY) & ((1 << (64 - BY)) - 1)


@triton.jit
def _split_mix(state, index):
    bits = state + (index.to(tl.int64) + 1) * _GAMMA
    bits = (bits ^ _shift(bits, 30)) * _MIX_1
    bits = (bits ^ _shift(bits, 27)) * _MIX_2
    return bits ^ _shift(bits, 31)


@triton.jit
def _gumbel(state, candidates):
    uniform = (_shift(_split_mix(state, candidates), 12).to(tl.float64) + 0.5) * (2.0**-52)
    return -tl.log(-tl.log(uniform)).to(tl.float32)


@triton.jit
def _log_sum_exp(scores):
    peak = tl.max(scores, 0)
    peak = tl.where(peak == float("-inf"), 0.0, peak)
    return peak + tl.log(tl.sum(tl.exp(scores - peak), 0))


@triton.jit
def _depth(step, row):
    """How many drafts a token follows, itself included. It is negative for one that draws nothing."""
    slots_ptr, widths_ptr, numbers_ptr, records_ptr, _, _, _ = step
    count = tl.load(records_ptr + tl.load(slots_ptr + row) * RECORD + COUNT)
    return tl.where(tl.load(widths_ptr + row) > 0, tl.load(numbers_ptr + row) - count, -1)


@triton.jit
def _load(logits_ptr, step, row, tokens, VOCAB: tl.constexpr, PENALTY: tl.constexpr):
    """A token's logits before and after the repetition penalty, which also covers the drafts up to that token."""
    logits = tl.load(logits_ptr + tokens, tokens < VOCAB, float("-inf")).to(tl.float32)
    penalised = logits
    if PENALTY != 1:
        slots_ptr, _, numbers_ptr, _, text_ptr, text_width, seen_ptr = step
        slot, depth = tl.load(slots_ptr + row), _depth(step, row)
        seen = tl.load(seen_ptr + slot * VOCAB + tokens, tokens < VOCAB, 0) != 0
        own_ptr = text_ptr + slot * text_width + CONTEXT - 1 + tl.load(numbers_ptr + row)
        for back in tl.static_range(MAX_DRAFT):
            seen |= tokens == tl.load(own_ptr - back, back < depth, -1)
        penalised = tl.where(seen, tl.where(logits < 0, logits * PENALTY, logits / PENALTY), logits)
    return logits, penalised


@triton.jit
def _float_at(rank):
    """The float32 that is the rank-th of all 2**32, counted from the most negative."""
    bits = tl.where(rank >= 2**31, rank - 2**31, 2**31 - 1 - rank - 2**31)
    return bits.to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def _search(
    logits_ptr, step, row, floor, peak, temperature, target,
    VOCAB: tl.constexpr, PENALTY: tl.constexpr, BITS: tl.constexpr, BY_MASS: tl.constexpr,
):  # fmt: skip
    """The highest threshold that keeps `target` tokens, or that share of the mass above `floor`. Two bits a pass."""
    rank = tl.zeros([], tl.int64)
    jump = tl.full([], 2**30, tl.int64)
    for _ in range(BITS // 2):
        low, middle, high = _float_at(rank + jump), _float_at(rank + 2 * jump), _float_at(rank + 3 * jump)
        whole = tl.zeros([_SEARCH_BLOCK], tl.float32)
        above_low, above_middle, above_high = whole, whole, whole
        for start in range(0, VOCAB, _SEARCH_BLOCK):
            logits = _load(logits_ptr, step, row, start + tl.arange(0, _SEARCH_BLOCK), VOCAB, PENALTY)[1]
            weights = tl.full([_SEARCH_BLOCK], 1.0, tl.float32)
            if BY_MASS:
                weights = tl.where(logits >= floor, tl.exp((logits - peak) * (1 / temperature)), 0.0)
                whole += weights
            above_low += tl.where(logits >= low, weights, 0.0)
            above_middle += tl.where(logits >= middle, weights, 0.0)
            above_high += tl.where(logits >= high, weights, 0.0)
        needed = target * tl.sum(whole, 0) if BY_MASS else target
        rank += tl.where(tl.sum(above_low, 0) >= needed, jump, 0)
        rank += tl.where(tl.sum(above_middle, 0) >= needed, jump, 0)
        rank += tl.where(tl.sum(above_high, 0) >= needed, jump, 0)
        jump = jump >> 2
    found = _float_at(rank)
    return tl.where(found > floor, found, floor)  # The lowest ranks are NaNs, and mean that everything is kept.


@triton.jit
def _find_thresholds(
    logits_ptr, row_stride, step, thresholds_ptr, temperature,
    VOCAB: tl.constexpr, PENALTY: tl.constexpr, BITS: tl.constexpr,
    TOP_K: tl.constexpr, TOP_P: tl.constexpr, MIN_P_GAP: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0)
    if _depth(step, row) < 0:
        return
    logits_ptr += row.to(tl.int64) * row_stride
    peaks = tl.full([_SEARCH_BLOCK], float("-inf"), tl.float32)
    for start in range(0, VOCAB, _SEARCH_BLOCK):
        logits = _load(logits_ptr, step, row, start + tl.arange(0, _SEARCH_BLOCK), VOCAB, PENALTY)[1]
        peaks = tl.maximum(peaks, logits)
    peak = tl.max(peaks, 0)
    floor = tl.full([], float("-inf"), tl.float32)
    if TOP_K > 0:
        floor = _search(logits_ptr, step, row, floor, peak, temperature, TOP_K, VOCAB, PENALTY, BITS, False)
    if TOP_P < 1:
        floor = _search(logits_ptr, step, row, floor, peak, temperature, TOP_P, VOCAB, PENALTY, BITS, True)
    if MIN_P_GAP is not None:
        floor = tl.maximum(floor, peak + MIN_P_GAP)
    tl.store(thresholds_ptr + row, tl.minimum(floor, peak))


@triton.jit
def _kept_scores(penalised, thresholds_ptr, row, temperature):
    if thresholds_ptr is not None:
        penalised = tl.where(penalised >= tl.load(thresholds_ptr + row), penalised, float("-inf"))
    return penalised * (1 / temperature)


@triton.jit
def _weigh_chunks(
    logits_ptr, row_stride, step, thresholds_ptr, masses_ptr, temperature,
    VOCAB: tl.constexpr, PENALTY: tl.constexpr,
):  # fmt: skip
    """A chunk's log-mass at the temperature alone, and after the penalty and the filters."""
    row, chunk = tl.program_id(0), tl.program_id(1)
    if _depth(step, row) < 0:
        return
    tokens = chunk * _CHUNK + tl.arange(0, _CHUNK)
    logits, penalised = _load(logits_ptr + row.to(tl.int64) * row_stride, step, row, tokens, VOCAB, PENALTY)
    plain = _log_sum_exp(logits * (1 / temperature))
    kept = plain
    if PENALTY != 1 or thresholds_ptr is not None:
        kept = _log_sum_exp(_kept_scores(penalised, thresholds_ptr, row, temperature))
    masses_ptr += 2 * (row * tl.num_programs(1) + chunk)
    tl.store(masses_ptr, plain)
    tl.store(masses_ptr + 1, kept)


@triton.jit
def _draw(
    logits_ptr, row_stride, step, thresholds_ptr, masses_ptr, temperature, keys_ptr, tokens_ptr, logprobs_ptr,
    VOCAB: tl.constexpr, PENALTY: tl.constexpr, CHUNKS: tl.constexpr, BLOCK_CHUNKS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0)
    if _depth(step, row) < 0:
        return
    slots_ptr, _, numbers_ptr, _, _, _, _ = step
    state = _split_mix(tl.load(keys_ptr + tl.load(slots_ptr + row)), tl.load(numbers_ptr + row))
    chunks, inside = tl.arange(0, BLOCK_CHUNKS), tl.arange(0, _CHUNK)
    chunk_noise, noise = _gumbel(state, chunks + _CHUNK), _gumbel(state, inside)
    wait_for_inputs(PDL)
    logits_ptr += row.to(tl.int64) * row_stride
    plain = tl.load(masses_ptr + 2 * (row * CHUNKS + chunks), chunks < CHUNKS, float("-inf"))
    kept = tl.load(masses_ptr + 2 * (row * CHUNKS + chunks) + 1, chunks < CHUNKS, float("-inf"))
    start = tl.argmax(kept + chunk_noise, 0) * _CHUNK
    penalised = _load(logits_ptr, step, row, start + inside, VOCAB, PENALTY)[1]
    scores = _kept_scores(penalised, thresholds_ptr, row, temperature)
    # NaN logits can make any index win, and the token must still be one that the embedding has.
    token = tl.minimum(start + tl.argmax(scores + noise, 0), VOCAB - 1)
    tl.store(tokens_ptr + row, token)
    tl.store(logprobs_ptr + row, tl.load(logits_ptr + token).to(tl.float32) * (1 / temperature) - _log_sum_exp(plain))


def draw(table: RowTable, step: Step, logits: Tensor) -> tuple[Tensor, Tensor]:
    """The token that each of the step's tokens draws if the drafts before it hold, and its log-prob."""
    config = table.config
    logits = logits if logits.stride(1) == 1 else logits.contiguous()
    size, vocab = logits.shape
    chunks = triton.cdiv(vocab, draws.CHUNK)
    seen = (table.is_stop if table.seen is None else table.seen).view(torch.uint8)  # Only a penalty reads it.
    rows = step.slots, step.widths, step.numbers, table.records, table.text, table.text.shape[1], seen
    inputs = logits, logits.stride(0), rows
    constants = {"VOCAB": vocab, "PENALTY": config.repetition_penalty}
    top_k = config.top_k if config.top_k < vocab else 0
    thresholds = None
    if top_k or config.top_p < 1 or config.min_p:
        thresholds = logits.new_empty(size, dtype=torch.float32)
        _find_thresholds[(size,)](
            *inputs, thresholds, config.temperature, **constants,
            BITS=16 if logits.dtype == torch.bfloat16 and table.seen is None else 32, TOP_K=top_k, TOP_P=config.top_p,
            MIN_P_GAP=config.temperature * math.log(config.min_p) if config.min_p else None, num_warps=16,
            enable_fp_fusion=True,
        )  # fmt: skip
    masses = logits.new_empty((size, chunks, 2), dtype=torch.float32)
    _weigh_chunks[size, chunks](
        *inputs, thresholds, masses, config.temperature, **constants, num_warps=4, enable_fp_fusion=True
    )
    tokens, logprobs = logits.new_empty(size, dtype=torch.int32), logits.new_empty(size, dtype=torch.float32)
    _draw[(size,)](
        *inputs, thresholds, masses, config.temperature, table.keys, tokens, logprobs, **constants,
        CHUNKS=chunks, BLOCK_CHUNKS=max(2, triton.next_power_of_2(chunks)), num_warps=16,
        **pdl_options(logits.device), enable_fp_fusion=True,
    )  # fmt: skip
    return tokens, logprobs
