"""The one-pass AdamW kernel, compiled on a GPU and interpreted elsewhere."""

import pytest
import torch

from grpokit_checkpointing import adamw, keep_master_weights

pytestmark = [pytest.mark.usefixtures("kernels"), pytest.mark.skipif(torch.__version__ < "2.11", reason="old Triton")]

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture
def launched(monkeypatch):
    counts, launch = [], adamw._launch
    monkeypatch.setattr(adamw, "_has_triton", lambda device: True)
    monkeypatch.setattr(adamw, "_launch", lambda served, group: (counts.append(len(served)), launch(served, group)))
    return counts


@pytest.mark.parametrize("dtype", [torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("options", "served"), [({}, 2), ({"betas": (0.5, 0.95)}, 2), ({"amsgrad": True}, 0)])
def test_it_is_as_exact_as_torchs_adamw_in_float32(launched, dtype, options, served):
    torch.manual_seed(0)
    values = [torch.randn(shape, device=DEVICE).to(dtype) for shape in ((3, 701), (1,))]
    weights = [value.clone().requires_grad_() for value in (*values, values[0].float())]
    exact, plain = ([w.detach().clone().to(to).requires_grad_() for w in weights] for to in (torch.double, torch.float))
    settings = {"lr": 0.01, "weight_decay": 0.3, "eps": 0.01, **options}
    ours = keep_master_weights(torch.optim.AdamW(weights, fused=True, **settings))
    in_float64, in_float32 = torch.optim.AdamW(exact, **settings), torch.optim.AdamW(plain, fused=True, **settings)
    pointers = [weight.data_ptr() for weight in weights]
    for step in range(6):
        for weight, wide, narrow in zip(weights, exact, plain, strict=True):
            weight.grad = torch.randn_like(weight)
            wide.grad, narrow.grad = weight.grad.double(), weight.grad.float()
        if step == 3:
            for first, *_ in (weights, exact, plain):
                first.data[1] = 0.25
        for optimizer in (ours, in_float64, in_float32):
            optimizer.step()
            optimizer.param_groups[0]["lr"] *= 0.9  # as a scheduler does
    assert sum(launched) == 6 * served
    assert [weight.data_ptr() for weight in weights] == pointers

    def joined(optimizer, tensors, name):
        return torch.cat([optimizer.state[w].get(name, w).detach().flatten().cpu().double() for w in tensors])

    for name in ("master_weight", *in_float64.state[exact[0]]):
        expected = joined(in_float64, exact, name)
        error, allowed = ((joined(*run, name) - expected).norm() for run in ((ours, weights), (in_float32, plain)))
        # Both errors are single draws of rounding noise, hence the factor.
        assert error <= 1.5 * allowed, f"{name}: error {error:.3e}, torch's {allowed:.3e}"
    assert all(torch.equal(weight, ours.state[weight]["master_weight"].to(dtype)) for weight in weights[:2])


def test_a_weight_that_was_resized_is_not_stepped_with_its_old_state(launched):
    weight = torch.ones(8, 4, dtype=torch.float16, device=DEVICE, requires_grad=True)
    optimizer = keep_master_weights(torch.optim.AdamW([weight], fused=True))
    weight.grad = torch.ones_like(weight)
    optimizer.step()
    weight.data = weight.data[:6].clone()  # as transformers resizes an embedding
    weight.grad = torch.ones_like(weight)
    with pytest.raises(RuntimeError, match="size"):
        optimizer.step()
    assert sum(launched) == 1
