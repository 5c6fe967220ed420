"""Qwen2, Qwen2.5, Qwen3 and their mixtures of experts."""

from grpokit_models.family import TINY_MIXED_WINDOWS, TINY_WINDOW, Family
from grpokit_models.spec import Block, Experts, GatedMLP

_WINDOWS = {**TINY_MIXED_WINDOWS, "use_sliding_window": True}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}

QWEN2 = Family("qwen2", "Qwen2, Qwen2.5", mlp=GatedMLP, block=Block(), sliding_window=True, tiny=_WINDOWS)
QWEN3 = Family(
    "qwen3",
    "Qwen3",
    mlp=GatedMLP,
    block=Block(),
    sliding_window=True,
    tiny={**_WINDOWS, "head_dim": 24},
)
QWEN2_MOE = Family(
    "qwen2_moe",
    "Qwen2 MoE",
    mlp=Experts,
    block=Block(),
    sliding_window=True,
    tiny={**_WINDOWS, **_EXPERTS, "shared_expert_intermediate_size": 16},
)
QWEN3_MOE = Family(
    "qwen3_moe",
    "Qwen3 MoE",
    mlp=Experts,
    block=Block(),
    sliding_window=True,
    tiny={**TINY_WINDOW, **_EXPERTS, "use_sliding_window": True},
)
