"""Triton kernels in which a tile of queries attends to its prompt and its own run in one pass.

A tile lies inside one run, and `SharedTiles` says what it sees. Scores and log-sum-exps are in base 2.
"""

# Triton reads annotations as instructions to its compiler, so kernels carry only those.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _tile(tiles_ptr):
    entry = tiles_ptr + 5 * tl.program_id(1)
    return tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3), tl.load(entry + 4)


@triton.jit
def _rows(tensor_ptr, first, head, COUNT: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr):
    """Pointers to one head's [COUNT, DIM] of a tensor [T, HEADS, DIM]."""
    offsets = tl.arange(0, COUNT)[:, None] * (HEADS * DIM) + tl.arange(0, DIM)[None, :]
    return tensor_ptr + (first.to(tl.int64) * HEADS + head) * DIM + offsets


@triton.jit
def _key_block(block, prompt, prompt_end, run, end, KEYS: tl.constexpr):
    """The first key of a block and the end of its run. The prompt's blocks come first."""
    in_run = block - tl.cdiv(prompt_end - prompt, KEYS)
    return tl.where(in_run < 0, prompt + block * KEYS, run + in_run * KEYS), tl.where(in_run < 0, prompt_end, end)


@triton.jit(do_not_specialize=["tokens"])
def attend(
    q_ptr, k_ptr, v_ptr, sinks_ptr, out_ptr, lse_ptr, tiles_ptr, tokens, scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    head, kv_head = tl.program_id(0), tl.program_id(0) // (HEADS // KV_HEADS)
    first, end, run, prompt, prompt_end = _tile(tiles_ptr)
    queries, gain = first + tl.arange(0, QUERIES), scale * _LOG2_E
    q = tl.load(_rows(q_ptr, first, head, QUERIES, HEADS, DIM), (queries < end)[:, None], 0.0)
    peak = tl.full([QUERIES], float("-inf"), tl.float32)
    total = tl.zeros([QUERIES], tl.float32)
    if sinks_ptr is not None:  # like a first key whose value is zero
        peak, total = total + tl.load(sinks_ptr + head).to(tl.float32) * _LOG2_E, total + 1
    mixed = tl.zeros([QUERIES, DIM], tl.float32)
    for block in range(tl.cdiv(prompt_end - prompt, KEYS) + tl.cdiv(end - run, KEYS)):
        start, stop = _key_block(block, prompt, prompt_end, run, end, KEYS)
        keys = tl.arange(0, KEYS)
        k = tl.load(_rows(k_ptr, start, kv_head, KEYS, KV_HEADS, DIM), (keys < stop - start)[:, None], 0.0)
        v = tl.load(_rows(v_ptr, start, kv_head, KEYS, KV_HEADS, DIM), (keys < stop - start)[:, None], 0.0)
        # A prompt lies before all completions, so causality never hides it from them.
        visible = keys[None, :] <= (tl.minimum(queries, stop - 1) - start)[:, None]
        scores = tl.where(visible, tl.dot(q, tl.trans(k), input_precision="ieee"), float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * gain)
        weights, decay = tl.exp2(scores * gain - new_peak[:, None]), tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(v.dtype), v, mixed * decay[:, None], input_precision="ieee")
        peak = new_peak
    tl.store(_rows(out_ptr, first, head, QUERIES, HEADS, DIM), mixed * (1 / total)[:, None], (queries < end)[:, None])
    tl.store(lse_ptr + head * tokens + queries, peak + tl.log2(total), queries < end)


