"""Mistral and its mixture of experts."""

from grpokit_models.family import TINY_WINDOW, Family
from grpokit_models.spec import Block, Experts, GatedMLP

MISTRAL = Family("mistral", "Mistral", mlp=GatedMLP, block=Block(), sliding_window=True, tiny=TINY_WINDOW)
MIXTRAL = Family(
    "mixtral", "Mixtral", mlp=Experts, block=Block(), sliding_window=True, tiny={**TINY_WINDOW, "num_local_experts": 4}
)
