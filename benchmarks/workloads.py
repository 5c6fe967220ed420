"""The benchmark workloads.

Weights are random, so nothing is downloaded. Prompts are uniform random token ids. Completions are ragged because the
last `vocab_size // mean_completion` token ids all end a sequence.
"""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

MODELS: dict[str, dict[str, Any]] = {
    "qwen2.5-1.5b": {
        "model_type": "qwen2",
        "vocab_size": 151936,
        "hidden_size": 1536,
        "intermediate_size": 8960,
        "num_hidden_layers": 28,
        "num_attention_heads": 12,
        "num_key_value_heads": 2,
        "tie_word_embeddings": True,
        "max_position_embeddings": 32768,
    },
    "qwen2.5-7b": {
        "model_type": "qwen2",
        "vocab_size": 152064,
        "hidden_size": 3584,
        "intermediate_size": 18944,
        "num_hidden_layers": 28,
        "num_attention_heads": 28,
        "num_key_value_heads": 4,
        "tie_word_embeddings": False,
        "max_position_embeddings": 32768,
    },
    "tiny": {
        "model_type": "qwen2",
        "vocab_size": 4096,
        "hidden_size": 128,
        "intermediate_size": 512,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "tie_word_embeddings": True,
        "max_position_embeddings": 4096,
    },
}


@dataclass(frozen=True)
class StepWorkload:
    """One optimizer step: a rollout and its update."""

    model: str
    prompts: int
    generations: int
    prompt_tokens: int
    max_completion: int
    mean_completion: int


@dataclass(frozen=True)
class LossWorkload:
    """The head and the loss, forward and backward."""

    sequences: int
    length: int
    hidden_size: int
    vocab_size: int


STEPS = {
    "reasoning": StepWorkload("qwen2.5-1.5b", 16, 8, prompt_tokens=128, max_completion=512, mean_completion=256),
    "long-prompt": StepWorkload("qwen2.5-1.5b", 8, 8, prompt_tokens=2048, max_completion=128, mean_completion=64),
    "cpu-smoke": StepWorkload("tiny", 4, 8, prompt_tokens=256, max_completion=64, mean_completion=32),
}

LOSSES = {
    "1.5b": LossWorkload(sequences=16, length=1024, hidden_size=1536, vocab_size=151936),
    "7b": LossWorkload(sequences=8, length=4096, hidden_size=3584, vocab_size=152064),
}


def build_model(name: str, dtype: torch.dtype, device: torch.device | str) -> PreTrainedModel:
    """The named architecture with its own seeded initialisation, built on the device."""
    torch.manual_seed(0)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(**MODELS[name]), dtype=dtype)
