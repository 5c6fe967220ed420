import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from grpokit_packing import pack, packed_attention

SIZES = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 0,
    # Large enough for attention to be far from uniform, so that a wrong position or key shows.
    "initializer_range": 0.15,
}
MIXED = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
QWEN = {**MIXED, "use_sliding_window": True}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
FAMILIES = {
    "cohere2": MIXED,
    "gemma2": {**MIXED, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 5},
    "gemma3_text": {**MIXED, "query_pre_attn_scalar": 5},
    "gpt2": {"attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "scale_attn_by_inverse_layer_idx": True},
    "granite": {"attention_multiplier": 0.2},
    "granitemoe": {"num_local_experts": 4},
    "ministral": MIXED,
    "mistral": {"sliding_window": 4},
    "mixtral": {"sliding_window": 4, "num_local_experts": 4},
    "olmo3": MIXED,
    "olmoe": EXPERTS,
    "phi3": {"sliding_window": 4},
    "qwen2": QWEN,
    "qwen2_moe": {**QWEN, **EXPERTS, "shared_expert_intermediate_size": 16},
    "qwen3": QWEN,
    "qwen3_moe": {**EXPERTS, "sliding_window": 4, "use_sliding_window": True},
    "smollm3": {**QWEN, "no_rope_layers": [1, 0]},
    "starcoder2": {"sliding_window": 4},
}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 32}
LANGUAGE_MODELS = {"gemma3": "gemma3_text", "llava": "llama", "mistral3": "mistral"}


@pytest.fixture
def tiny():
    """Build a random model whose sliding windows, where it has any, are shorter than the tests' rows."""

    def build(family, dtype=torch.float64, **overrides):
        torch.manual_seed(0)
        if inner := LANGUAGE_MODELS.get(family):
            text = {"model_type": inner} | SIZES | FAMILIES.get(inner, {}) | overrides
            # The image placeholder turns up throughout the tests' rows, as it may in a completion.
            config = AutoConfig.for_model(family, text_config=text, vision_config=dict(VISION), image_token_id=0)
        else:
            config = AutoConfig.for_model(family, **SIZES | FAMILIES.get(family, {}) | overrides)
        auto = AutoModelForImageTextToText if inner else AutoModelForCausalLM
        model = auto.from_config(config, attn_implementation="eager", experts_implementation="eager")
        return model.to(dtype).train()

    return build


@pytest.fixture
def rollout():
    """Draw groups of token ids from (prompt length, completion lengths) pairs. The pad id turns up throughout."""

    def draw(shapes=((7, (6, 1, 9, 2)), (3, (1, 1)), (4, ()), (1, (8, 0, 3)), (5, (4,)))):
        generator = torch.Generator().manual_seed(0)

        def ids(count):
            return torch.randint(-8, 64, (count,), generator=generator).clamp(min=0).tolist()

        return [ids(prompt) for prompt, _ in shapes], [[ids(length) for length in rows] for _, rows in shapes]

    return draw


def _backward(model, scored):
    """Backpropagate a weighted sum from each forward pass. Return all log-probs and gradients, flattened."""
    model.zero_grad()
    found = {}
    for logits, targets, rows, lengths in scored:
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        logps = logits.log_softmax(-1).gather(1, targets[:, None])[:, 0]
        weights = torch.cat([(torch.arange(n) + 3 * g + 7 * m).cos() for (g, m), n in zip(rows, lengths, strict=True)])
        (logps * weights.to(logps)).sum().backward()
        found.update(zip(rows, logps.detach().split(lengths), strict=True))
    grads = [parameter.grad.flatten() for parameter in model.parameters() if parameter.grad is not None]
    return torch.cat([found[row] for row in sorted(found)]).double(), torch.cat(grads).double()


@pytest.fixture
def unbatched():
    def run(model, prompts, completions):
        def scored():
            for group, prompt in enumerate(prompts):
                for member, row in enumerate(completions[group]):
                    ids = torch.tensor(prompt + row, device=model.device)
                    logits = model(input_ids=ids[None], use_cache=False).logits[0, len(prompt) - 1 : -1]
                    yield logits, ids[len(prompt) :], [(group, member)], [len(row)]

        return _backward(model, scored())

    return run


@pytest.fixture
def packed():
    def run(model, prompts, completions, budget=None):
        def scored():
            for batch in pack(prompts, completions, token_budget=budget):
                batch = batch.to(model.device)
                logits = model(**batch.model_inputs(), logits_to_keep=batch.predictors).logits[0]
                yield logits, batch.target_ids, batch.rows, batch.lengths

        with packed_attention(model):
            return _backward(model, scored())

    return run
