"""Command R7B and Command A: Cohere's layers, with RoPE only in those that have a sliding window."""

from grpokit_models.family import TINY_MIXED_WINDOWS, Family, LogitEffect
from grpokit_models.spec import GatedMLP

COHERE2 = Family(
    "cohere2",
    "Cohere 2",
    mlp=GatedMLP,
    sliding_window=True,
    logits={"logit_scale": LogitEffect.MULTIPLY},
    tiny={**TINY_MIXED_WINDOWS, "logit_scale": 0.3},
)
