"""From logits to appended tokens in Triton, by the method that `draws` describes and with the same noise.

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
from grpokit_generation.rows import RowTable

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
def _load(logits_ptr, seen_ptr, slot, tokens, VOCAB: tl.constexpr, PENALTY: tl.constexpr):
    """A row's logits before and after the repetition penalty."""
    logits = tl.load(logits_ptr + tokens, tokens < VOCAB, float("-inf")).to(tl.float32)
    penalised = logits
    if PENALTY != 1:
        seen = tl.load(seen_ptr + slot * VOCAB + tokens, tokens < VOCAB, 0) != 0
        penalised = tl.where(seen, tl.where(logits < 0, logits * PENALTY, logits / PENALTY), logits)
    return logits, penalised


@triton.jit
def _float_at(rank):
    """The float32 that is the rank-th of all 2**32, counted from the most negative."""
    bits = tl.where(rank >= 2**31, rank - 2**31, 2**31 - 1 - rank - 2**31)
    return bits.to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def _search(
    logits_ptr, seen_ptr, slot, floor, peak, temperature, target,
    VOCAB: tl.constexpr, PENALTY: tl.constexpr, BITS: tl.constexpr, BY_MASS: tl.constexpr,
):  # fmt: skip
    """The highest threshold that keeps `target` tokens, or that share of the mass above `floor`. Two bits a pass."""
    rank = tl.zeros([], tl.int64)
    step = tl.full([], 2**30, tl.int64)
    for _ in range(BITS // 2):
        low, middle, high = _float_at(rank + step), _float_at(rank + 2 * step), _float_at(rank + 3 * step)
        whole = tl.zeros([_SEARCH_BLOCK], tl.float32)
        above_low, above_middle, above_high = whole, whole, whole
        for start in range(0, VOCAB, _SEARCH_BLOCK):
            logits = _load(logits_ptr, seen_ptr, slot, start + tl.arange(0, _SEARCH_BLOCK), VOCAB, PENALTY)[1]
            weights = tl.full([_SEARCH_BLOCK], 1.0, tl.float32)
            if BY_MASS:
                weights = tl.where(logits >= floor, tl.exp((logits - peak) * (1 / temperature)), 0.0)
                whole += weights
            above_low += tl.where(logits >= low, weights, 0.0)
            above_middle += tl.where(logits >= middle, weights, 0.0)
            above_high += tl.where(logits >= high, weights, 0.0)
        needed = target * tl.sum(whole, 0) if BY_MASS else target
        rank += tl.where(tl.sum(above_low, 0) >= needed, step, 0)
        rank += tl.where(tl.sum(above_middle, 0) >= needed, step, 0)
        rank += tl.where(tl.sum(above_high, 0) >= needed, step, 0)
        step = step >> 2
    found = _float_at(rank)
    return tl.where(found > floor, found, floor)  # The lowest ranks are NaNs, and mean that everything is kept.


@triton.jit
def _find_thresholds(
    logits_ptr, row_stride, slots_ptr, done_ptr, seen_ptr, thresholds_ptr, temperature,
    VOCAB: tl.constexpr, PENALTY: tl.constexpr, BITS: tl.constexpr,
    TOP_K: tl.constexpr, TOP_P: tl.constexpr, MIN_P_GAP: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0)
    slot = tl.load(slots_ptr + row)
    if tl.load(done_ptr + slot) != 0:
        return
    logits_ptr += row.to(tl.int64) * row_stride
    peaks = tl.full([_SEARCH_BLOCK], float("-inf"), tl.float32)
    for start in range(0, VOCAB, _SEARCH_BLOCK):
        logits = _load(logits_ptr, seen_ptr, slot, start + tl.arange(0, _SEARCH_BLOCK), VOCAB, PENALTY)[1]
        peaks = tl.maximum(peaks, logits)
    peak = tl.max(peaks, 0)
    floor = tl.full([], float("-inf"), tl.float32)
    if TOP_K > 0:
        floor = _search(logits_ptr, seen_ptr, slot, floor, peak, temperature, TOP_K, VOCAB, PENALTY, BITS, False)
    if TOP_P < 1:
        floor = _search(logits_ptr, seen_ptr, slot, floor, peak, temperature, TOP_P, VOCAB, PENALTY, BITS, True)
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
    logits_ptr, row_stride, slots_ptr, done_ptr, seen_ptr, thresholds_ptr, masses_ptr, temperature,
    VOCAB: tl.constexpr, PENALTY: tl.constexpr,
):  # fmt: skip
    """A chunk's log-mass at the temperature alone, and after the penalty and the filters."""
    row, chunk = tl.program_id(0), tl.program_id(1)
    slot = tl.load(slots_ptr + row)
    if tl.load(done_ptr + slot) != 0:
        return
    tokens = chunk * _CHUNK + tl.arange(0, _CHUNK)
    logits, penalised = _load(logits_ptr + row.to(tl.int64) * row_stride, seen_ptr, slot, tokens, VOCAB, PENALTY)
    plain = _log_sum_exp(logits * (1 / temperature))
    kept = plain
    if PENALTY != 1 or thresholds_ptr is not None:
        kept = _log_sum_exp(_kept_scores(penalised, thresholds_ptr, row, temperature))
    masses_ptr += 2 * (row * tl.num_programs(1) + chunk)
    tl.store(masses_ptr, plain)
    tl.store(masses_ptr + 1, kept)


