"""The matmul with the softmax in its epilogue: bf16 on Hopper, and fp32 in the interpreter."""

import pytest
import torch

pytest.importorskip("triton")

from grpokit_loss._matmul import linearize_matmul
from grpokit_loss._softmax import Transform
from grpokit_loss._softmax_triton import weigh

ON_GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", torch.bfloat16) if ON_GPU else ("cpu", torch.float32)

pytestmark = [
    pytest.mark.skipif(ON_GPU and torch.cuda.get_device_capability()[0] != 9, reason="needs a Hopper GPU"),
    pytest.mark.usefixtures("kernels"),
]


@pytest.mark.parametrize(("count", "vocab", "width"), [(3, 8, 8), (131, 520, 72)])
def test_it_matches_autograd_on_ordinary_and_extreme_rows(count, vocab, width):
    torch.manual_seed(0)
    # Small integers over a power of two give exact sums, so the logits round alike in any order of summation.
    states = (torch.randint(-8, 9, (count, width), device=DEVICE) / 8).to(DTYPE)
    weight = (torch.randint(-8, 9, (vocab, width), device=DEVICE) / 8).to(DTYPE)
    states[:2] *= 64
    logits = (states.double() @ weight.double().T).to(DTYPE).double().requires_grad_()
    ids = torch.randint(vocab, (count,), device=DEVICE)
    ids[0], ids[1], ids[-1] = logits[0].argmin(), logits[1].argmax(), vocab - 1
    exact = (logits * 0.75 / 0.5).log_softmax(-1)
    chosen = exact.gather(1, ids[:, None])[:, 0]
    assert chosen[0] < -100, "the first row must overflow"

    guarded = torch.full((count + 1, vocab), 7.0, device=DEVICE, dtype=DTYPE)
    statistics, factor = linearize_matmul(states, weight, guarded[:count], ids, Transform(0.5, 0.75, None))
    torch.testing.assert_close(statistics.logprobs, chosen.float(), rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(statistics.entropy, -(exact.exp() * exact).sum(-1).float(), rtol=1e-5, atol=2e-5)
    (gradient,) = torch.autograd.grad(chosen.sum(), logits)
    rounding = max(1e-4, 2 * torch.finfo(DTYPE).eps)
    torch.testing.assert_close(guarded[:count].double() * factor[:, None], gradient, rtol=rounding, atol=1e-7)
    assert (guarded[count] == 7).all()


def test_an_id_outside_the_vocabulary_gives_nan_in_its_row_only():
    states, weight = (torch.ones(size, 8, device=DEVICE, dtype=DTYPE) for size in (3, 16))
    ids = torch.tensor([-1, 5, 16], device=DEVICE)
    statistics, _ = linearize_matmul(states, weight, states.new_empty(3, 16), ids, Transform(1.0, 1.0, None))
    assert statistics.logprobs.isnan().tolist() == [True, False, True]


@pytest.mark.parametrize("count", [0, 8, 13, 72])
def test_states_are_weighed_in_either_layout(count):
    states, scalars = torch.randn(count, 70, device=DEVICE).to(DTYPE), torch.randn(count, 1, device=DEVICE)
    assert torch.equal(weigh(states, scalars), (states * scalars).to(DTYPE))
