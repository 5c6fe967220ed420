from dataclasses import replace

import pytest
import torch
from loss_cases import (
    DEVICE,
    assert_all_close,
    assert_matches_reference,
    compute,
    eager,
    error,
    make_case,
    reference,
    run,
)

BACKENDS = ["torch", "triton"]


@pytest.mark.parametrize("path", [*BACKENDS, "logits-triton"])
@pytest.mark.parametrize("vocab", [2, 4096, 4097, 9001])
def test_awkward_vocabularies(path, vocab):
    case = make_case((3, 2), vocab=vocab, width=5, off_policy=False)
    ids = torch.tensor([0, vocab - 1, vocab // 2, 4095 % vocab, 4096 % vocab], device=DEVICE)
    assert_matches_reference(case.with_batch(token_ids=ids), path, chunk_size=3)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "head",
    [{"bias": True}, {"softcap": 3.0}, {"logit_scale": 0.25}, {"bias": True, "softcap": 3.0, "logit_scale": 0.5}],
)
def test_head_options_with_logits_past_the_cap(backend, head):
    assert_matches_reference(make_case((4, 7), spread=8.0, temperature=1.3, **head), backend, chunk_size=8)


@pytest.mark.parametrize("backend", BACKENDS)
def test_logits_far_above_the_chosen_token_in_later_blocks(backend):
    case = make_case((3, 2), vocab=13000, bias=True, off_policy=False)
    with torch.no_grad():
        # A jump that would overflow fp32; below, one that leaves what was written before it significant.
        case.head.bias[[10, 4100, 4200]] += torch.tensor([30.0, 130.0, 130.0], device=DEVICE)
    assert_matches_reference(case, backend)
    case = make_case((3, 2), vocab=13000, bias=True, off_policy=False, spread=0.1)
    with torch.no_grad():
        case.head.bias[case.batch.token_ids] = 0
        case.head.bias[[10, 4100, 8200]] = torch.tensor([21.0, 21.5, 23.5], device=DEVICE)
    assert_matches_reference(case, backend)


@pytest.mark.parametrize("backend", BACKENDS)
def test_fp16_gradients_survive_until_the_loss_scale_arrives(backend):
    case = make_case((6, 5, 5), vocab=5000, width=16, dtype=torch.float16, bias=True, off_policy=False)
    # Each chunk weighs more than the last, and all weigh as little as in a step of 30,000 tokens or more.
    share = torch.tensor([1e-4, 2e-4, 5e-4], device=DEVICE)
    case = case.with_batch(advantages=case.batch.advantages * share)
    expected = reference(case)[1]
    scaled = [grad.double() / 2**20 for grad in torch.autograd.grad(eager(case).loss * 2**20, case.leaves)]
    grads = run(case, backend, chunk_size=6, upstream=2**20)[1]
    # The words that nobody chose have the smallest gradients, and are the first to be lost.
    unchosen = torch.ones(5000, dtype=torch.bool, device=DEVICE).index_fill(0, case.batch.token_ids, False)
    for index, part in [(0, ...), (1, ...), (1, unchosen), (2, ...)]:
        ours, theirs = (error(values[index][part], expected[index][part]) for values in (grads, scaled))
        assert ours < 1.5 * theirs, f"gradient {index}: ours {ours}, eager with a loss scale {theirs}"
    unscaled = torch.autograd.grad(eager(case).loss, case.leaves)
    assert error(unscaled[1][unchosen], expected[1][unchosen]) > 0.1


@pytest.mark.parametrize("backend", BACKENDS)
def test_fp16_operands_do_not_overflow_on_a_huge_ratio(backend):
    case = make_case((4, 4), bias=True)
    case.batch.old_logprobs[5] -= 15
    with torch.autocast(DEVICE, torch.float16):
        output = compute(case, backend, chunk_size=4)
    assert_all_close(torch.autograd.grad(output.loss, case.leaves), reference(case)[1], tolerance=1e-2)


@pytest.mark.parametrize("mode", ["autocast", "bf16 hidden", "bf16"])
def test_low_precision_matmuls_return_gradients_in_each_dtype(mode):
    case = make_case((40, 24), vocab=500, width=32, bias=True, off_policy=False)
    low = make_case((40, 24), vocab=500, width=32, bias=True, off_policy=False, dtype=torch.bfloat16)
    case = {"autocast": case, "bf16 hidden": replace(case, hidden=low.hidden), "bf16": low}[mode]
    with torch.autocast(DEVICE, torch.bfloat16, enabled=mode == "autocast"):
        output = compute(case, "torch", chunk_size=16)
    with torch.autocast(DEVICE, torch.bfloat16):
        baseline = eager(case)
    grads = torch.autograd.grad(output.loss, case.leaves)
    assert [grad.dtype for grad in grads] == [leaf.dtype for leaf in case.leaves]
    for ours, theirs, exact in zip(
        grads, torch.autograd.grad(baseline.loss, case.leaves), reference(case)[1], strict=True
    ):
        assert 1e-4 < error(ours, exact) < 1.25 * error(theirs, exact), (error(ours, exact), error(theirs, exact))
