"""Every registered family on each fast path, against its own forward pass on one row at a time in float64."""

import copy
from pathlib import Path

import pytest
import torch

from grpokit_generation import Sampler, SamplingConfig
from grpokit_loss import head_of, token_logprobs
from grpokit_models import (
    FAMILIES,
    WRAPPERS,
    Attention,
    describe,
    has_experts,
    models_table,
    tiny_model,
    without_failing_fla,
)
from grpokit_packing import FusedLayers, GroupedExperts, pack, packed_attention, unsupported_reason

ROOT = Path(__file__).parents[1]
# The first prompt is longer than every tiny model's window. They hold the pad id and the image placeholder.
PROMPTS = [[5, 9, 33, 2, 51, 0, 40, 12, 6], [7], [11, 3, 60, 3]]
SEEDS = [10, 11, 12]
GREEDY = SamplingConfig(max_new_tokens=8, top_k=1)
SAMPLED = SamplingConfig(max_new_tokens=8, temperature=1.3, stop_token_ids=range(56, 64))
AS_PUBLISHED = {
    "gemma3": {"final_logit_softcapping": None},  # The wrapper's own head would leave out its language model's cap.
    "qwen2_moe": {"use_sliding_window": False, "layer_types": None},  # Its attention is not told a window.
}


def table_says(name, column):
    """For a wrapper, what it says of the language model inside the tiny one."""
    header, *rows = ([cell.strip() for cell in line.split("|")] for line in models_table().splitlines())
    answer = next(row for row in rows if row[2] == f"`{name}`")[header.index(column)]
    return table_says(WRAPPERS[name].tiny_text, column) if answer.startswith("as its") else answer == "yes"


def unbatched(model, prompts, completions, temperature=1.0):
    """Log-probs over the vocabulary before each completion token, and those of the tokens themselves."""
    logits, targets = [], []
    for prompt, group in zip(prompts, completions, strict=True):
        for row in group:
            ids = torch.tensor([[*prompt, *row[:-1]]], device=model.device)
            logits.append(model(input_ids=ids, use_cache=False).logits[0, -len(row) :].double())
            targets += row
    logprobs = (torch.cat(logits) / temperature).log_softmax(-1)
    return logprobs, logprobs[range(len(targets)), targets]


def packed(model, prompts, completions, temperature=1.0):
    """The tokens' log-probs from the model's own logits, and from the fused head."""
    batch = pack(prompts, completions)[0].to(model.device)
    head, hidden = head_of(model), []
    hook = model.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: hidden.append(inputs[0][0]))
    with hook, packed_attention(model):
        logits = model(**batch.model_inputs(), logits_to_keep=batch.predictors).logits[0]
    own = (logits.double() / temperature).log_softmax(-1).gather(1, batch.target_ids[:, None])[:, 0]
    return own, token_logprobs(hidden[0], head, batch.target_ids, temperature=temperature).logprobs


def gradient(model, logprobs):
    weights = torch.arange(len(logprobs), device=logprobs.device).cos()
    parts = torch.autograd.grad((logprobs * weights).sum(), [*model.parameters()], retain_graph=True, allow_unused=True)
    return torch.cat([part.flatten() for part in parts if part is not None]).double()


def sample(sampler, prompts, group_size):
    groups = sampler.sample(prompts, group_size, seeds=SEEDS)
    logprobs = [value for group in groups for completion in group for value in completion.sampler_logprobs]
    return [[completion.token_ids for completion in group] for group in groups], torch.tensor(logprobs)


@pytest.mark.parametrize("name", [*FAMILIES, *WRAPPERS])
def test_decoding_packed_gradient_and_head(name, monkeypatch):
    model = tiny_model(name, **AS_PUBLISHED.get(name, {}))
    exact = copy.deepcopy(model).double()
    mixers = [layer.mixer for layer in describe(model.config).layers]
    assert all((mixer.window or 0) < len(PROMPTS[0]) for mixer in mixers if isinstance(mixer, Attention))

    sampler = Sampler(model, GREEDY)
    assert (sampler.fallback_reason is None) == table_says(name, "Rollout engine"), sampler.fallback_reason
    greedy, _ = sample(sampler, PROMPTS, 1)
    completions, sampler_logprobs = sample(Sampler(model, SAMPLED), PROMPTS, 2)
    assert [len(row) for (row,) in greedy] == [8] * len(PROMPTS)
    assert unbatched(exact, PROMPTS, greedy)[0].argmax(-1).tolist() == [token for (row,) in greedy for token in row]
    assert (sampler_logprobs - unbatched(exact, PROMPTS, completions, 1.3)[1]).abs().max() < 2e-4

    assert table_says(name, "Packing")
    assert table_says(name, "Fused head")
    assert unsupported_reason(exact) is None
    # Models cast to float32 for their norms and softmaxes, so those casts are widened.
    monkeypatch.setattr(torch, "float32", torch.float64)
    monkeypatch.setattr(torch, "float", torch.float64)
    monkeypatch.setattr(torch.Tensor, "float", torch.Tensor.double)
    completions[1].append((4,))  # A row of one token feeds nothing to the model.
    _, expected = unbatched(exact, PROMPTS, completions, 1.3)
    expected_gradient = gradient(exact, expected)
    for logprobs in packed(exact, PROMPTS, completions, 1.3):
        assert (logprobs - expected).norm() < 1e-12 * expected.norm()
        assert (gradient(exact, logprobs) - expected_gradient).norm() < 1e-12 * expected_gradient.norm()


