"""The one-pass AdamW kernel, compiled on a GPU and interpreted elsewhere."""

import copy

import pytest
import torch

from grpokit_checkpointing import adamw, keep_master_weights, remainders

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


def compact_run(values, **settings):
    weight = values.clone().requires_grad_()
    return weight, keep_master_weights(torch.optim.AdamW([weight], fused=True, **settings), compact=True)


def step(weight, optimizer, seed):
    weight.grad = torch.randn(weight.shape, generator=torch.Generator().manual_seed(seed)).to(weight)
    optimizer.step()
    return optimizer.state_dict()["state"][0]


def test_a_remainder_holds_every_master_but_for_one_kind_of_tie(launched, monkeypatch):
    monkeypatch.setattr(remainders, "_PIECE", 50)
    uppers = torch.tensor([0, 1, 0x3F7F, 0x3F80, 0x3F81, 0x7F7E], dtype=torch.int32)
    lowers = torch.tensor([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], dtype=torch.int32)
    positive = ((uppers[:, None] << 16) + lowers).flatten().view(torch.float32)
    masters = torch.cat([positive, -positive])
    bits = masters.view(torch.int32)
    expected = bits - ((bits & 0x1FFFF) == 0x8000).int()

    weight, optimizer = compact_run(masters.bfloat16().to(DEVICE), lr=0.0)
    step(weight, optimizer, 0)
    saved = optimizer.state_dict()
    saved["state"][0]["master_weight"] = masters
    optimizer.load_state_dict(saved)
    for state in (optimizer.state_dict()["state"][0], step(weight, optimizer, 1)):
        assert torch.equal(state["master_weight"], expected.view(torch.float32))
        assert torch.equal(weight.cpu(), masters.bfloat16())
    assert sum(launched) == 2


def test_compact_masters_are_those_of_the_fp32_run_in_ten_bytes(launched):
    torch.manual_seed(0)
    weight, optimizer = compact_run(torch.randn(3, 701, device=DEVICE).bfloat16(), lr=0.01)
    wide = weight.detach().float().requires_grad_()
    in_float32 = torch.optim.AdamW([wide], lr=0.01, fused=True)
    for seed in range(4):
        state = step(weight, optimizer, seed)
        wide.grad = weight.grad.float()
        in_float32.step()
    assert state.keys() == {"master_weight", *in_float32.state[wide]}
    torch.testing.assert_close(state["master_weight"], wide.detach().cpu(), rtol=1e-6, atol=1e-7)
    assert torch.equal(weight.cpu(), state["master_weight"].bfloat16())
    assert sum(value.nbytes for value in optimizer.state[weight].values() if value.ndim) == 10 * weight.numel()


def test_compact_masters_resume_exactly_and_torch_can_take_over(launched):
    weight, optimizer = compact_run(torch.randn(50, device=DEVICE).bfloat16(), lr=0.001)
    step(weight, optimizer, 0)
    resumed, resumed_optimizer = compact_run(torch.zeros_like(weight))
    resumed_optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    resumed.data.copy_(weight)
    assert resumed_optimizer.state[resumed].keys() == optimizer.state[weight].keys()
    state = step(weight, optimizer, 1)
    torch.testing.assert_close(step(resumed, resumed_optimizer, 1), state, rtol=0, atol=0)
    optimizer.param_groups[0]["lr"] = 0.0
    optimizer.register_step_pre_hook(lambda *_: None)
    assert torch.equal(step(weight, optimizer, 2)["master_weight"].cpu(), state["master_weight"])
    assert sum(launched) == 3


@pytest.mark.parametrize("value", [0.0, -0.0, 0.25])
def test_a_compact_weight_that_is_written_from_outside_keeps_its_value(launched, value):
    weight, optimizer = compact_run(torch.randn(50, device=DEVICE).bfloat16(), lr=0.001)
    step(weight, optimizer, 0)
    weight.data.fill_(value)
    optimizer.param_groups[0]["lr"] = 0.0
    assert (optimizer.state_dict()["state"][0]["master_weight"].bfloat16() == value).all()
    step(weight, optimizer, 1)
    assert (weight == value).all()
