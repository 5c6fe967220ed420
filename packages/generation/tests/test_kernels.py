"""The Triton kernels against their torch twins."""

from pathlib import Path

import pytest
import torch
from tiny_models import DEVICE, PROMPTS, SEEDS, assert_logprobs, build, token_ids

from grpokit_generation import Sampler, SamplingConfig, attention, engine
from grpokit_generation.cache import Cache, CacheShape
from grpokit_generation.rows import EMPTY_BATCH_SLOT, Rows, RowTable, advance

pytestmark = pytest.mark.usefixtures("kernels")

# (prompt_start, prompt_length, own_start, earlier tokens of its own). The first two rows share a prompt.
ROWS = [(3, 70, 80, 0), (3, 70, 90, 67), (160, 1, 170, 0), (175, 5, 181, 2)]


def attend(implementation, dtype, heads, kv_heads, dim, layer, rounding, done=0, **options):
    """The output and the whole cache after one call. Every slot that the rows do not own holds NaN."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape):
        return torch.randn(shape, generator=generator).to(rounding).to(DEVICE, dtype)

    start, length, own, earlier = torch.tensor(ROWS, device=DEVICE).T.contiguous()
    zeros = torch.zeros_like(start)
    rows = Rows(zeros, length + earlier, start, length, own, earlier + 1, zeros + done, zeros)
    cache = Cache(CacheShape(2, kv_heads, dim), dtype, torch.device(DEVICE))
    with cache.allocated(187):
        cache.data.fill_(torch.nan)
        for slots in [slice(first, first + size) for row in ROWS for first, size in (row[:2], row[2:])]:
            cache.data[1, :, :, slots] = random(*cache.data[1, :, :, slots].shape)
        # Views of one projection, as some models hand them over.
        merged = random(len(ROWS), 1, heads + 2 * kv_heads, dim).transpose(1, 2)
        output = implementation(cache, rows, **options)(layer, *merged.split([heads, kv_heads, kv_heads], 1))
        return output.double(), cache.data.double()


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "window", "softcap", "splits"),
    [
        (6, 2, 24, None, None, 1),
        (6, 2, 24, None, None, 3),
        (2, 2, 8, 69, 1.5, 2),
        (17, 1, 80, 1, None, 1),
        (2, 1, 256, 40, 30.0, 5),
    ],
)
def test_attention_matches_its_twin(heads, kv_heads, dim, window, softcap, splits):
    from grpokit_generation.kernels.attention import DecodeAttention

    case = heads, kv_heads, dim, attention.AttentionLayer(1, 0.2, window, softcap), torch.float32
    actual = attend(DecodeAttention, torch.float32, *case, splits=splits)
    expected = attend(attention.DecodeAttention, torch.float64, *case)
    assert expected[0].isfinite().all()
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=0, equal_nan=True)


@pytest.mark.parametrize("splits", [1, 4])
@pytest.mark.parametrize("dtype", [torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)])
def test_attention_in_low_precision_is_no_worse_than_torch(dtype, splits):
    from grpokit_generation.kernels.attention import DecodeAttention

    case = 12, 2, 128, attention.AttentionLayer(1, 0.09, None, None), dtype
    exact = attend(attention.DecodeAttention, torch.float64, *case)[0]
    ours = (attend(DecodeAttention, dtype, *case, splits=splits)[0] - exact).norm()
    eager = (attend(attention.DecodeAttention, dtype, *case)[0] - exact).norm()
    assert ours <= eager, f"the kernel's error is {ours:.3g} and torch's {eager:.3g}"


@pytest.mark.parametrize(("dim", "normed", "splits"), [(24, True, 1), (6, False, 3), (128, False, 1)])
def test_attention_finishes_raw_heads_as_the_prefill_does(dim, normed, splits):
    from grpokit_generation.kernels.attention import DecodeAttention
    from grpokit_generation.kernels.heads import RawHeads, finish_heads

    torch.manual_seed(0)
    cos, sin = torch.randn(2, 1, len(ROWS), dim, device=DEVICE)
    norms = torch.randn(2, dim, device=DEVICE) if normed else (None, None)
    raw = RawHeads(torch.randn(3, len(ROWS), 10 * dim, device=DEVICE) / 3, cos, sin, *norms, 1e-6)

    def fused(cache, rows):
        return lambda layer, *_: DecodeAttention(cache, rows, splits).from_parts(layer, raw)

    def apart(cache, rows):
        heads = [part.transpose(0, 2).double() for part in finish_heads(raw, 2, torch.float32)]
        return lambda layer, *_: attention.DecodeAttention(cache, rows)(layer, *heads)

    case = 6, 2, dim, attention.AttentionLayer(1, 0.2, None, None), torch.float32
    actual, expected = attend(fused, torch.float32, *case), attend(apart, torch.float64, *case)
    assert expected[0].isfinite().all()
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=0, equal_nan=True)


def test_rows_that_are_done_write_nothing():
    from grpokit_generation.kernels.attention import DecodeAttention

    case = torch.float32, 6, 2, 24, attention.AttentionLayer(0, 0.2, None, None), torch.float32
    output, cache = attend(DecodeAttention, *case, done=1, splits=3)
    assert output.isfinite().all()
    assert cache[0].isnan().all()


@pytest.mark.parametrize(
    ("vocab", "dtype", "options"),
    [
        (4099, torch.float32, {}),
        (4099, torch.bfloat16, {"top_k": 300, "top_p": 0.9}),
        (8200, torch.float32, {"top_p": 0.5, "temperature": 2.0}),
        (2048, torch.float16, {"top_k": 5, "repetition_penalty": 3.0}),
        (2049, torch.float32, {"min_p": 0.2, "temperature": 1.7, "top_k": 5000}),
        (3, torch.float32, {"repetition_penalty": 0.5, "temperature": 0.7}),
        pytest.param(151936, torch.bfloat16, {"top_k": 50, "top_p": 0.95, "min_p": 0.01}, marks=pytest.mark.gpu),
    ],
)
def test_sampling_matches_its_twin(vocab, dtype, options):
    from grpokit_generation.kernels import sampling

    config = SamplingConfig(max_new_tokens=2, stop_token_ids=range(0, vocab, 3), **options)
    batch_slots = torch.tensor([4, 0, 7, 2, EMPTY_BATCH_SLOT], device=DEVICE)
    logits = 2 * torch.randn(3, len(batch_slots), vocab + 5, generator=torch.Generator().manual_seed(0))
    logits[:, 1] -= 20  # A threshold among negative numbers.
    logits[:, 2, : vocab // 2] = -torch.inf
    logits[:, 3, vocab - 1] = 9
    logits = logits.to(DEVICE, dtype)[..., :vocab]
    prompts = logits[0, :4].topk(2).indices.tolist()
    results = []
    for implementation in (sampling.advance, advance):
        table = RowTable(config, vocab, torch.device(DEVICE))
        table.tokens.zero_()
        table.logprobs.zero_()
        table.start(batch_slots[:4], prompts, [(0, 0)] * 4, [1, -(2**63), 2**63 - 1, 12345678901234])
        for step in logits:
            implementation(table, batch_slots, step)
        results.append([*table.rows, table.tokens, table.logprobs, table.seen])
    torch.testing.assert_close(*results, atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {"top_k": 1}),
        (torch.bfloat16, {"top_k": 700}),
        (torch.float32, {"top_k": 8000, "top_p": 0.6, "temperature": 0.8}),
        (torch.bfloat16, {"top_p": 0.9, "min_p": 0.003}),
    ],
)
def test_thresholds_keep_exactly_the_twins_tokens(monkeypatch, dtype, options):
    from grpokit_generation.draws import filtered_scores
    from grpokit_generation.kernels import sampling

    launches = []

    class Recorder:
        def __getitem__(self, grid):
            return lambda *args, **kwargs: launches.append(args)

    monkeypatch.setattr(sampling, "_weigh_chunks", Recorder())
    monkeypatch.setattr(sampling, "_draw_and_append", Recorder())
    config = SamplingConfig(max_new_tokens=1, **options)
    logits = 2 * torch.randn(3, 8300, generator=torch.Generator().manual_seed(1)) + torch.tensor([[0], [-30], [-3]])
    logits, batch_slots = logits.to(DEVICE, dtype), torch.arange(3, device=DEVICE)
    table = RowTable(config, 8300, torch.device(DEVICE))
    table.start(batch_slots, [[0]] * 3, [(0, 0)] * 3, [0] * 3)
    sampling.advance(table, batch_slots, logits)
    kept = logits.float() >= launches[0][5][:, None]
    expected = filtered_scores(logits.double(), None, config).isfinite()
    assert torch.equal(kept, expected), f"kept {kept.sum(1).tolist()}, expected {expected.sum(1).tolist()}"


@pytest.mark.parametrize("broken", [1, pytest.param(4099, marks=pytest.mark.gpu)])
@pytest.mark.filterwarnings("ignore:All-NaN")
def test_nan_logits_give_a_valid_token_and_a_nan_logprob(broken):
    from grpokit_generation.kernels import sampling

    table = RowTable(SamplingConfig(max_new_tokens=2), 4099, torch.device(DEVICE))
    batch_slots = torch.arange(1, device=DEVICE)
    table.start(batch_slots, [[0]], [(0, 0)], [0])
    logits = torch.zeros(1, 4099, device=DEVICE)
    logits[0, -broken:] = torch.nan
    sampling.advance(table, batch_slots, logits)
    assert 0 <= table.tokens[0, 0] < 4099
    assert table.logprobs[0, 0].isnan()


@pytest.mark.slow
def test_a_whole_rollout_through_the_kernels(monkeypatch):
    """Padded batches, bursts of steps and flags read late, with rows waiting for a batch slot."""
    model = build("gemma2", DEVICE, num_key_value_heads=1)
    config = SamplingConfig(max_new_tokens=10, temperature=1.5, stop_token_ids=range(80, 97), repetition_penalty=1.2)
    results = []
    for kernels in (False, True):
        monkeypatch.setattr(engine, "kernels_serve", lambda *_, kernels=kernels: kernels)
        sampler = Sampler(model, config, max_rows=4)
        assert sampler.fallback_reason is None
        results.append(sampler.sample(PROMPTS[:2], 3, seeds=SEEDS[:2]))
    assert token_ids(results[0]) == token_ids(results[1])
    assert len({len(completion.token_ids) for group in results[1] for completion in group}) > 2
    assert_logprobs(model, PROMPTS[:2], results[1], 1.5)


@pytest.mark.slow
def test_kernels_compile_for_ampere_and_hopper(run_compiler):
    printed = run_compiler(Path(__file__).with_name("compile_kernels.py"))
    sampling = "_find_thresholds", "_weigh_chunks", "_draw_and_append"
    for kernel in ("_attend", "_merge", "_project", "_add_and_normalise", "_finish_heads", "_tabulate", *sampling):
        assert f"{kernel} sm_86" in printed
        assert f"{kernel} sm_90" in printed
