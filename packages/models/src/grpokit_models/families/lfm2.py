"""LFM2: gated short convolutions in most layers."""

from grpokit_models.family import Family
from grpokit_models.spec import Block, GatedMLP, ShortConv

_NAMES = {
    "input_layernorm": "operator_norm",
    "q_norm": "q_layernorm",
    "k_norm": "k_layernorm",
    "o_proj": "out_proj",
    "post_attention_layernorm": "ffn_norm",
    "mlp": "feed_forward",
    "gate_proj": "w1",
    "up_proj": "w3",
    "down_proj": "w2",
    "norm": "embedding_norm",
}

LFM2 = Family(
    "lfm2",
    "LFM2",
    recurrent=ShortConv,
    mlp=GatedMLP,
    block=Block(renamed=tuple(_NAMES.items())),
    tiny={"layer_types": ["conv", "full_attention"], "conv_bias": True, "block_auto_adjust_ff_dim": False},
)