@triton.jit(do_not_specialize=["max_new_tokens"])
def _draw_and_append(
    logits_ptr, row_stride, slots_ptr, done_ptr, seen_ptr, thresholds_ptr, masses_ptr, temperature,
    key_ptr, count_ptr, token_ptr, position_ptr, is_stop_ptr, tokens_ptr, logprobs_ptr, max_new_tokens,
    VOCAB: tl.constexpr, PENALTY: tl.constexpr, CHUNKS: tl.constexpr, BLOCK_CHUNKS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0)
    slot = tl.load(slots_ptr + row)
    if tl.load(done_ptr + slot) != 0:
        return
    logits_ptr += row.to(tl.int64) * row_stride
    count, position = tl.load(count_ptr + slot), tl.load(position_ptr + slot)
    state = _split_mix(tl.load(key_ptr + slot), count)

    chunks = tl.arange(0, BLOCK_CHUNKS)
    plain = tl.load(masses_ptr + 2 * (row * CHUNKS + chunks), chunks < CHUNKS, float("-inf"))
    kept = tl.load(masses_ptr + 2 * (row * CHUNKS + chunks) + 1, chunks < CHUNKS, float("-inf"))
    start = tl.argmax(kept + _gumbel(state, chunks + _CHUNK), 0) * _CHUNK
    inside = tl.arange(0, _CHUNK)
    penalised = _load(logits_ptr, seen_ptr, slot, start + inside, VOCAB, PENALTY)[1]
    scores = _kept_scores(penalised, thresholds_ptr, row, temperature)
    # NaN logits can make any index win, and the token must still be one that the embedding has.
    token = tl.minimum(start + tl.argmax(scores + _gumbel(state, inside), 0), VOCAB - 1)
    logprob = tl.load(logits_ptr + token).to(tl.float32) * (1 / temperature) - _log_sum_exp(plain)
    done = (tl.load(is_stop_ptr + token) != 0) | (count + 1 == max_new_tokens)

    tl.debug_barrier()  # Every warp has read the row's state before one thread overwrites it.
    tl.store(tokens_ptr + slot * max_new_tokens + count, token)
    tl.store(logprobs_ptr + slot * max_new_tokens + count, logprob)
    if PENALTY != 1:
        tl.store(seen_ptr + slot * VOCAB + token, 1)
    tl.store(token_ptr + slot, token)
    tl.store(position_ptr + slot, position + 1)
    tl.store(count_ptr + slot, count + 1)
    tl.store(done_ptr + slot, done.to(tl.int64))


def advance(table: RowTable, batch_slots: Tensor, logits: Tensor) -> None:
    """Draw and append a token for each batch slot that is not done, without a word to the host."""
    config, rows = table.config, table.rows
    logits = logits if logits.stride(1) == 1 else logits.contiguous()
    size, vocab = logits.shape
    chunks = triton.cdiv(vocab, draws.CHUNK)
    seen = None if table.seen is None else table.seen.view(torch.uint8)
    inputs = logits, logits.stride(0), batch_slots, rows.done, seen
    constants = {"VOCAB": vocab, "PENALTY": config.repetition_penalty}
    top_k = config.top_k if config.top_k < vocab else 0
    thresholds = None
    if top_k or config.top_p < 1 or config.min_p:
        thresholds = logits.new_empty(size, dtype=torch.float32)
        _find_thresholds[(size,)](
            *inputs, thresholds, config.temperature, **constants,
            BITS=16 if logits.dtype == torch.bfloat16 and seen is None else 32, TOP_K=top_k, TOP_P=config.top_p,
            MIN_P_GAP=config.temperature * math.log(config.min_p) if config.min_p else None, num_warps=16,
            enable_fp_fusion=True,
        )  # fmt: skip
    masses = logits.new_empty((size, chunks, 2), dtype=torch.float32)
    _weigh_chunks[size, chunks](
        *inputs, thresholds, masses, config.temperature, **constants, num_warps=4, enable_fp_fusion=True
    )
    _draw_and_append[(size,)](
        *inputs, thresholds, masses, config.temperature,
        rows.key, rows.count, rows.token, rows.position, table.is_stop.view(torch.uint8), table.tokens, table.logprobs,
        config.max_new_tokens, **constants, CHUNKS=chunks, BLOCK_CHUNKS=max(2, triton.next_power_of_2(chunks)),
        num_warps=16, enable_fp_fusion=True,
    )  # fmt: skip
