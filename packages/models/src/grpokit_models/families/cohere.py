"""Command R: attention and MLP side by side, and scaled logits."""

from grpokit_models.family import Family, LogitEffect
from grpokit_models.spec import GatedMLP

COHERE = Family(
    "cohere",
    "Cohere",
    mlp=GatedMLP,
    logits={"logit_scale": LogitEffect.MULTIPLY},
    tiny={"logit_scale": 0.3},
)
