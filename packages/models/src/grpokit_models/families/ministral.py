"""Ministral: Llama's layers, some of them with a sliding window."""

from grpokit_models.family import TINY_MIXED_WINDOWS, Family
from grpokit_models.spec import Block, GatedMLP

MINISTRAL = Family(
    "ministral",
    "Ministral",
    mlp=GatedMLP,
    block=Block(),
    sliding_window=True,
    tiny={**TINY_MIXED_WINDOWS, "head_dim": 8},
)
