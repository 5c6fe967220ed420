"""The Triton kernels around the forward pass, against their torch twins."""

from pathlib import Path

import pytest
import torch
from tables import layout, row
from tiny_models import DEVICE, PROMPTS, SEEDS, assert_logprobs, build, token_ids

from grpokit_generation import Sampler, SamplingConfig, engine
from grpokit_generation.draws import filtered_scores
from grpokit_generation.rows import CONTEXT, Field, RowTable

pytestmark = pytest.mark.usefixtures("kernels")


def table_with(config, vocab, prompts, keys=None):
    table = RowTable(config, vocab, torch.device(DEVICE))
    table.load([row(slot, prompt, key=keys[slot] if keys else 0) for slot, prompt in enumerate(prompts)])
    return table


def advance(with_kernels, table, widths, logits):
    operations = engine.operations(with_kernels)
    step = operations.locate(table, layout(widths, len(logits)), max(widths) > 1)
    operations.advance(table, step, logits)
    return step


def state_of(table):
    logprobs = table.records[:, Field.LOGPROBS :].view(torch.float32)
    return [table.records[:, : Field.LOGPROBS], logprobs, table.text, table.seen]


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
    config = SamplingConfig(max_new_tokens=2, stop_token_ids=range(0, vocab, 3), **options)
    logits = 2 * torch.randn(3, 5, vocab + 5, generator=torch.Generator().manual_seed(0))
    logits[:, 1] -= 20  # A threshold among negative numbers.
    logits[:, 2, : vocab // 2] = -torch.inf
    logits[:, 3, vocab - 1] = 9
    logits = logits.to(DEVICE, dtype)[..., :vocab]
    prompts = logits[0, :4].topk(2).indices.tolist()
    results = []
    for with_kernels in (True, False):
        table = table_with(config, vocab, prompts, [1, -(2**63), 2**63 - 1, 12345678901234])
        for step in logits:
            advance(with_kernels, table, [1] * 4, step)
        results.append(state_of(table))
    torch.testing.assert_close(*results, atol=2e-5, rtol=0)


def test_drafting_and_verifying_match_their_twins():
    """Four likely tokens make matches of every length. Row 0 is behind, and the last row has no sibling."""
    generator = torch.Generator().manual_seed(0)
    config = SamplingConfig(max_new_tokens=26, stop_token_ids=[4], repetition_penalty=1.5)
    texts = [torch.randint(4, (length,), generator=generator).tolist() for length in (9, 21, 0, 14, 3)]
    rows = [row(slot, [1, 2, 3], text, group=slot // 4, key=slot) for slot, text in enumerate(texts)]
    logits = torch.randn(4, 22, 7, generator=generator) + torch.tensor([3, 1, 1, 0, -1, -9, -9])
    results = []
    for with_kernels in (True, False):
        table = RowTable(config, 7, torch.device(DEVICE))
        table.load([rows[0]._replace(fed=2), *rows[1:]])
        results.append([])
        for widths, step in zip([[5, 4, 4, 4, 4], [3, 4, 2, 4, 1], [4] * 5, [4] * 5], logits.to(DEVICE), strict=True):
            engine.operations(with_kernels).draft(table, layout(widths, 22))
            results[-1] += [table.text.clone(), advance(with_kernels, table, widths, step)[:-1]]
        results[-1] += state_of(table)
    torch.testing.assert_close(*results, atol=2e-5, rtol=0)
    assert 0 < table[Field.HITS].sum() < table[Field.TRIES].sum()
    assert table[Field.DONE][:5].any()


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
    from grpokit_generation.kernels import sampling, steps

    launches = []

    class Recorder:
        def __getitem__(self, grid):
            return lambda *args, **kwargs: launches.append(args)

    monkeypatch.setattr(sampling, "_weigh_chunks", Recorder())
    monkeypatch.setattr(sampling, "_draw", Recorder())
    config = SamplingConfig(max_new_tokens=1, **options)
    logits = 2 * torch.randn(3, 8300, generator=torch.Generator().manual_seed(1)) + torch.tensor([[0], [-30], [-3]])
    logits = logits.to(DEVICE, dtype)
    table = table_with(config, 8300, [[0]] * 3)
    sampling.draw(table, steps.locate(table, layout([1] * 3, 3), False), logits)
    kept = logits.float() >= launches[0][3][:, None]
    expected = filtered_scores(logits.double(), None, config).isfinite()
    assert torch.equal(kept, expected), f"kept {kept.sum(1).tolist()}, expected {expected.sum(1).tolist()}"


@pytest.mark.parametrize("broken", [1, pytest.param(4099, marks=pytest.mark.gpu)])
@pytest.mark.filterwarnings("ignore:All-NaN")
def test_nan_logits_give_a_valid_token_and_a_nan_logprob(broken):
    table = table_with(SamplingConfig(max_new_tokens=2), 4099, [[0]])
    logits = torch.zeros(1, 4099, device=DEVICE)
    logits[0, -broken:] = torch.nan
    advance(True, table, [1], logits)
    assert 0 <= table.text[0, CONTEXT] < 4099
    assert table[Field.LOGPROBS].view(torch.float32)[0].isnan()


@pytest.mark.slow
def test_a_whole_rollout_through_the_kernels(monkeypatch):
    """Padded batches, bursts of steps and reports read late, with rows waiting for a batch slot."""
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
def test_real_matmuls_compile_into_shared_memory_and_registers(run_compiler, capability):
    assert f"_project sm_{capability}" in run_compiler(Path(__file__).with_name("compile_projections.py"), capability)


@pytest.mark.slow
@pytest.mark.parametrize("capability", ["75", "80", "86", "89", "90", "100", "120"])
def test_kernels_compile_within_shared_memory(run_compiler, capability):
    printed = run_compiler(Path(__file__).with_name("compile_kernels.py"), capability)
    sampling = "_find_thresholds", "_weigh_chunks", "_draw", "_locate", "_append", "_draft", "_convolve", "_delta_rule"
    for kernel in (
        "_attend",
        "_divide",
        "_merge",
        "_add_and_normalise",
        "_finish_heads",
        "_tabulate",
        *sampling,
    ):
        assert f"{kernel} sm_{capability}" in printed
    assert (f"_project sm_{capability}" in printed) == (capability != "75")
