"""Architectures whose layers are not known, and whose config changes their logits in a known way."""

from grpokit_models.family import HeadOnly, LogitEffect

GEMMA = HeadOnly(("gemma3n", "gemma3n_text", "vaultgemma"), {"final_logit_softcapping": LogitEffect.SOFTCAP})
GRANITE = HeadOnly(
    ("granite_swa", "granitemoe_swa", "granitemoehybrid", "granitemoeshared"),
    {"logits_scaling": LogitEffect.DIVIDE},
)
COHERE2_MOE = HeadOnly(("cohere2_moe",), {"logit_scale": LogitEffect.MULTIPLY})
FALCON_H1 = HeadOnly(("falcon_h1",), {"lm_head_multiplier": LogitEffect.MULTIPLY})
HYPERCLOVAX = HeadOnly(("hyperclovax",), {"logits_scaling": LogitEffect.MULTIPLY})
INKLING = HeadOnly(("inkling", "inkling_text"), {"logits_mup_width_multiplier": LogitEffect.BEFORE_THE_HEAD})
MINICPM3 = HeadOnly(("minicpm3",), {"logits_scaling": LogitEffect.BEFORE_THE_HEAD})
NANOCHAT = HeadOnly(("nanochat",), {"final_logit_softcapping": LogitEffect.SOFTCAP})
RECURRENT_GEMMA = HeadOnly(("recurrent_gemma",), {"logits_soft_cap": LogitEffect.SOFTCAP})
XLSTM = HeadOnly(("xlstm",), {"output_logit_soft_cap": LogitEffect.SOFTCAP})

# No setting in their configs gives this away.
EDITS_ITS_LOGITS = ("chameleon",)
