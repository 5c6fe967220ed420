"""A step's attention, in Triton and in torch, against each token's attention over its whole row."""

import pytest
import torch
from tables import cache_for, layout, row
from tiny_models import DEVICE

from grpokit_generation import SamplingConfig, engine
from grpokit_generation.attention import AttentionLayer
from grpokit_generation.pages import PAGE, pages_for
from grpokit_generation.rows import Field, RowTable

pytestmark = pytest.mark.usefixtures("kernels")

# (group, shared tokens, own tokens in the cache). The last row is done.
ROWS = [(0, 70, 0), (0, 70, 127), (1, 0, 0), (2, 64, 700), (3, 5, 2)]
NARROW, WIDE = [1] * 5, [4, 19, 2, 1, 3]


class Case:
    """Pages are in random order, and whatever the rows do not own, or no longer see, is NaN."""

    def __init__(self, heads, kv_heads, dim, window, softcap, widths, rounding=torch.float32, rows=ROWS, sinks=False):
        generator = torch.Generator().manual_seed(0)
        self.random = lambda *shape: torch.randn(shape, generator=generator).to(rounding).to(DEVICE).double()
        self.layer = AttentionLayer(1, dim**-0.5, window, softcap)
        if sinks:
            self.layer = self.layer._replace(sinks=self.random(heads).to(rounding) + 3)
        self.rows, self.widths, self.counts = rows, widths, [heads, kv_heads, kv_heads]
        self.heads = self.random(sum(widths) + 1, heads + 2 * kv_heads, dim)  # One token is padding.
        prompts = {group: self.random(2, kv_heads, shared, dim) for group, shared, _ in rows}
        self.earlier = [torch.cat([prompts[group], self.random(2, kv_heads, own, dim)], 2) for group, _, own in rows]
        self.columns = 1 + max(pages_for(shared) + pages_for(own + max(widths)) for _, shared, own in rows)
        self.pages = torch.randperm(len(rows) * self.columns, generator=generator).view(len(rows), -1).to(DEVICE)
        for slot, (group, shared, _) in enumerate(rows):
            first = [other for other, _, _ in rows].index(group)
            self.pages[slot, : pages_for(shared)] = self.pages[first, : pages_for(shared)]

    def fill(self, texts, dtype):
        cache = cache_for(self.counts[1], self.heads.shape[2], self.layer.window, dtype, DEVICE)
        cache.grow([self.pages.numel()])
        for data in cache.data:
            data.fill_(torch.nan)
        [pool] = cache.pools
        pool.table[: len(self.rows), : self.columns] = self.pages
        for slot, ((_, shared, own), text) in enumerate(zip(self.rows, texts, strict=True)):
            positions, window = torch.arange(text.shape[2], device=DEVICE), self.layer.window or 10**9
            seen = positions[torch.where(positions < shared, shared, shared + own + 1) - positions <= window]
            indices = seen + -shared % PAGE
            cache.vectors(1)[pool.places(self.pages[slot, indices // PAGE], indices)] = text[:, :, seen].to(dtype)
        return cache

    def run(self, with_kernels, dtype, raw=None, borrowed=None):
        """The output, and the whole cache. With `borrowed`, the output of a later layer that has only these queries."""
        cache = self.fill(self.earlier, dtype)
        table = RowTable(SamplingConfig(max_new_tokens=9999), 8, torch.device(DEVICE))
        table.load([row(i, [0] * (n + 1), [0] * own, group=group) for i, (group, n, own) in enumerate(self.rows)])
        table[Field.DONE][len(self.rows) - 1] = 1
        operations = engine.operations(with_kernels)
        step = operations.locate(table, layout(self.widths, len(self.heads)), max(self.widths) > 1)
        attention = operations.attention(cache, table, step)
        # Views of one projection, as some models hand them over.
        heads = self.heads.to(dtype)[:, :, None].split(self.counts, 1)
        output = attention.from_parts(self.layer, raw) if raw else attention(self.layer, *heads)
        if borrowed is not None:
            output.zero_()
            later, unread = self.layer._replace(number=2), [torch.full_like(part, torch.nan) for part in heads[1:]]
            output = attention.from_parts(later, borrowed) if raw else attention(later, borrowed, *unread)
        return output[:, 0].double(), torch.cat(cache.data).double()

    def expected(self):
        heads, kv_heads, _ = self.counts
        output, texts, first = torch.zeros_like(self.heads[:, :heads]), list(self.earlier), 0
        for slot, width in enumerate(self.widths[:-1]):
            new = self.heads[first : first + width, heads:].transpose(0, 1).unflatten(0, (2, kv_heads))
            texts[slot] = torch.cat([texts[slot], new], 2)
            for offset in range(width):
                end = texts[slot].shape[2] - width + offset + 1
                seen = texts[slot][:, :, max(0, end - (self.layer.window or end)) : end]
                keys, values = seen.repeat_interleave(heads // kv_heads, 1)
                scores = self.heads[first + offset, :heads, None] @ keys.mT * self.layer.scale
                if cap := self.layer.softcap:
                    scores = cap * (scores / cap).tanh()
                if self.layer.sinks is not None:
                    scores = torch.cat([scores, self.layer.sinks.double()[:, None, None]], -1)
                output[first + offset] = (scores.softmax(-1)[..., : keys.shape[1]] @ values)[:, 0]
            first += width
        return output, torch.cat(self.fill(texts, torch.float64).data)


@pytest.fixture(params=[1, 52], ids=["whole", "split"])
def sms(request, monkeypatch):
    """With one SM no row is split."""
    from grpokit_generation.kernels import gpu, spans

    monkeypatch.setattr(spans, "gpu_of", lambda _: gpu.Gpu(request.param, 0))
    monkeypatch.setattr(spans, "_PROGRAMS_AN_SM", 1)  # The interpreter takes long even over programs without work.


SHAPES = pytest.mark.parametrize(
    "shape", [(6, 2, 24, None, None), (2, 2, 8, 69, 1.5), (17, 1, 80, 1, None), (2, 1, 256, 3, 30.0)]
)


@SHAPES
@pytest.mark.parametrize("widths", [NARROW, WIDE])
def test_the_twin(shape, widths):
    case = Case(*shape, widths)
    torch.testing.assert_close(case.run(False, torch.float64), case.expected(), equal_nan=True)


@SHAPES
@pytest.mark.parametrize("widths", [NARROW, WIDE])
@pytest.mark.usefixtures("sms")
def test_the_kernel(shape, widths):
    case = Case(*shape, widths)
    torch.testing.assert_close(case.run(True, torch.float32), case.expected(), atol=2e-5, rtol=0, equal_nan=True)


@pytest.mark.parametrize("shape", [(6, 2, 8, 69, None), pytest.param((2, 1, 512, None, None), marks=pytest.mark.slow)])
@pytest.mark.parametrize("widths", [NARROW, WIDE])
@pytest.mark.parametrize("with_kernels", [False, True])
@pytest.mark.usefixtures("sms")
def test_sinks_and_borrowed_keys(shape, widths, with_kernels):
    case = Case(*shape, widths, sinks=True)
    for borrowed in (None, case.heads[:, : shape[0], None].float()):
        actual = case.run(with_kernels, torch.float32, borrowed=borrowed)
        torch.testing.assert_close(actual, case.expected(), atol=2e-5, rtol=0, equal_nan=True)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(64, 8, 64, 128, None), (8, 1, 256, 512, None), (8, 1, 512, None, None)])
@pytest.mark.parametrize("widths", [NARROW, WIDE])
def test_sinks_and_borrowed_keys_at_real_widths_are_no_worse_than_torch(shape, widths):
    case = Case(*shape, widths, torch.bfloat16, sinks=True)
    expected, _ = case.expected()
    allowed = 1.5 * (case.run(False, torch.bfloat16)[0] - expected).norm()  # Both are single draws of rounding noise.
    for borrowed in (None, case.heads[:, : shape[0], None].bfloat16()):
        assert (case.run(True, torch.bfloat16, borrowed=borrowed)[0] - expected).norm() <= allowed


@pytest.mark.parametrize("dtype", [torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)])
@pytest.mark.usefixtures("sms")
def test_the_kernel_in_low_precision_is_no_worse_than_torch(dtype):
    case = Case(12, 2, 128, None, None, [2] * 5, dtype)
    ours, eager = ((case.run(with_kernels, dtype)[0] - case.expected()[0]).norm() for with_kernels in (True, False))
    assert ours <= eager, f"the kernel's error is {ours:.3g} and torch's {eager:.3g}"


@pytest.mark.parametrize(("dim", "normed", "widths"), [(24, True, NARROW), (6, False, NARROW), (32, True, WIDE)])
def test_the_kernel_finishes_raw_heads_as_the_prefill_does(dim, normed, widths):
    from grpokit_generation.kernels.heads import RawHeads, finish_heads
    from grpokit_models import AttentionWeights, Linear, Norm

    case = Case(6, 2, dim, None, None, widths, sinks=normed)
    tokens = len(case.heads)
    cos, sin = case.random(2, 1, tokens, dim).float()
    norms = case.random(2, dim).float() if normed else (None, None)
    raw = RawHeads(case.random(3, tokens, 10 * dim).float() / 3, cos, sin, *norms, 1e-6)
    linears = [Linear(torch.empty(heads * dim, 0)) for heads in (6, 2, 2, 0)]
    weights = AttentionWeights(*linears, *(Norm(weight, 1e-6) for weight in norms), dim)
    case.heads = torch.cat(finish_heads(raw.parts, weights, cos, sin, torch.float32), 1).double()
    queries = raw._replace(parts=raw.parts[..., : 6 * dim].contiguous())
    for borrowed in (None, queries):
        actual = case.run(True, torch.float32, raw, borrowed)
        torch.testing.assert_close(actual, case.expected(), atol=2e-5, rtol=0, equal_nan=True)


@pytest.mark.gpu
@pytest.mark.parametrize("count", [2, 21, 70])
@pytest.mark.parametrize("width", [1, 4])
def test_long_rows_on_a_whole_gpu_give_the_same_bits_each_time(count, width):
    rows = [(slot // 8, 127, 5000 - 61 * slot) for slot in range(count)]
    case = Case(16, 8, 32, None, None, [width] * count, rows=rows)
    first, *others = (case.run(True, torch.float32)[0] for _ in range(3))
    torch.testing.assert_close(first, case.expected()[0], atol=2e-5, rtol=0)
    assert all(torch.equal(first, other) for other in others)
