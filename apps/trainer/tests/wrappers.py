"""Tiny multimodal models, saved as their makers publish them."""

import json

import torch
from safetensors.torch import load_file, save_file
from tiny import FAMILIES, WORDS, make_tokenizer
from transformers import AutoConfig, AutoModelForImageTextToText

_TEXT = {**FAMILIES["qwen3"], "vocab_size": len(WORDS), "initializer_range": 0.1}
_TEXT |= {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2], "partial_rotary_factor": 1.0}
_QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
_QWEN_TOWER |= {"patch_size": 2, "num_position_embeddings": 4}
_QWEN_TOKENS = {"image_token_id": 20, "video_token_id": 21, "vision_start_token_id": 22, "vision_end_token_id": 23}
_DELTA_RULE = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 1}
_DELTA_RULE |= {"linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_TOWER |= {"image_size": 8, "patch_size": 4}
WRAPPERS = {
    "qwen3_5": {
        "text_config": {**_TEXT, **_DELTA_RULE, "rope_parameters": _ROPE},
        "vision_config": _QWEN_TOWER,
        **_QWEN_TOKENS,
    },
    "qwen3_vl": {
        "text_config": {**_TEXT, "rope_parameters": _ROPE},
        "vision_config": {**_QWEN_TOWER, "deepstack_visual_indexes": [0]},
        **_QWEN_TOKENS,
    },
    "gemma3": {
        "text_config": {**_TEXT, "sliding_window": 4},
        "vision_config": _TOWER,
        "mm_tokens_per_image": 4,
        "image_token_index": 20,
    },
    "llava": {
        "text_config": {**_TEXT, "model_type": "llama"},
        "vision_config": {**_TOWER, "model_type": "clip_vision_model"},
        "image_token_index": 20,
    },
}
PROCESSOR_FILES = {"preprocessor_config.json": {"do_resize": False}, "video_preprocessor_config.json": {"fps": 3}}
MULTI_TOKEN_HEAD = {"mtp.fc.weight": torch.arange(8.0).view(2, 4), "mtp.norm.weight": torch.ones(4)}


def publish(family, folder):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **json.loads(json.dumps(WRAPPERS[family])))
    model = AutoModelForImageTextToText.from_config(config)
    model.generation_config.eos_token_id = [1, 3, 4]
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    for name, settings in PROCESSOR_FILES.items():
        (folder / name).write_text(json.dumps(settings))
    if family == "qwen3_5":
        path = folder / "model.safetensors"
        weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
        save_file(weights | MULTI_TOKEN_HEAD, path, metadata={"format": "pt"})
    return str(folder)
