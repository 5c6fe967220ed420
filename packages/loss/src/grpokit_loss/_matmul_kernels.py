"""The logits' matmul with the softmax in its epilogue, which saves a read and a write of them. For Hopper.

It leaves what `sweep_kernel` leaves. A tile cannot know its row's maximum, so the shift is the chosen token's score.
"""

import triton
import triton.language as tl

from grpokit_loss._kernels import finish_row, sweep_kernel

# A row whose other tokens outweigh the chosen one by more is computed again, with a shift that moves.
MOST_ODDS = tl.constexpr(2.0**48)


@triton.jit
def _logits_of(
    state: tl.tensor, weight: tl.tensor, columns: tl.tensor, valid: tl.tensor, HIDDEN: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """Some of one token's logits, without tensor cores."""
    total = tl.zeros(columns.shape, tl.float32)
    for start in range(0, HIDDEN, BLOCK):
        dims = start + tl.arange(0, BLOCK)[None, :]
        rows = tl.load(weight + columns[:, None].to(tl.int64) * HIDDEN + dims, valid[:, None] & (dims < HIDDEN), 0.0)
        total += tl.sum(rows.to(tl.float32) * tl.load(state + dims, dims < HIDDEN, 0.0).to(tl.float32), 1)
    return total.to(weight.dtype.element_ty)


@triton.jit(do_not_specialize_on_alignment=["ids"])
def chosen_kernel(
    states: tl.tensor,
    weight: tl.tensor,
    ids: tl.tensor,
    chosen: tl.tensor,
    gain: tl.tensor,
    VOCAB: tl.constexpr,
    HIDDEN: tl.constexpr,
) -> None:
    """Each chosen token's score, or NaN for an id outside the vocabulary."""
    token = tl.program_id(0).to(tl.int64) + tl.arange(0, 1)
    target = tl.load(ids + token)
    valid = (target >= 0) & (target < VOCAB)
    logit = _logits_of(states + tl.program_id(0).to(tl.int64) * HIDDEN, weight, target, valid, HIDDEN, 1024)
    tl.store(chosen + token, tl.where(valid, logit.to(tl.float32) * gain, float("nan")))


@triton.jit
def _rounded(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """fp32 values that `dtype` holds. Triton would convert them one at a time, on the unit that exp2 needs."""
    if dtype == tl.bfloat16:
        code: tl.constexpr = "{.reg .b32 p; cvt.rn.bf16x2.f32 p, $3, $2; shl.b32 $0, p, 16; and.b32 $1, p, 0xffff0000;}"
        values = tl.inline_asm_elementwise(code, "=r,=r,r,r", [values], tl.float32, is_pure=True, pack=2)
    else:
        values = values.to(dtype).to(tl.float32)
    return values


@triton.jit
def _store_odds(
    out: tl.tensor_descriptor,
    logits: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    target: tl.tensor,
    shift: tl.tensor,
    gain: tl.tensor,
    VOCAB: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns each row's sum of the odds, and of the odds times their base-2 logarithm."""
    columns = tl.arange(0, logits.shape[1])[None, :]
    # Rounded as a stored logit would be, so that the old and reference passes agree with this one.
    gaps = _rounded(logits, out.dtype) * gain - shift
    gaps = tl.where((columns < VOCAB - left) & (columns != target - left), gaps, -1e4)
    odds = tl.exp2(gaps)
    out.store([top, left], odds.to(out.dtype))
    return tl.sum(odds, 1), tl.sum(odds * gaps, 1)


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["ids"])
def odds_kernel(
    states: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    ids: tl.tensor,
    chosen: tl.tensor,
    sums: tl.tensor,
    count: tl.tensor,
    gain: tl.tensor,
    VOCAB: tl.constexpr,
    HIDDEN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Every other token's odds against the chosen one, and their two sums over each tile: [tiles, 2, count].

    Neighbouring programs share a tile of the weight, so it is read from memory once.
    """
    row_tiles = tl.cdiv(count, ROWS)
    # A counter of its own for the epilogue lets the compiler load the next tile's operands during it.
    finished = tl.program_id(0) - tl.num_programs(0)
    for tile in tl.range(tl.program_id(0), row_tiles * tl.cdiv(VOCAB, COLUMNS), tl.num_programs(0), flatten=True):
        first_row, first_column = tile % row_tiles * ROWS, tile // row_tiles * COLUMNS
        logits = tl.zeros((ROWS, COLUMNS), tl.float32)
        for step in range(tl.cdiv(HIDDEN, DEPTH)):
            logits = tl.dot(states.load([first_row, step * DEPTH]), weight.load([first_column, step * DEPTH]).T, logits)

        finished += tl.num_programs(0)
        top, left = finished % row_tiles * ROWS, finished // row_tiles * COLUMNS
        rows = top + tl.arange(0, ROWS)
        target = tl.load(ids + rows, rows < count, 0).to(tl.int32)[:, None]
        shift = tl.load(chosen + rows, rows < count, 0.0)[:, None]
        # Stored in halves, the tile leaves shared memory for one more stage of operands.
        first, second = tl.split(tl.permute(tl.reshape(logits, (ROWS, 2, COLUMNS // 2)), (0, 2, 1)))
        rest, moment = _store_odds(out, first, top, left, target, shift, gain, VOCAB)
        more, more_moment = _store_odds(out, second, top, left + COLUMNS // 2, target, shift, gain, VOCAB)
        totals = sums + finished // row_tiles * 2 * count + rows
        tl.store(totals, rest + more, rows < count)
        tl.store(totals + count, moment + more_moment, rows < count)


@triton.jit(do_not_specialize_on_alignment=["ids"])
def settle_kernel(
    out: tl.tensor,
    states: tl.tensor,
    weight: tl.tensor,
    ids: tl.tensor,
    chosen: tl.tensor,
    sums: tl.tensor,
    logprobs: tl.tensor,
    entropy: tl.tensor,
    logsumexp: tl.tensor,
    factor: tl.tensor,
    gain: tl.tensor,
    slope: tl.tensor,
    VOCAB: tl.constexpr,
    HIDDEN: tl.constexpr,
) -> None:
    """A row's statistics from its sums [2, count], or from scratch if they overflowed or are NaN."""
    token = tl.program_id(0).to(tl.int64)
    row, score = out + token * VOCAB, tl.load(chosen + token)
    rest, moment = tl.load(sums + token), tl.load(sums + tl.num_programs(0) + token)
    if (rest < MOST_ODDS) & (tl.abs(moment) < float("inf")):
        target = tl.load(ids + token)
        results = logprobs + token, entropy + token, logsumexp + token, factor + token
        finish_row(
            row + target, (target >= 0) & (target < VOCAB), results, rest, moment, score, 1.0, score, slope, True
        )
    else:
        for start in range(0, VOCAB, 32):
            columns = start + tl.arange(0, 32)
            logits = _logits_of(states + token * HIDDEN, weight, columns, columns < VOCAB, HIDDEN, 256)
            tl.store(row + columns, logits, columns < VOCAB)
        tl.debug_barrier()
        sweep_kernel(out, VOCAB, ids, logprobs, entropy, logsumexp, factor, gain, 0.0, slope, VOCAB, 1024, False, True)
