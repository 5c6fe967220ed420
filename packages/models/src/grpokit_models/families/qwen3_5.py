"""Qwen3.5 and Qwen3-Next: the gated delta rule in three layers of four."""

from grpokit_models.family import Family, Wrapper
from grpokit_models.spec import Block, DeltaRule, Experts, GatedMLP, ImageParts

_BLOCK = Block(norm_offset=1.0, gated_attention=True)
_IMAGES = ImageParts(spatial_positions=True, varlen_tower=True)
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 16,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_ROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
_MROPE = {"rope_parameters": {**_ROPE, "mrope_section": [2, 1, 1], "mrope_interleaved": True}}
_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
}

QWEN3_5 = Family(
    "qwen3_5_text",
    "Qwen3.5",
    recurrent=DeltaRule,
    mlp=GatedMLP,
    block=_BLOCK,
    multi_token_head=True,
    tiny=_HYBRID | _MROPE,
)
QWEN3_5_MOE = Family(
    "qwen3_5_moe_text",
    "Qwen3.5 MoE",
    recurrent=DeltaRule,
    mlp=Experts,
    block=_BLOCK,
    multi_token_head=True,
    tiny=_HYBRID | _MROPE | _EXPERTS,
)
QWEN3_NEXT = Family(
    "qwen3_next",
    "Qwen3-Next",
    recurrent=DeltaRule,
    mlp=Experts,
    block=_BLOCK,
    multi_token_head=True,
    tiny=_HYBRID | _EXPERTS,
)

WITH_VISION = Wrapper(
    "qwen3_5", "Qwen3.5 with vision", tiny_text="qwen3_5_text", tiny_vision="qwen3_5_vision", images=_IMAGES
)
MOE_WITH_VISION = Wrapper(
    "qwen3_5_moe",
    "Qwen3.5 MoE with vision",
    tiny_text="qwen3_5_moe_text",
    tiny_vision="qwen3_5_moe_vision",
    images=_IMAGES,
)