ALL_EXPERTS = {"num_experts_per_tok": 4, "moe_intermediate_size": 256}  # Rounding cannot then change a route.
DELTA_HEADS = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "head_dim": 256}
DELTA_HEADS["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
REAL_WIDTHS = {
    **{name: {} for name in ("cohere2", "glm4", "ministral", "olmo3", "qwen3", "lfm2")},
    "gemma3_text": {"head_dim": 256, "query_pre_attn_scalar": 256},
    "gemma4_text": {"head_dim": 256, "global_head_dim": 512, "vocab_size_per_layer_input": 4096},
    "gpt_oss": {"head_dim": 64, "num_experts_per_tok": 4},
    "olmoe": {"num_experts_per_tok": 4},
    "qwen3_moe": ALL_EXPERTS,
    "qwen3_5_text": DELTA_HEADS,
}


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:Decoding runs")
@pytest.mark.parametrize("name", REAL_WIDTHS)
def test_bf16_at_real_head_widths_is_as_close_as_eager(name):
    sizes = {"hidden_size": 1024, "intermediate_size": 2048, "num_attention_heads": 8, "head_dim": 128}
    window = {"sliding_window": 96} if FAMILIES[name].sliding_window else {}
    model = tiny_model(name, vocab_size=4096, initializer_range=0.03, **sizes | window | REAL_WIDTHS[name])
    model.to("cuda", torch.bfloat16)
    with without_failing_fla(model).active():
        assert_as_close_as_eager(name, model)


def assert_as_close_as_eager(name, model):
    exact = copy.deepcopy(model).double()
    generator = torch.Generator().manual_seed(0)
    prompts = [torch.randint(4096, (length,), generator=generator).tolist() for length in (300, 70, 1)]

    sampler = Sampler(model, SamplingConfig(max_new_tokens=48))
    completions, sampler_logprobs = sample(sampler, prompts, 4)
    assert (sampler.no_graphs_reason is None) == table_says(name, "Rollout engine"), sampler.no_graphs_reason
    assert unsupported_reason(model) is None
    layers = FusedLayers(model)
    assert (layers.unsupported_reason is None) == table_says(name, "Fused step and layers")
    assert sampler._engine.decoder.fused == table_says(name, "Fused step and layers")
    experts = GroupedExperts(model)
    assert (experts.unsupported_reason is None) == has_experts(model), experts.unsupported_reason

    _, expected = unbatched(exact, prompts, completions)
    _, eager = unbatched(model, prompts, completions)
    with layers.active(), experts.active():
        _, fused = packed(model, prompts, completions)
    # All of these errors are rounding noise of one size, and a fault would be many times larger.
    allowed = 1.5 * (eager - expected).norm()
    assert (sampler_logprobs.cuda() - expected).norm() <= allowed
    assert (fused - expected).norm() <= allowed
    expected_gradient = gradient(exact, expected)
    allowed = 1.5 * (gradient(model, eager) - expected_gradient).norm()
    assert (gradient(model, fused) - expected_gradient).norm() <= allowed


@pytest.mark.parametrize("package", ["generation", "packing", "loss", "checkpointing"])
def test_only_the_models_package_knows_a_model_type(package):
    names = ["model_type", *(f'"{name}"' for name in (*FAMILIES, *WRAPPERS))]
    sources = {file.name: file.read_text() for file in (ROOT / "packages" / package / "src").rglob("*.py")}
    assert sources
    assert [(file, name) for file, source in sources.items() for name in names if name in source] == []


def test_the_docs_hold_the_table_of_models():
    page = (ROOT / "docs/models.md").read_text()
    assert f"\n\n{models_table()}\n\n" in page, "paste the output of `python -m grpokit_models` into docs/models.md"
