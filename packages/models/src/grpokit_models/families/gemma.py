"""Gemma 1 to 3."""

from grpokit_models.family import TINY_MIXED_WINDOWS, Family, LogitEffect
from grpokit_models.spec import Block, GatedMLP

_TINY = {**TINY_MIXED_WINDOWS, "head_dim": 24, "query_pre_attn_scalar": 5, "final_logit_softcapping": 2.0}
_FOUR_NORMS = Block(norm_offset=1.0, output_norms=True)

GEMMA = Family("gemma", "Gemma", mlp=GatedMLP, block=Block(norm_offset=1.0), tiny={"head_dim": 16})
GEMMA2 = Family(
    "gemma2",
    "Gemma 2",
    mlp=GatedMLP,
    block=_FOUR_NORMS,
    sliding_window=True,
    attention_softcap=True,
    logits={"final_logit_softcapping": LogitEffect.SOFTCAP},
    tiny={**_TINY, "attn_logit_softcapping": 0.5},
)
GEMMA3 = Family(
    "gemma3_text",
    "Gemma 3",
    mlp=GatedMLP,
    block=_FOUR_NORMS,
    sliding_window=True,
    logits={"final_logit_softcapping": LogitEffect.SOFTCAP},
    tiny=_TINY,
)
