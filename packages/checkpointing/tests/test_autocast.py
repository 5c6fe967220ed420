"""Gradients under autocast. This file needs only torch and pytest, so that it also runs on torch 2.1.

There, set GRPOKIT_REQUIRE_AUTOCAST_FAULT=1: the tests that show the fault without the helper then cannot be skipped.
"""

import os
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import CheckpointError

from grpokit_checkpointing import autocast, enable_checkpointing, parameters_without_gradient

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
OLD_TORCH = torch.__version__.startswith("2.1.")
HAS_FP16 = DEVICE == "cuda" or not OLD_TORCH

every_dtype = pytest.mark.parametrize(
    "dtype",
    [
        pytest.param(torch.bfloat16, id="bf16"),
        pytest.param(torch.float16, id="fp16", marks=pytest.mark.skipif(not HAS_FP16, reason="no CPU fp16 autocast")),
    ],
)
every_mode = pytest.mark.parametrize("mode", ["off", "reentrant", "non-reentrant"])


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, hidden):
        return hidden + self.down(self.up(self.norm(hidden)).tanh())


def build(mode, frozen=False):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(10, 8), Block(), Block(), nn.Linear(8, 10)).to(DEVICE)
    model[0].requires_grad_(not frozen)
    if mode != "off":
        enable_checkpointing(model, reentrant=mode == "reentrant", layers=[1, 2])
    return model


def loss_of(model):
    ids = torch.arange(10, device=DEVICE)
    return nn.functional.cross_entropy(model(ids).float(), ids.roll(1))


def check_gradients(context, mode, dtype, *, inside=False, earlier_pass=False, frozen=False):
    """Compare with one plain pass: no checkpoint, nothing before it, and torch's own autocast."""
    scale = 1024.0 if dtype is torch.float16 else 1.0
    model = build(mode, frozen)
    with context(DEVICE, dtype):
        if earlier_pass:
            with torch.no_grad():
                loss_of(model)
        loss = loss_of(model) * scale
        if inside:
            loss.backward()
    if not inside:
        loss.backward()
    assert parameters_without_gradient(model) == [], "gradients were lost"

    reference = build("off", frozen)
    torch.clear_autocast_cache()
    with torch.autocast(DEVICE, dtype):
        loss = loss_of(reference) * scale
    loss.backward()
    gradients = [{name: p.grad for name, p in each.named_parameters()} for each in (model, reference)]
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


@every_mode
@every_dtype
@pytest.mark.parametrize("inside", [False, True], ids=["backward outside", "backward inside"])
@pytest.mark.parametrize("earlier_pass", [False, True], ids=["first pass", "after no_grad"])
@pytest.mark.parametrize("frozen", [False, True], ids=["all trainable", "frozen embeddings"])
@pytest.mark.parametrize("enclosed", [False, True], ids=["alone", "in a cached block"])
def test_gradients_with_the_helper(mode, dtype, inside, earlier_pass, frozen, enclosed):
    with torch.autocast(DEVICE, dtype) if enclosed else nullcontext():
        check_gradients(autocast, mode, dtype, inside=inside, earlier_pass=earlier_pass, frozen=frozen)


@pytest.mark.skipif(
    not OLD_TORCH and os.environ.get("GRPOKIT_REQUIRE_AUTOCAST_FAULT") != "1",
    reason="needs a torch with the lost-gradient fault",
)
@pytest.mark.parametrize(
    ("mode", "inside", "earlier_pass", "error", "message"),
    [
        ("off", False, True, AssertionError, "gradients were lost"),
        ("reentrant", True, False, AssertionError, "gradients were lost"),
        ("non-reentrant", True, True, AssertionError, "gradients were lost"),
        ("non-reentrant", False, True, CheckpointError, "different metadata"),
    ],
)
def test_the_same_check_fails_without_the_helper(mode, inside, earlier_pass, error, message):
    with pytest.raises(error, match=message):
        check_gradients(torch.autocast, mode, torch.bfloat16, inside=inside, earlier_pass=earlier_pass)
    check_gradients(autocast, mode, torch.bfloat16, inside=inside, earlier_pass=earlier_pass)


def losses_while_training(mode, around_all, around_forward):
    model, losses = build(mode), []
    with around_all:
        for _ in range(3):
            with around_forward():
                loss = loss_of(model)
            loss.backward()
            with torch.no_grad():
                for parameter in model.parameters():
                    parameter.sub_(parameter.grad)
            model.zero_grad()
            losses.append(loss.item())
    return losses


@every_mode
@every_dtype
def test_a_forward_after_an_update_uses_the_new_weights(mode, dtype):
    expected = losses_while_training("off", nullcontext(), lambda: torch.autocast(DEVICE, dtype))
    assert losses_while_training(mode, autocast(DEVICE, dtype), nullcontext) == expected
    assert losses_while_training(mode, torch.autocast(DEVICE, dtype), lambda: autocast(DEVICE, dtype)) == expected
    assert losses_while_training("off", torch.autocast(DEVICE, dtype), nullcontext) != expected


def test_a_cached_block_inside_the_helper_leaves_no_stale_cast():
    layer, ones = nn.Linear(2, 2, bias=False).to(DEVICE), torch.ones(2, device=DEVICE)
    forward = torch.autocast(DEVICE, torch.bfloat16)(layer.forward)
    with torch.autocast(DEVICE, torch.bfloat16):
        forward(ones)
        nn.init.ones_(layer.weight)
        with autocast(DEVICE, torch.bfloat16):
            assert forward(ones).tolist() == [2, 2]
        nn.init.zeros_(layer.weight)
        assert forward(ones).tolist() == [0, 0]


@pytest.mark.skipif(OLD_TORCH, reason="no GradScaler for a CPU")
@every_mode
def test_a_grad_scaler_skips_an_overflow_and_then_steps(mode):
    model, reference = build(mode), build("off")
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    scaler = torch.amp.GradScaler(DEVICE, init_scale=2.0**40, backoff_factor=2.0**-30)
    for _ in range(2):
        optimizer.zero_grad()
        with autocast(DEVICE, torch.float16):
            loss = loss_of(model)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 1024
    with torch.autocast(DEVICE, torch.float16):
        loss = loss_of(reference)
    (loss * 1024).backward()
    torch.testing.assert_close(list(model.parameters()), [p - p.grad / 1024 for p in reference.parameters()])


@pytest.mark.parametrize("dtype", [None, torch.float32])
def test_off_overrides_the_callers_block(dtype):
    ones = torch.ones(2, 2, device=DEVICE)
    with torch.autocast(DEVICE, torch.bfloat16):
        with autocast(ones.device, dtype):
            assert (ones @ ones).dtype is torch.float32
        assert (ones @ ones).dtype is torch.bfloat16


@pytest.mark.parametrize("dtype", ["bf16", torch.float64, *([torch.float16] if OLD_TORCH else [])])
def test_a_dtype_that_cannot_be_used_is_refused(dtype):
    with pytest.raises(ValueError, match=r"torch\.bfloat16"), autocast("cpu", dtype):
        pass
