import pytest
import torch
from loss_cases import DEVICE, assert_all_close, logits_of, make_case, scores_of

import grpokit_loss as gl


@pytest.fixture(params=["torch", "triton"])
def backend(request):
    pytest.importorskip(request.param)
    return request.param


@pytest.mark.parametrize("source", ["hidden", "logits"])
@pytest.mark.parametrize("used", [(0,), (1,), (0, 1)])
@pytest.mark.parametrize("head", [{}, {"bias": True, "softcap": 3.0, "logit_scale": 0.5}])
def test_both_outputs_are_differentiable(backend, source, used, head):
    case = make_case((7,), vocab=4100, spread=5.0, **head)
    exact, ids = case.double(), case.batch.token_ids
    if source == "hidden":
        actual = gl.token_logprobs(case.hidden, case.head, ids, temperature=0.8, backend=backend, chunk_size=3)
    else:
        actual = gl.logprobs_from_logits(logits_of(case.hidden, case.head), ids, temperature=0.8, backend=backend)
    expected = scores_of(logits_of(exact.hidden, exact.head), ids, 0.8)
    weights = 1024 * torch.randn(2, 7, generator=torch.Generator().manual_seed(0)).to(DEVICE)

    def gradients(scores, leaves):
        return torch.autograd.grad(sum((scores[i] * weights[i]).sum() for i in used), leaves)

    assert_all_close(actual, expected)
    assert_all_close(gradients(actual, case.leaves), gradients(expected, exact.leaves))


def test_forbidden_tokens_and_strided_logits(backend):
    padded = torch.randn(3, 4300, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    padded[:, :4100] = -torch.inf
    before, ids = padded.clone(), torch.tensor([4100, 4150, 4199], device=DEVICE)
    actual = gl.logprobs_from_logits(padded.requires_grad_()[:, :4200], ids, backend=backend)
    expected = scores_of(padded[:, 4100:4200].double(), ids - 4100, 1.0)
    assert_all_close(actual, expected)
    assert_all_close(*(torch.autograd.grad(sum(scores).sum(), padded) for scores in (actual, expected)))
    assert torch.equal(padded, before)


def test_a_nan_logit_is_not_hidden(backend):
    logits = torch.zeros(2, 9, device=DEVICE)
    logits[1, 4] = torch.nan
    scores = gl.logprobs_from_logits(logits, torch.tensor([0, 0]), backend=backend)
    assert scores.logprobs.isnan().tolist() == [False, True]


def test_the_kernel_reads_nothing_for_an_id_outside_the_vocabulary():
    pytest.importorskip("triton")
    scores = gl.logprobs_from_logits(torch.zeros(3, 9, device=DEVICE), torch.tensor([-1, 8, 9]), backend="triton")
    assert scores.logprobs.isnan().tolist() == [True, False, True]


def test_inference_mode():
    case = make_case()
    expected = scores_of(logits_of(case.hidden, case.head), case.batch.token_ids, 1.0)
    with torch.inference_mode():
        assert_all_close(gl.token_logprobs(case.hidden, case.head, case.batch.token_ids), expected)
        assert_all_close([gl.grpo_loss(case.hidden, case.head, case.batch, case.objective).entropy], expected[1:])