@triton.jit(do_not_specialize=["tokens"])
def query_gradient(
    q_ptr, k_ptr, v_ptr, out_ptr, grad_ptr, lse_ptr, delta_ptr, dq_ptr, tiles_ptr, tokens, scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Also leaves `delta`, each output's product with its gradient, for `key_gradients`."""
    head, kv_head = tl.program_id(0), tl.program_id(0) // (HEADS // KV_HEADS)
    first, end, run, prompt, prompt_end = _tile(tiles_ptr)
    queries, gain = first + tl.arange(0, QUERIES), scale * _LOG2_E
    inside = queries < end
    q = tl.load(_rows(q_ptr, first, head, QUERIES, HEADS, DIM), inside[:, None], 0.0)
    grad = tl.load(_rows(grad_ptr, first, head, QUERIES, HEADS, DIM), inside[:, None], 0.0)
    out = tl.load(_rows(out_ptr, first, head, QUERIES, HEADS, DIM), inside[:, None], 0.0)
    lse = tl.load(lse_ptr + head * tokens + queries, inside, 0.0)
    delta = tl.sum(out.to(tl.float32) * grad.to(tl.float32), 1)
    tl.store(delta_ptr + head * tokens + queries, delta, inside)
    dq = tl.zeros([QUERIES, DIM], tl.float32)
    for block in range(tl.cdiv(prompt_end - prompt, KEYS) + tl.cdiv(end - run, KEYS)):
        start, stop = _key_block(block, prompt, prompt_end, run, end, KEYS)
        keys = tl.arange(0, KEYS)
        k = tl.load(_rows(k_ptr, start, kv_head, KEYS, KV_HEADS, DIM), (keys < stop - start)[:, None], 0.0)
        v = tl.load(_rows(v_ptr, start, kv_head, KEYS, KV_HEADS, DIM), (keys < stop - start)[:, None], 0.0)
        visible = keys[None, :] <= (tl.minimum(queries, stop - 1) - start)[:, None]
        weights = tl.where(visible, tl.exp2(tl.dot(q, tl.trans(k), input_precision="ieee") * gain - lse[:, None]), 0.0)
        slopes = weights * (tl.dot(grad, tl.trans(v), input_precision="ieee") - delta[:, None])
        dq = tl.dot(slopes.to(k.dtype), k, dq, input_precision="ieee")
    tl.store(_rows(dq_ptr, first, head, QUERIES, HEADS, DIM), dq * scale, inside[:, None])


@triton.jit(do_not_specialize=["tokens", "prompt_tokens", "parts"])
def key_gradients(
    q_ptr, k_ptr, v_ptr, grad_ptr, lse_ptr, delta_ptr, dk_ptr, dv_ptr, parts_ptr, tiles_ptr,
    tokens, prompt_tokens, parts, scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
    SHARED: tl.constexpr,
):  # fmt: skip
    """From a key tile's own run, or with SHARED from a prompt's completions.

    Few prompts have many completions, so SHARED divides the query heads into `parts`. It leaves fp32 sums
    [parts, prompt_tokens, 2 * KV_HEADS, DIM], which the other launch adds in a fixed order.
    """
    kv_head, part = tl.program_id(0) % KV_HEADS, tl.program_id(0) // KV_HEADS
    first, end, run_end, completions, completions_end = _tile(tiles_ptr)
    keys, gain = first + tl.arange(0, KEYS), scale * _LOG2_E
    inside = (keys < end)[:, None]
    k = tl.load(_rows(k_ptr, first, kv_head, KEYS, KV_HEADS, DIM), inside, 0.0)
    v = tl.load(_rows(v_ptr, first, kv_head, KEYS, KV_HEADS, DIM), inside, 0.0)
    dk, dv = tl.zeros([KEYS, DIM], tl.float32), tl.zeros([KEYS, DIM], tl.float32)
    if SHARED:
        begin, stop, heads = completions, completions_end, HEADS // KV_HEADS // parts
    else:
        begin, stop, heads = first, run_end, HEADS // KV_HEADS
    for block in range(tl.cdiv(stop - begin, QUERIES) * heads):
        start, head = begin + block // heads * QUERIES, kv_head * (HEADS // KV_HEADS) + part * heads + block % heads
        queries = start + tl.arange(0, QUERIES)
        q = tl.load(_rows(q_ptr, start, head, QUERIES, HEADS, DIM), (queries < stop)[:, None], 0.0)
        grad = tl.load(_rows(grad_ptr, start, head, QUERIES, HEADS, DIM), (queries < stop)[:, None], 0.0)
        lse = tl.load(lse_ptr + head * tokens + queries, queries < stop, 0.0)
        delta = tl.load(delta_ptr + head * tokens + queries, queries < stop, 0.0)
        weights = tl.exp2(tl.dot(k, tl.trans(q), input_precision="ieee") * gain - lse[None, :])
        if not SHARED:
            weights = tl.where(keys[:, None] <= queries[None, :], weights, 0.0)
        slopes = weights * (tl.dot(v, tl.trans(grad), input_precision="ieee") - delta[None, :])
        dv = tl.dot(weights.to(q.dtype), grad, dv, input_precision="ieee")
        dk = tl.dot(slopes.to(q.dtype), q, dk, input_precision="ieee")
    if SHARED:
        sums = _rows(parts_ptr, part * prompt_tokens + first, kv_head, KEYS, 2 * KV_HEADS, DIM)
        tl.store(sums, dk, inside)
        tl.store(sums + KV_HEADS * DIM, dv, inside)
    else:
        for earlier in tl.range(tl.where(first < prompt_tokens, parts, 0), num_stages=1):
            sums = _rows(parts_ptr, earlier * prompt_tokens + first, kv_head, KEYS, 2 * KV_HEADS, DIM)
            dk += tl.load(sums, inside, 0.0)
            dv += tl.load(sums + KV_HEADS * DIM, inside, 0.0)
        tl.store(_rows(dk_ptr, first, kv_head, KEYS, KV_HEADS, DIM), dk * scale, inside)
        tl.store(_rows(dv_ptr, first, kv_head, KEYS, KV_HEADS, DIM), dv, inside)
