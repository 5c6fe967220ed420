"""Tiny random models, and the plain computations that the sampler is compared with."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from grpokit_models import WRAPPERS, tiny_config
from grpokit_models.stock_fla import without_fla

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
VOCAB = 97
PROMPTS = [[5, 9, 33, 2, 71, 8, 40, 12, 6], [7], [11, 3, 60, 3], [90, 4, 4, 18]]
SEEDS = [10, 11, 12, 13]

_SIZES = {"vocab_size": VOCAB, "hidden_size": 64, "max_position_embeddings": 128, "initializer_range": 0.2}
_VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}


def build(family="llama", device="cpu", dtype=torch.float32, **overrides):
    torch.manual_seed(0)
    unknown = family == "llava_next"  # a wrapper that the registry lacks
    if family in ("qwen2_vl", "qwen2_5_vl"):  # Their tiny rotary sections need heads of 8 channels.
        overrides["num_attention_heads"] = 8
    config = tiny_config("llama" if unknown else family, **_SIZES | overrides)
    if unknown:  # The prompts hold its placeholder, as a completion may.
        config = AutoConfig.for_model(family, text_config=config, vision_config=dict(_VISION), image_token_index=33)
    auto = AutoModelForImageTextToText if unknown or family in WRAPPERS else AutoModelForCausalLM
    attention = "eager" if family == "gemma2" else None
    return auto.from_config(config, dtype=dtype, attn_implementation=attention).to(device).eval()


def with_lora(model, **options):
    from peft import LoraConfig, get_peft_model

    settings = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "init_lora_weights": False, **options}
    return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **settings)).eval()


@torch.no_grad()
def plain_logits(model, prompt, tokens):
    """The logits before each of `tokens`, from one unbatched forward without a cache."""
    ids = torch.tensor([[*prompt, *tokens[:-1]]], device=model.device)
    with without_fla(model).active():  # Its kernels compute fp32 in TF32.
        return model(input_ids=ids, use_cache=False).logits[0, -len(tokens) :].double().cpu()


def logprob_errors(model, prompts, groups, temperature=1.0):
    errors = []
    for prompt, group in zip(prompts, groups, strict=True):
        for completion in group:
            logprobs = (plain_logits(model, prompt, completion.token_ids) / temperature).log_softmax(-1)
            expected = logprobs[range(len(logprobs)), completion.token_ids]
            errors.append((torch.tensor(completion.sampler_logprobs) - expected).abs())
    return torch.cat(errors)


def assert_logprobs(model, prompts, groups, temperature=1.0):
    error = logprob_errors(model, prompts, groups, temperature).max()
    assert error < 2e-4, f"log-probs are up to {error:.3g} from the model's own"


def assert_as_close_as_own_forward(model, exact, prompts, groups):
    """`exact` is a wider copy of the 16-bit `model`."""
    eager = []
    for prompt, group in zip(prompts, token_ids(groups), strict=True):
        for ids in group:
            own, expected = (plain_logits(scorer, prompt, ids).log_softmax(-1) for scorer in (model, exact))
            eager.append((own - expected)[range(len(ids)), ids])
    # Both errors are rounding noise of one size over hundreds of tokens, and a fault would be many times larger.
    assert logprob_errors(exact, prompts, groups).norm() <= 1.25 * torch.cat(eager).norm()


def assert_greedy(model, prompts, groups):
    """Each token is the argmax after those before it, which makes the whole the plain greedy sequence."""
    for prompt, group in zip(prompts, groups, strict=True):
        for tokens in {completion.token_ids for completion in group}:
            assert list(tokens) == plain_logits(model, prompt, tokens).argmax(-1).tolist()


def token_ids(groups):
    return [[completion.token_ids for completion in group] for group in groups]
