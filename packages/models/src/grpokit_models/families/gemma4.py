"""Gemma 4: wider heads in the layers without a window, and last layers that borrow the keys of earlier ones."""

from grpokit_models.family import Family, LogitEffect, Wrapper
from grpokit_models.spec import Block, GatedMLP, ImageParts

_CAP = {"final_logit_softcapping": LogitEffect.SOFTCAP}
_TINY = {
    "num_hidden_layers": 5,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention", "sliding_attention", "full_attention"],
    "num_kv_shared_layers": 2,
    "sliding_window": 4,
    "head_dim": 16,
    "global_head_dim": 32,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "use_double_wide_mlp": True,
    "final_logit_softcapping": 2.0,
    "use_bidirectional_attention": "vision",
}
_PER_LAYER_INPUTS = {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": 128}
_BLOCK = Block(output_norms=True)
_TOKENS = {"video_token_id": 4, "audio_token_id": 60}
_AUDIO = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "output_proj_dims": 8}

GEMMA4 = Family(
    "gemma4_text",
    "Gemma 4",
    mlp=GatedMLP,
    block=_BLOCK,
    sliding_window=True,
    borrowed_keys=True,
    logits=_CAP,
    tiny=_TINY | _PER_LAYER_INPUTS,
)
UNIFIED = Family(
    "gemma4_unified_text",
    "Gemma 4 Unified",
    mlp=GatedMLP,
    block=_BLOCK,
    sliding_window=True,
    borrowed_keys=True,
    logits=_CAP,
    tiny=_TINY,
)

WITH_TOWERS = Wrapper(
    "gemma4",
    "Gemma 4 with vision and audio",
    tiny_text="gemma4_text",
    tiny_vision="gemma4_vision",
    images=ImageParts(blocks_in_windows=True, pads_placeholders=True),
    blocks_on_request=True,
    logits=_CAP,
    tiny={
        **_TOKENS,
        "vision_config": {"num_key_value_heads": 1, "head_dim": 8, "position_embedding_size": 16},
        "audio_config": {**_AUDIO, "subsampling_conv_channels": [8, 4]},
    },
)
UNIFIED_WITH_EMBEDDERS = Wrapper(
    "gemma4_unified",
    "Gemma 4 Unified with vision and audio",
    tiny_text="gemma4_unified_text",
    tiny_vision="gemma4_unified_vision",
    images=ImageParts(blocks_in_windows=True, blocks_everywhere=True, pads_placeholders=True),
    blocks_on_request=True,
    logits=_CAP,
    tiny={
        **_TOKENS,
        "vision_config": {"patch_size": 2, "mm_embed_dim": 8, "mm_posemb_size": 4, "output_proj_dims": 8},
        "audio_config": {"audio_embed_dim": 8},
    },
)
