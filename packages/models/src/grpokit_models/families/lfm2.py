"""LFM2: gated short convolutions in most layers."""

from grpokit_models.family import Family
from grpokit_models.spec import ShortConv

LFM2 = Family(
    "lfm2",
    "LFM2",
    recurrent=ShortConv,
    tiny={"layer_types": ["conv", "full_attention"], "conv_bias": True, "block_auto_adjust_ff_dim": False},
)
