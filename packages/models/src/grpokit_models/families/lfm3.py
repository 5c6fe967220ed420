"""LFM3: LFM2's short convolutions, with sliding windows and norms on each part's result."""

from grpokit_models.family import Family
from grpokit_models.spec import Block, GatedMLP, ShortConv

_NAMES = {
    "input_layernorm": "operator_norm",
    "post_attention_layernorm": "post_operator_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffn_norm",
    "mlp": "feed_forward",
    "gate_proj": "w1",
    "up_proj": "w3",
    "down_proj": "w2",
    "norm": "embedding_norm",
}
_TYPES = ["conv", "sliding_attention", "full_attention"]

LFM3 = Family(
    "lfm3",
    "LFM3",
    recurrent=ShortConv,
    mlp=GatedMLP,
    block=Block(output_norms=True, renamed=tuple(_NAMES.items())),
    sliding_window=True,
    tiny={"num_hidden_layers": len(_TYPES), "layer_types": _TYPES, "sliding_window": 4, "head_dim": 16},
)
