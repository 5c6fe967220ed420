"""Granite. It scales what each part adds to the residual stream, so the block is not Llama's."""

from grpokit_models.family import Family, LogitEffect
from grpokit_models.spec import Experts, GatedMLP

_TINY = {"attention_multiplier": 0.2, "logits_scaling": 0.5}

GRANITE = Family("granite", "Granite", mlp=GatedMLP, logits={"logits_scaling": LogitEffect.DIVIDE}, tiny=_TINY)
GRANITE_MOE = Family(
    "granitemoe",
    "Granite MoE",
    mlp=Experts,
    logits={"logits_scaling": LogitEffect.DIVIDE},
    tiny={**_TINY, "num_local_experts": 4},
)
