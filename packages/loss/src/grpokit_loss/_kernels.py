"""Triton kernels over the vocabulary. One program handles one token, and no argument depends on the token count.

Scores are kept in base 2, for exp2: `gain * logit`, or `gain * tanh(squash * logit)` with a cap.
"""

import triton
import triton.language as tl

LN2 = tl.constexpr(0.6931471805599453)
# How far a score may exceed the shift before the shift moves. 2**32 is far inside the range of fp32 and bf16.
HEADROOM = tl.constexpr(32.0)


@triton.jit
def _scores(logits: tl.tensor, gain: tl.tensor, squash: tl.tensor, CAPPED: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The scores and the derivative of the cap's tanh."""
    values = logits.to(tl.float32)
    bend = 1.0
    if CAPPED:
        values = 1.0 - 2.0 / (tl.exp(tl.minimum(2.0 * squash * values, 80.0, tl.PropagateNan.ALL)) + 1.0)
        bend = 1.0 - values * values
    return values * gain, bend


@triton.jit
def _fold(values: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """Sum the eight neighbours that one thread holds, which keeps running sums in few registers."""
    return tl.sum(tl.reshape(values, (BLOCK // 8, 8)), 1)


@triton.jit
def finish_row(
    entry: tl.tensor,
    valid: tl.tensor,
    results: tl.tuple,
    rest: tl.tensor,
    moment: tl.tensor,
    chosen: tl.tensor,
    chosen_bend: tl.tensor,
    shift: tl.tensor,
    slope: tl.tensor,
    WRITE: tl.constexpr,
) -> None:
    """Store a row's results, given the sums over its other tokens. With WRITE, also the chosen token's `entry`."""
    logprob, entropy, logsumexp, factor = results
    gap = chosen - shift
    total = rest + tl.exp2(gap)
    log_total = tl.log2(total)
    mean_gap = (moment + tl.exp2(gap) * tl.maximum(gap, -1e4)) / total
    tl.store(logprob, (gap - log_total) * LN2)
    tl.store(entropy, (log_total - mean_gap) * LN2)
    tl.store(logsumexp, (shift + log_total) * LN2)
    if WRITE:
        # The chosen entry usually dominates the gradient, so the factor makes up for its rounding.
        exact = rest * chosen_bend
        rounded = exact.to(entry.dtype.element_ty).to(tl.float32)
        repair = tl.where(exact > 1e-30, exact / tl.maximum(rounded, 1e-31), 1.0)
        tl.store(factor, -slope * repair / total)
        tl.debug_barrier()  # another thread may have written this column before
        tl.store(entry, (-rounded).to(entry.dtype.element_ty), mask=valid)


@triton.jit(do_not_specialize_on_alignment=["ids"])
def sweep_kernel(
    logits: tl.tensor,
    stride: tl.tensor,
    ids: tl.tensor,
    logprobs: tl.tensor,
    entropy: tl.tensor,
    logsumexp: tl.tensor,
    factor: tl.tensor,
    gain: tl.tensor,
    squash: tl.tensor,
    slope: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    CAPPED: tl.constexpr,
    WRITE: tl.constexpr,
) -> None:
    """Reduce a row in one read. With WRITE, the same pass leaves the log-prob's gradient there, up to `factor`.

    Writing needs the softmax's shift before the row's maximum is known. The chosen token's score serves, as it is
    nearly always within HEADROOM of the maximum. When it is not, the shift moves and what was written is rescaled.
    """
    token = tl.program_id(0).to(tl.int64)
    row = logits + token * stride
    target = tl.load(ids + token)
    valid = (target >= 0) & (target < VOCAB)
    target = target.to(tl.int32)
    chosen, chosen_bend = _scores(tl.load(row + target, mask=valid, other=float("nan")), gain, squash, CAPPED)
    shift = tl.maximum(chosen, -1e30)
    lanes = tl.arange(0, BLOCK)
    others = tl.zeros((BLOCK // 8,), tl.float32)
    moment = tl.zeros((BLOCK // 8,), tl.float32)
    ahead = tl.load(row + lanes, mask=lanes < VOCAB, other=0.0)
    tl.debug_barrier()  # every thread has the chosen logit before any overwrites it

    for start in range(0, VOCAB, BLOCK):
        columns = start + lanes
        scores, bend = _scores(ahead, gain, squash, CAPPED)
        # Loading a block ahead hides the memory's latency behind the reduction below.
        ahead = tl.load(row + BLOCK + columns, mask=columns < VOCAB - BLOCK, other=0.0)
        scores = tl.where((columns < VOCAB) & (columns != target), scores, -float("inf"))
        top = tl.max(scores, 0)
        if top > shift + HEADROOM:
            shrink = tl.exp2(shift - top)
            moment = moment * shrink + others * (shrink * (shift - top))
            others *= shrink
            shift = top
            if WRITE:
                tl.debug_barrier()
                for earlier in range(0, start, BLOCK):
                    written = row + earlier + lanes
                    tl.store(written, (tl.load(written).to(tl.float32) * shrink).to(logits.dtype.element_ty))
        gaps = scores - shift
        odds = tl.exp2(gaps)
        others += _fold(odds, BLOCK)
        moment += _fold(odds * tl.maximum(gaps, -1e4), BLOCK)
        if WRITE:
            tl.store(row + columns, (odds * bend).to(logits.dtype.element_ty), mask=columns < VOCAB)

    results = logprobs + token, entropy + token, logsumexp + token, factor + token
    rest, moments = tl.sum(others, 0), tl.sum(moment, 0)
    finish_row(row + target, valid, results, rest, moments, chosen, chosen_bend, shift, slope, WRITE)


@triton.jit(do_not_specialize_on_alignment=["ids", "entropy", "logsumexp", "grad_logprob", "grad_entropy"])
def gradient_kernel(
    logits: tl.tensor,
    stride: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    ids: tl.tensor,
    entropy: tl.tensor,
    logsumexp: tl.tensor,
    grad_logprob: tl.tensor,
    grad_entropy: tl.tensor,
    gain: tl.tensor,
    squash: tl.tensor,
    slope: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    CAPPED: tl.constexpr,
    ENTROPY: tl.constexpr,
) -> None:
    """One block of one token's gradient, from its statistics and the gradients of its log-prob and entropy."""
    blocks: tl.constexpr = (VOCAB + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // blocks).to(tl.int64)
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    raw = tl.load(logits + token * stride + columns, mask=columns < VOCAB, other=-float("inf"))
    scores, bend = _scores(raw, gain, squash, CAPPED)
    log2_probs = scores - tl.load(logsumexp + token) / LN2
    probs = tl.exp2(log2_probs)

    upstream = tl.load(grad_logprob + token) * slope
    used = upstream != 0
    result = upstream * tl.where(columns == tl.load(ids + token).to(tl.int32), 1.0 - probs, -probs)
    if ENTROPY:
        upstream = tl.load(grad_entropy + token) * slope
        used = used | (upstream != 0)
        result -= upstream * probs * (tl.maximum(log2_probs, -1e4) * LN2 + tl.load(entropy + token))
    result = tl.where(used, result * bend, 0.0)
    tl.store(out + token * out_stride + columns, result.to(out.dtype.element_ty), mask=columns < VOCAB)


@triton.jit(do_not_specialize=["eights"])
def weigh_kernel(
    states: tl.tensor, scalars: tl.tensor, out: tl.tensor, eights: tl.tensor, width: tl.tensor, TILE: tl.constexpr
) -> None:
    """`out = (states * scalars).T`, for `8 * eights` tokens."""
    tokens = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)[:, None]
    dims = tl.program_id(1).to(tl.int64) * TILE + tl.arange(0, TILE)[None, :]
    inside = (tokens < 8 * eights) & (dims < width)
    values = tl.load(states + tokens * width + dims, inside).to(tl.float32)
    values *= tl.load(scalars + tokens, tokens < 8 * eights)
    tl.store(out + dims * (8 * eights) + tokens, values.to(out.dtype.element_ty), inside)


@triton.jit
def rescale_kernel(values: tl.tensor, factor: tl.tensor, out: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    scaled = tl.load(values + offsets, mask=offsets < count).to(tl.float32) * tl.load(factor)
    tl.store(out + offsets, scaled.to(out.dtype.element_ty), mask=offsets < count)
