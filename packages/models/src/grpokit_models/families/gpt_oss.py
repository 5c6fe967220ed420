"""gpt-oss: a sink for each head, a short window in every other layer, and experts."""

from grpokit_models.family import TINY_MIXED_WINDOWS, Family
from grpokit_models.spec import Block, Experts

GPT_OSS = Family(
    "gpt_oss",
    "gpt-oss",
    mlp=Experts,
    block=Block(half_tables=True),
    sliding_window=True,
    sinks=True,
    tiny={**TINY_MIXED_WINDOWS, "head_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2},
)
