from dataclasses import replace

import pytest
import torch
from loss_cases import assert_all_close, compute, eager, error, logits_of, make_case, reference, run, scores_of

import grpokit_loss as gl

pytestmark = pytest.mark.gpu
VOCAB = 151936


def assert_no_worse_than_eager(ours, theirs, exact):
    # Rounding the logits is the error that both share; the roundings after it are equally large but fall elsewhere.
    errors = [(error(a, c), error(b, c)) for a, b, c in zip(ours, theirs, exact, strict=True)]
    assert all(mine < 1.25 * other for mine, other in errors), f"(ours, eager) errors against fp64: {errors}"


@pytest.mark.parametrize("path", ["triton", "torch", "logits-triton", "liger"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "shape", [{"vocab": VOCAB}, {"vocab": 50257, "bias": True, "softcap": 5.0, "logit_scale": 0.5}]
)
def test_low_precision_error_is_bounded_by_eagers(path, dtype, shape):
    case = make_case((300, 1, 212), width=256, dtype=dtype, off_policy=False, mask=True, beta=0.1, **shape)
    (output, grads), (expected, exact) = run(case, path, chunk_size=200, upstream=2**14), reference(case)
    baseline = eager(case)
    theirs = [grad.double() / 2**14 for grad in torch.autograd.grad(baseline.loss * 2**14, case.leaves)]
    assert_no_worse_than_eager(
        [*grads, output.policy_logprobs], [*theirs, baseline.policy_logprobs], [*exact, expected.policy_logprobs]
    )
    assert_all_close(
        [output.entropy], [expected.entropy], tolerance=max(1e-5, 1.25 * error(baseline.entropy, expected.entropy))
    )


def test_bf16_when_the_chosen_tokens_are_very_unlikely():
    case = make_case((128, 128), vocab=VOCAB, width=256, dtype=torch.bfloat16, off_policy=False, spread=12.0)
    theirs = torch.autograd.grad(eager(case).loss, case.leaves)
    assert_no_worse_than_eager(run(case, "triton")[1], theirs, reference(case)[1])


@pytest.mark.parametrize("path", ["triton", "logits-triton", "liger"])
@pytest.mark.parametrize("level", ["token", "sequence"])
def test_65537_tokens_in_one_row(path, level):
    case = make_case((65537,), importance_sampling_level=level, epsilon_low=0.99, epsilon_high=99.0)
    (output, grads), (expected, exact) = run(case, path, chunk_size=None if level == "token" else 4096), reference(case)
    assert_all_close([grads[0][-8:], output.policy_logprobs[-8:]], [exact[0][-8:], expected.policy_logprobs[-8:]])
    assert_all_close(grads, exact, tolerance=1e-4)  # a sum of 65,537 fp32 terms


@pytest.mark.parametrize("path", ["triton", "general", "liger"])
def test_the_last_rows_of_more_than_2_to_the_31_logits(path):
    case = make_case((16256,) + (1,) * 128, vocab=VOCAB, width=64, dtype=torch.bfloat16, off_policy=False)
    case.batch.advantages[0] = 0
    slopes = -case.batch.advantages[1:] / len(case.hidden)
    ids = case.batch.token_ids
    if path == "general":
        logprobs = gl.token_logprobs(case.hidden, case.head, ids, chunk_size=16384).logprobs
        loss = (logprobs[-128:] * slopes).sum()
    else:
        output = compute(case, path, chunk_size=16384)
        logprobs, loss = output.policy_logprobs, output.loss
    grad_hidden, grad_weight = torch.autograd.grad(loss, case.leaves)

    def last_rows(case):
        scores = scores_of(logits_of(case.hidden[-128:], case.head), ids[-128:], 1.0)[0]
        grads = torch.autograd.grad((scores * slopes).sum(), case.leaves)
        return scores, *grads

    assert_no_worse_than_eager([logprobs[-128:], grad_hidden, grad_weight], last_rows(case), last_rows(case.double()))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("level", ["token", "sequence"])
def test_the_host_never_waits_for_the_gpu(dtype, level):
    case = make_case((30, 20), vocab=VOCAB, width=64, dtype=dtype, mask=True, beta=0.1, importance_sampling_level=level)
    expected = run(case, "triton", chunk_size=32)[1]
    torch.cuda.set_sync_debug_mode("error")
    try:
        grads = run(case, "triton", chunk_size=32)[1]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_all_close(grads, expected, tolerance=1e-2)


def test_new_token_counts_compile_nothing(monkeypatch):
    import triton

    def step(count):
        case = make_case((count,), vocab=VOCAB, width=64, dtype=torch.bfloat16)
        run(case, "triton", chunk_size=7)
        gl.token_logprobs(case.hidden, case.head, case.batch.token_ids, chunk_size=7).logprobs.sum().backward()

    step(5)
    compiled = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_post_compile_hook", lambda **details: compiled.append(details["repr"])
    )
    for count in (1, 16, 23):
        step(count)
    assert not compiled


def test_memory_is_the_accumulator_and_one_chunk():
    case = make_case((8,), vocab=VOCAB, width=1536, dtype=torch.bfloat16, off_policy=False)
    run(case, "triton")
    hidden = case.hidden.detach().repeat(2048, 1).requires_grad_()
    batch = replace(case.batch, token_ids=case.batch.token_ids.repeat(2048), lengths=(16384,))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    gl.grpo_loss(hidden, case.head, batch, case.objective).loss.backward()
    extra = (torch.cuda.max_memory_allocated() - before) / 2**30
    assert extra < 1.6, f"{extra:.2f} GiB"
