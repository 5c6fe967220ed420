import copy
import io
import warnings
import weakref

import pytest
import torch
from accelerate import Accelerator
from torch import nn

from grpokit_checkpointing import keep_master_weights, master_weights

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def batch_only_the_biases(monkeypatch):
    monkeypatch.setattr(master_weights, "SMALL", 100)


@pytest.fixture
def torchs_own_step(monkeypatch):
    """For comparisons of bits. On a GPU the one-pass kernel would serve, which rounds in another order."""
    monkeypatch.setattr("grpokit_checkpointing.adamw._has_triton", lambda device: False)


def build(dtype=torch.bfloat16, *, rounded_to=torch.bfloat16):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.02)
    return model.to(DEVICE, rounded_to).to(dtype)


def adamw(model, lr=1e-6):
    return torch.optim.AdamW(model.parameters(), lr=lr, fused=True)


def train(model, optimizer, steps):
    """Steps on gradients that every dtype holds exactly, so that runs can be compared bit for bit."""
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for parameter in model.parameters():
            parameter.grad = (torch.randint(-4, 12, parameter.shape, generator=generator) / 16).to(parameter)
        optimizer.step()
        model.zero_grad()


def flat(tensors):
    return torch.cat([tensor.detach().flatten().float() for tensor in tensors])


def masters(model, optimizer):
    return flat(optimizer.state[parameter]["master_weight"] for parameter in model.parameters())


def test_a_hundred_small_steps_track_fp32_and_plain_bf16_does_not():
    def update(dtype, wrap):
        model = build(dtype)
        start, optimizer = flat(model.parameters()), wrap(adamw(model))
        inputs = torch.randn(16, 32).bfloat16().to(DEVICE, dtype)
        for _ in range(100):
            (model(inputs) - 1).square().mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        return flat(model.parameters()).bfloat16().float() - start

    expected = update(torch.float32, keep_master_weights)
    errors = [
        ((update(torch.bfloat16, wrap) - expected).norm() / expected.norm()).item()
        for wrap in (keep_master_weights, lambda optimizer: optimizer)
    ]
    assert errors[0] < 0.1 < 0.9 < errors[1], errors


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("kind", "options"),
    [("AdamW", {"fused": True}), ("AdamW", {}), ("SGD", {"momentum": 0.9}), ("Adagrad", {}), ("Adafactor", {})],
)
def test_the_masters_are_the_fp32_run_and_the_weights_stay_in_place(torchs_own_step, dtype, kind, options):
    model, reference = build(dtype, rounded_to=dtype), build(torch.float32, rounded_to=dtype)
    pointers = [parameter.data_ptr() for parameter in model.parameters()]
    optimizer = keep_master_weights(getattr(torch.optim, kind)(model.parameters(), lr=1e-4, **options))
    train(model, optimizer, range(5))
    train(reference, getattr(torch.optim, kind)(reference.parameters(), lr=1e-4, **options), range(5))
    assert torch.equal(masters(model, optimizer), flat(reference.parameters()))
    assert torch.equal(flat(model.parameters()), flat(reference.to(dtype).parameters()))
    assert [parameter.data_ptr() for parameter in model.parameters()] == pointers


@pytest.mark.parametrize("model_first", [False, True])
def test_resuming_is_exact(model_first):
    model, resumed = build(), build()
    optimizer, resumed_optimizer = keep_master_weights(adamw(model, 1e-4)), keep_master_weights(adamw(resumed))
    train(model, optimizer, range(5))
    torch.save([optimizer.state_dict(), model.state_dict()], file := io.BytesIO())
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True, map_location="cpu")
    loads = list(zip([resumed_optimizer, resumed], saved, strict=True))
    for target, state in reversed(loads) if model_first else loads:
        target.load_state_dict(state)
    train(model, optimizer, range(5, 8))
    train(resumed, resumed_optimizer, range(5, 8))
    states = [each.state_dict()["state"] for each in (optimizer, resumed_optimizer)]
    torch.testing.assert_close(*states, rtol=0, atol=0)
    assert {value.dtype for value in states[1][0].values()} == {torch.float32}


@pytest.mark.parametrize("through_data", [False, True])
def test_a_change_from_outside_wins_and_the_rest_keeps_its_precision(through_data):
    model = build()
    optimizer = keep_master_weights(adamw(model))
    train(model, optimizer, range(3))
    precise = masters(model[1], optimizer)
    if through_data:
        for parameter in model[0].parameters():
            parameter.data.zero_()
    else:
        model.load_state_dict({k: v * k.startswith("1") for k, v in model.state_dict().items()})
    optimizer.param_groups[0]["lr"] = 0.0
    train(model, optimizer, range(1))
    assert not flat(model[0].parameters()).any()
    assert torch.equal(masters(model[1], optimizer), precise)


