from itertools import pairwise

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from grpokit_packing import attention, one_pass, tiled
from grpokit_packing.layout import Layout

LAYOUTS = {
    "ragged": ([7, 1, 150, 3], [[5, 1, 9], [140], [2, 30]]),
    "prompts alone": ([4, 9], []),
    "single tokens": ([6, 2], [[1], [1]]),
}
SCALE = 0.11
aten = torch.ops.aten


def dense(q, k, v, visible, scale=SCALE, softcap=None):
    """Return the scores and the repeated values, both with heads first."""
    k, v = (tensor.repeat_interleave(q.shape[1] // k.shape[1], 1) for tensor in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * scale
    if softcap:
        scores = (scores / softcap).tanh() * softcap
    return scores.masked_fill(~visible, -torch.inf), v.transpose(0, 1)


def reference(q, k, v, layout, *, scale, window, softcap, sinks=None):
    tokens = [(g, -1, at) for g, prompt in enumerate(layout.prompts) for at in range(prompt)]
    for g, lengths in enumerate(layout.completions):
        tokens += [(g, m, layout.prompts[g] + at) for m, length in enumerate(lengths) for at in range(length)]
    group, member, position = torch.tensor(tokens, device=q.device).T
    distance = position[:, None] - position
    visible = (group[:, None] == group) & ((member[:, None] == member) | (member == -1)) & (distance >= 0)
    scores, v = dense(q, k, v, visible & (distance < (window or layout.size)), scale, softcap)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(q), 1)], -1)
    return (scores.softmax(-1)[..., : len(k)] @ v).transpose(0, 1)


def inputs(layout, heads=(4, 2), width=8, dtype=torch.float64, device="cpu", sinks=False):
    """Queries, keys, values, the output's gradient, and sinks if asked for."""
    torch.manual_seed(0)
    shapes = [(layout.size, heads[i], width) for i in (0, 1, 1, 0)] + [heads[:1]] * sinks
    return [torch.randn(shape, dtype=dtype, device=device) for shape in shapes]


def results(function, tensors, layout, window=None, softcap=None):
    q, k, v, grad, *sinks = (tensor.detach().requires_grad_() for tensor in tensors)
    out = function(q, k, v, layout, scale=SCALE, window=window, softcap=softcap, sinks=next(iter(sinks), None))
    return out, *torch.autograd.grad(out, [q, k, v, *sinks], grad)


class FlashTwin(TorchDispatchMode):
    """Answer the two CUDA operators in plain torch, after torch has checked the calls against their schemas."""

    calls = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        twins = {
            aten._flash_attention_forward.default: self.forward,
            aten._flash_attention_backward.default: self.backward,
        }
        self.calls += func in twins
        return twins.get(func, func)(*args, **kwargs or {})

    def scores(self, q, k, v, cu_q, cu_k, max_q, max_k, dropout, causal, *, scale, window_size_left, window_size_right):
        assert cu_q.dtype == cu_k.dtype == torch.int32
        assert (cu_q[-1], cu_k[-1], dropout, window_size_right) == (len(q), len(k), 0, 0 if causal else -1)
        assert max_q > 1
        visible = torch.zeros(len(q), len(k), dtype=torch.bool)
        for (q0, q1), (k0, k1) in zip(pairwise(cu_q.tolist()), pairwise(cu_k.tolist()), strict=True):
            assert 0 < q1 - q0 <= max_q
            assert 0 < k1 - k0 <= max_k
            block, diagonal = visible[q0:q1, k0:k1].fill_(True), (k1 - k0) - (q1 - q0)
            if causal:
                block.tril_(diagonal)
            if window_size_left >= 0:
                block.triu_(diagonal - window_size_left)
        return dense(q, k, v, visible, scale)

    def forward(self, *args, **options):
        scores, v = self.scores(*args[:-1], **options)
        return (scores.softmax(-1) @ v).transpose(0, 1).contiguous(), scores.logsumexp(-1), *torch.empty(3)

    def backward(self, grad, q, k, v, out, lse, *args, **options):
        assert lse.is_contiguous()
        scores, values = self.scores(q, k, v, *args[:-2], **options)
        weights = (scores - lse[..., None]).exp()
        dscores = weights * (grad.transpose(0, 1) @ values.mT - (grad * out).sum(-1).T[..., None]) * options["scale"]
        repeats = q.shape[1] // k.shape[1]
        dq = torch.einsum("hqk,khd->qhd", dscores, k.repeat_interleave(repeats, 1))
        dk, dv = torch.einsum("hqk,qhd->khd", dscores, q), torch.einsum("hqk,qhd->khd", weights, grad)
        return dq, *(part.unflatten(1, (-1, repeats)).sum(2) for part in (dk, dv))


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize(
    ("window", "sinks"), [*((window, False) for window in (None, 1, 5, 145, 179, 180)), (None, True), (5, True)]
)
@pytest.mark.parametrize("path", ["fused", "softcap", "small tiles", "flash twin"])
def test_outputs_and_gradients(name, window, sinks, path, monkeypatch):
    layout, softcap = Layout(*LAYOUTS[name]), 0.4 if path == "softcap" else None
    tensors = inputs(layout, sinks=sinks)
    if path == "small tiles":
        monkeypatch.setattr(tiled, "MAX_SCORES_PER_HEAD", 1000)
        monkeypatch.setattr(attention, "CpuKernel", tiled.TiledKernel)
    if path == "flash twin":
        monkeypatch.setattr(attention, "can_flash", lambda query: True)
        with FlashTwin() as twin:
            actual = results(attention.attend, tensors, layout, window)
        assert twin.calls in (2, 4)
    else:
        actual = results(attention.attend, tensors, layout, window, softcap)
    torch.testing.assert_close(actual, results(reference, tensors, layout, window, softcap), rtol=0, atol=1e-12)


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize(
    ("heads", "programs", "sinks", "wide"),
    [
        ((2, 2), 512, True, False),
        pytest.param((4, 1), 1, False, False, marks=pytest.mark.slow),
        pytest.param((4, 2), 512, True, False, marks=pytest.mark.slow),
        pytest.param((2, 1), 512, False, True, marks=pytest.mark.slow),
    ],
)
def test_the_one_pass_kernels(name, heads, programs, sinks, wide, monkeypatch):
    if wide:
        monkeypatch.setattr(one_pass, "_WIDE_HEAD", 16)
    monkeypatch.setattr(one_pass, "serves", lambda *_: True)
    monkeypatch.setattr(one_pass, "_PROGRAMS_THAT_FILL", programs)
    layout = Layout(*LAYOUTS[name])
    tensors = inputs(layout, heads, 16, torch.float32, "cuda" if torch.cuda.is_available() else "cpu", sinks)
    actual = results(attention.attend, tensors, layout)
    assert "OnePass" in actual[0].grad_fn.name()
    expected = results(reference, [tensor.double() for tensor in tensors], layout)
    torch.testing.assert_close(actual, expected, check_dtype=False, rtol=0, atol=1e-5)


