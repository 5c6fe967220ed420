"""The convolution's kernels, compiled on a GPU and interpreted elsewhere, against their torch twin in float64."""

import pytest
import torch

from grpokit_packing import recurrence
from grpokit_packing.layout import Layout

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def results(layout, tensors, grad, silu):
    leaves = [None if tensor is None else tensor.detach().requires_grad_() for tensor in tensors]
    out = recurrence.PackedRecurrence(layout, DEVICE).convolve(0, *leaves, silu=silu)
    return out, *torch.autograd.grad(out, [leaf for leaf in leaves if leaf is not None], grad.to(out.dtype))


@pytest.mark.parametrize(("width", "channels", "biased", "silu"), [(4, 5, False, True), (3, 260, True, False)])
def test_runs_longer_than_a_tile_and_shorter_than_the_window(kernels, monkeypatch, width, channels, biased, silu):
    from grpokit_packing import convolution

    monkeypatch.setattr(recurrence, "kernels_serve", lambda _: True)
    monkeypatch.setattr(convolution, "TILE", 6)
    layout = Layout([7, 1, 2, 3], [[8, 1, 2], [3, 1], [4]])
    torch.manual_seed(0)
    x, grad = torch.randn(2, layout.size, channels, device=DEVICE)
    weight, bias = torch.randn(channels, width, device=DEVICE), torch.randn(channels, device=DEVICE)
    tensors = [x, weight, bias if biased else None]
    exact = results(layout, [None if tensor is None else tensor.double() for tensor in tensors], grad, silu)
    for ours, expected in zip(results(layout, tensors, grad, silu), exact, strict=True):
        torch.testing.assert_close(ours.double(), expected, rtol=1e-5, atol=1e-5)