def test_under_accelerate_with_a_scheduler(torchs_own_step):
    def run(dtype):
        model = build(dtype)
        optimizer = keep_master_weights(adamw(model, 1e-4))
        train(model, optimizer, range(1))
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        prepared = Accelerator().prepare(optimizer)
        for step in range(1, 4):
            train(model, prepared, [step])
            with warnings.catch_warnings(action="error"):
                scheduler.step()
        assert prepared.param_groups[0]["lr"] == 1e-4 / 8
        return model, optimizer

    assert torch.equal(masters(*run(torch.bfloat16)), flat(run(torch.float32)[0].parameters()))


def test_a_fused_optimizer_hears_from_the_grad_scaler():
    model = build(torch.float16)
    optimizer = keep_master_weights(adamw(model, 1e-2))
    scaler = torch.amp.GradScaler(DEVICE, init_scale=2.0**40, backoff_factor=2.0**-35)
    start, moved = flat(model.parameters()), []
    for _ in range(2):
        optimizer.zero_grad()
        scaler.scale(model[1].bias.float().sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        moved.append(not torch.equal(flat(model.parameters()), start))
    assert moved == [False, True]
    torch.testing.assert_close(optimizer.state[model[1].bias]["exp_avg"], torch.full((32,), 0.1, device=DEVICE))


def test_mixed_dtypes_added_groups_sparse_gradients_and_a_closure():
    half, unused, full = (torch.ones(2, dtype=d, requires_grad=True) for d in (torch.half, torch.half, torch.float))
    table = nn.Embedding.from_pretrained(torch.ones(2, 1, dtype=torch.bfloat16), freeze=False, sparse=True)
    optimizer = keep_master_weights(torch.optim.SGD([half, unused, full], lr=0.5))
    optimizer.add_param_group({"params": table.parameters(), "lr": 0.25})

    def closure():
        (half.sum() + full.sum() + table(torch.tensor([1])).square().sum()).backward()
        return "loss"

    assert optimizer.step(closure) == "loss"
    assert flat([half, unused, full, table.weight]).tolist() == [0.5, 0.5, 1, 1, 0.5, 0.5, 1, 0.5]
    assert "master_weight" not in optimizer.state[full]


def test_fp32_gradients_last_only_for_the_step():
    model, seen = build(), []
    optimizer = keep_master_weights(adamw(model))
    optimizer.register_step_pre_hook(lambda own, *_: seen.append(weakref.ref(own.param_groups[0]["params"][0].grad)))
    train(model, optimizer, range(2))
    assert seen[-1]() is None


def test_a_failed_step_can_be_retried():
    def fail(*_):
        raise MemoryError

    model = build()
    optimizer = keep_master_weights(adamw(model))
    train(model, optimizer, range(2))
    twin, twin_optimizer = copy.deepcopy((model, optimizer))
    with optimizer.register_step_pre_hook(fail), pytest.raises(MemoryError):
        train(model, optimizer, [2])
    train(model, optimizer, [2])
    train(twin, twin_optimizer, [2])
    assert torch.equal(masters(model, optimizer), masters(twin, twin_optimizer))


def test_what_is_left_alone_and_what_is_refused():
    for optimizer in (adamw(build(torch.float32)), keep_master_weights(adamw(build()))):
        assert keep_master_weights(optimizer) is optimizer
    with pytest.raises(TypeError, match="takes a torch optimizer"):
        keep_master_weights(build())
    with pytest.raises(TypeError, match="LBFGS"):
        keep_master_weights(torch.optim.LBFGS(build().parameters()))


@pytest.mark.gpu
def test_a_step_never_waits_for_the_device():
    model = build()
    optimizer = keep_master_weights(adamw(model))
    train(model, optimizer, range(1))
    start = masters(model, optimizer)
    model(torch.ones(32, device="cuda", dtype=torch.bfloat16)).sum().backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not torch.equal(masters(model, optimizer), start)


def test_stepping_in_buckets_changes_nothing(monkeypatch):
    def train(bucket):
        monkeypatch.setattr("grpokit_checkpointing.master_weights.BUCKET", bucket)
        torch.manual_seed(0)
        weights = [torch.randn(size).bfloat16().requires_grad_() for size in (5, 40, 7, 7)]
        weights.append(torch.randn(3, requires_grad=True))
        optimizer = keep_master_weights(
            torch.optim.AdamW([{"params": weights[:1], "lr": 0.1}, {"params": weights[1:]}])
        )
        for _ in range(3):
            for weight in weights:
                weight.grad = torch.randn_like(weight)
            optimizer.step()
        return weights, optimizer.state_dict()["state"]

    torch.testing.assert_close(train(bucket=10), train(bucket=1000), rtol=0, atol=0)