@pytest.mark.parametrize("window", [None, 64])
def test_only_inputs_outputs_and_log_sum_exps_are_saved(window):
    layout = Layout([200], [[10] * 8])
    q, k, v, _ = (tensor.requires_grad_() for tensor in inputs(layout))
    out = attention.attend(q, k, v, layout, scale=SCALE, window=window, softcap=None)
    saved = [tensor.shape for tensor in out.grad_fn.saved_tensors if tensor is not None]
    assert saved == [q.shape, k.shape, v.shape, q.shape, (4, layout.size)]


def test_tiles_stay_bounded_on_long_rows():
    plan = Layout([20_000], [[60_000, 5]]).plan(torch.device("cpu"), None)
    for segments in (plan.own, plan.shared):
        areas = [(q.stop - q.start) * (k.stop - k.start) for q, k, _ in tiled.Tiling(segments).tiles]
        assert max(areas) <= tiled.MAX_SCORES_PER_HEAD


def assert_no_worse_than_eager(actual, eager, exact):
    names = ("out", "dq", "dk", "dv", "dsinks")[: len(exact)]
    for name, ours, plain, expected in zip(names, actual, eager, exact, strict=True):
        error, allowed = (ours - expected).norm().item(), (plain - expected).norm().item()
        # Both errors are single draws of rounding noise, hence the factor.
        assert error <= 1.5 * allowed, f"{name}: error {error:.3e}, eager's {allowed:.3e}"


@pytest.mark.gpu
@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("window", [None, 5])
@pytest.mark.parametrize(
    ("dtype", "heads", "width", "softcap"),
    [
        (torch.bfloat16, (12, 2), 128, None),
        (torch.float16, (4, 4), 64, None),
        (torch.bfloat16, (4, 1), 256, None),
        (torch.bfloat16, (4, 2), 20, None),
        (torch.bfloat16, (4, 2), 64, 2.0),
    ],
)
def test_gpu_error_is_no_worse_than_eagers(name, window, dtype, heads, width, softcap):
    layout = Layout(*LAYOUTS[name])
    tensors = inputs(layout, heads, width, dtype, "cuda")
    assert_no_worse_than_eager(
        results(attention.attend, tensors, layout, window, softcap),
        results(reference, tensors, layout, window, softcap),
        results(reference, [tensor.double() for tensor in tensors], layout, window, softcap),
    )


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "width", "window", "sinks"),
    [((64, 8), 64, None, True), ((64, 8), 64, 128, True), ((8, 1), 512, None, False), ((4, 1), 256, 128, False)],
)
def test_gpu_sinks_and_wide_heads_take_no_tiles_of_torch(heads, width, window, sinks, monkeypatch):
    monkeypatch.setattr(attention, "TiledKernel", None)
    layout = Layout(*LAYOUTS["ragged"])
    tensors = inputs(layout, heads, width, torch.bfloat16, "cuda", sinks)
    assert_no_worse_than_eager(
        results(attention.attend, tensors, layout, window),
        results(reference, tensors, layout, window),
        results(reference, [tensor.double() for tensor in tensors], layout, window),
    )


@pytest.mark.gpu
@pytest.mark.parametrize(("window", "softcap"), [(None, None), (4096, None), (None, 30.0)])
def test_gpu_long_completions_take_linear_memory(window, softcap):
    layout = Layout([100], [[16_384, 16_384]])
    tensors = inputs(layout, (4, 2), 128, torch.bfloat16, "cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out, dq, _, _ = results(attention.attend, tensors, layout, window, softcap)
    used = torch.cuda.max_memory_allocated() - before
    # One completion's scores alone would take 2 GiB in bf16.
    assert used < 2**30, f"{used / 2**20:.0f} MiB"

    def last_rows(dtype):
        q, k, v, grad = (torch.cat([tensor[:100], tensor[-16_384:]]).to(dtype) for tensor in tensors)
        q, position = q[-64:].requires_grad_(), torch.arange(len(k), device="cuda")
        distance = position[-64:, None] - position
        scores, v = dense(q, k, v, (distance >= 0) & (distance < (window or len(k))), softcap=softcap)
        rows = (scores.softmax(-1) @ v).transpose(0, 1)
        return rows, *torch.autograd.grad(rows, q, grad[-64:])

    assert_no_worse_than_eager((out[-64:], dq[-64:]), last_rows(torch.bfloat16), last_rows(torch.float64))
