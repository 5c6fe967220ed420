"""Build any causal language model of transformers at a tiny size, from its default config."""

import dataclasses
import inspect

import torch
from tiny import WORDS
from transformers import CONFIG_MAPPING, AutoModelForCausalLM

LAYERS = 4
_SIZES = {
    len(WORDS): "vocab_size vocab_size_per_layer_input src_vocab_size tgt_vocab_size unpadded_vocab_size",
    128: "max_position_embeddings n_positions max_seq_len n_ctx context_length seq_length max_target_positions",
    48: """intermediate_size ffn_dim n_inner dff d_inner decoder_ffn_dim encoder_ffn_dim ffn_hidden_size dim_ff
        intermediate_size_mlp dense_intermediate_size mlp_hidden_size""",
    32: """hidden_size n_embd d_model emb_dim embed_dim embedding_size word_embed_proj_dim lru_width mamba_d_ssm
        attention_hidden_size input_embedding_size output_embedding_size global_head_dim""",
    16: """head_dim v_head_dim moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
        kv_lora_rank q_lora_rank kv_channels dim_head d_head mamba_d_head mamba_head_dim index_head_dim
        expert_ffn_hidden_size moe_shared_expert_intermediate_size swa_head_dim qk_head_dim""",
    8: """qk_rope_head_dim qk_nope_head_dim rotary_dim linear_key_head_dim linear_value_head_dim state_size
        mamba_d_state ssm_state_size chunk_size mamba_chunk_size hidden_size_per_layer_input laurel_rank""",
    6: "sliding_window attention_chunk_size window_size attention_window_size sliding_window_size",
    LAYERS: """num_hidden_layers n_layer n_layers num_layers decoder_layers num_experts num_local_experts
        encoder_layers n_routed_experts moe_num_experts mamba_n_heads mamba_num_heads""",
    2: """num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads
        num_key_value_heads num_kv_heads num_experts_per_tok moe_k moe_topk top_k_experts linear_num_key_heads
        linear_num_value_heads index_n_heads""",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace depth eos_token_id",
    0: "pad_token_id num_kv_shared_layers num_nextn_predict_layers",
}
SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
SMALL |= {"bos_token_id": 2, "is_decoder": True, "initializer_range": 0.1}
SPECIAL = {
    "bamba": {"attn_layer_indices": [1], "mamba_expand": 2},
    "gemma3n_text": {"intermediate_size": [48] * LAYERS},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 4},
    "minicpm3": {"scale_emb": 1},
}
_MOST_WEIGHTS = 30_000_000


def settings_of(kind):
    if dataclasses.is_dataclass(kind):
        names = [field.name for field in dataclasses.fields(kind)]
    else:
        names = list(inspect.signature(kind.__init__).parameters)
    settings = {name: SMALL[name] for name in names if name in SMALL}
    if "qk_rope_head_dim" in settings:
        settings.pop("head_dim", None)
    default = kind()
    for name in names:  # A list with an entry for each layer keeps one of each kind.
        value = vars(default).get(name)
        if isinstance(value, list) and len(value) == getattr(default, "num_hidden_layers", None):
            kinds = [entry for at, entry in enumerate(value) if entry not in value[:at]]
            settings.setdefault(name, (kinds * LAYERS)[:LAYERS])
    settings |= SPECIAL.get(kind.model_type, {})
    for name in kind.sub_configs:
        if (part := getattr(default, name, None)) is not None:
            settings[name] = {"model_type": part.model_type, **settings_of(type(part))}
    return settings


def shrunk(model_type, dtype=torch.float32):
    """Raises if these sizes do not suit the family."""
    kind = CONFIG_MAPPING[model_type]
    config = kind(**settings_of(kind))
    with torch.device("meta"):
        weights = AutoModelForCausalLM.from_config(config).num_parameters()
    if weights > _MOST_WEIGHTS:
        raise ValueError(f"it still has {weights:,} weights")
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=dtype, experts_implementation="eager")  # for float64
    model.generation_config.eos_token_id = [1, 3, 4]
    return model.eval()
