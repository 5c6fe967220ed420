"""Qwen2-VL, Qwen2.5-VL and Qwen3-VL, whose language models exist only inside them."""

from typing import Any

from grpokit_models.family import Family, Wrapper
from grpokit_models.spec import MLP, Block, Experts, GatedMLP, ImageParts

_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
_TEXT = {"rope_parameters": _ROPE, "head_dim": 8}
_INTERLEAVED = {**_TEXT, "rope_parameters": {**_ROPE, "mrope_interleaved": True}}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_DEEP = {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}


def _wrapper(name: str, title: str, mlp: type[MLP], text: dict[str, Any], vision: dict[str, Any]) -> Wrapper:
    family = Family(f"{name}_text", title, mlp=mlp, block=Block(), sliding_window=name.startswith("qwen2"), tiny=text)
    return Wrapper(
        name,
        title,
        tiny_text=family.model_type,
        tiny_vision=f"{name}_vision",
        images=ImageParts(spatial_positions=True, varlen_tower=True),
        text=family,
        tiny={"vision_config": vision},
    )


QWEN2_VL = _wrapper("qwen2_vl", "Qwen2-VL", GatedMLP, _TEXT, {"embed_dim": 8, "hidden_size": 32})
QWEN2_5_VL = _wrapper("qwen2_5_vl", "Qwen2.5-VL", GatedMLP, _TEXT, {"fullatt_block_indexes": [0]})
QWEN3_VL = _wrapper("qwen3_vl", "Qwen3-VL", GatedMLP, _INTERLEAVED, _DEEP)
QWEN3_VL_MOE = _wrapper("qwen3_vl_moe", "Qwen3-VL MoE", Experts, _INTERLEAVED | _EXPERTS, _DEEP)
