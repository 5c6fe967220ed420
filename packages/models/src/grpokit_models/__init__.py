"""What a transformers language model is made of, and the tools with which fast paths read, patch and probe it."""

from grpokit_models.adapters import reason_against_adapters
from grpokit_models.autocast import compute_dtype
from grpokit_models.delta_rule import gated_delta_rule, reason_against_delta_kernels
from grpokit_models.describe import describe, length_dependent_rope
from grpokit_models.errors import UnsupportedError
from grpokit_models.expert_weights import (
    ExpertWeights,
    Gate,
    Stacked,
    StandIn,
    experts_modules,
    map_tensors,
    read_experts,
)
from grpokit_models.four_bit import FourBit, weight_count
from grpokit_models.head import read_head
from grpokit_models.images.blocks import ImageBlocks
from grpokit_models.images.encoding import fast_tower, tower_modules
from grpokit_models.images.layout import ImageLayout, Run
from grpokit_models.images.processed import Images, Placed, check_placed
from grpokit_models.images.stock import stock_inputs
from grpokit_models.layer_weights import (
    AttentionWeights,
    BorrowerWeights,
    DeltaWeights,
    LayerInputWeights,
    LayerWeights,
    MLPWeights,
    Norm,
    read_layer,
    read_norm,
)
from grpokit_models.linear import Linear, Lora, is_eight_bit, read_linear, read_lora
from grpokit_models.multi_token import MULTI_TOKEN_PREFIX, MultiTokenHead
from grpokit_models.patching import Patches, attention_implementation, eval_mode, patch, unwrap
from grpokit_models.probe import Reference, exact_attention, logit_errors, probe_tokens, rounding_of, run_probe
from grpokit_models.recurrent import (
    RECURRENCE_ARGUMENT,
    Recurrence,
    mix_by_delta_rule,
    reason_against_recurrent_layers,
    recurrent_layers,
    recurrent_projections,
)
from grpokit_models.registry import FAMILIES, WRAPPERS
from grpokit_models.routers import Gating, Routers, has_experts, read_router, read_routers
from grpokit_models.routing import forced_routes, recorded_routes, replaced_routing, watched_routing
from grpokit_models.sizes import cached_values_per_token
from grpokit_models.spec import (
    Attention,
    Block,
    DeltaRule,
    Experts,
    GatedMLP,
    Layer,
    LinearHead,
    ModelSpec,
    OtherMLP,
    Recurrent,
    ShortConv,
    UnknownHead,
    UnknownMixer,
)
from grpokit_models.stock import is_hooked, is_stock_code, is_stock_module
from grpokit_models.stock_fla import without_failing_fla
from grpokit_models.table import models_table
from grpokit_models.tiny import tiny_config, tiny_model
from grpokit_models.torch_delta_rule import DELTA_CHUNK, UNIT_EPS
from grpokit_models.torch_experts import apply_gate, mix_experts
from grpokit_models.triton_trial import reason_against_triton

__all__ = [
    "DELTA_CHUNK",
    "FAMILIES",
    "MULTI_TOKEN_PREFIX",
    "RECURRENCE_ARGUMENT",
    "UNIT_EPS",
    "WRAPPERS",
    "Attention",
    "AttentionWeights",
    "Block",
    "BorrowerWeights",
    "DeltaRule",
    "DeltaWeights",
    "ExpertWeights",
    "Experts",
    "FourBit",
    "Gate",
    "GatedMLP",
    "Gating",
    "ImageBlocks",
    "ImageLayout",
    "Images",
    "Layer",
    "LayerInputWeights",
    "LayerWeights",
    "Linear",
    "LinearHead",
    "Lora",
    "MLPWeights",
    "ModelSpec",
    "MultiTokenHead",
    "Norm",
    "OtherMLP",
    "Patches",
    "Placed",
    "Recurrence",
    "Recurrent",
    "Reference",
    "Routers",
    "Run",
    "ShortConv",
    "Stacked",
    "StandIn",
    "UnknownHead",
    "UnknownMixer",
    "UnsupportedError",
    "apply_gate",
    "attention_implementation",
    "cached_values_per_token",
    "check_placed",
    "compute_dtype",
    "describe",
    "eval_mode",
    "exact_attention",
    "experts_modules",
    "fast_tower",
    "forced_routes",
    "gated_delta_rule",
    "has_experts",
    "is_eight_bit",
    "is_hooked",
    "is_stock_code",
    "is_stock_module",
    "length_dependent_rope",
    "logit_errors",
    "map_tensors",
    "mix_by_delta_rule",
    "mix_experts",
    "models_table",
    "patch",
    "probe_tokens",
    "read_experts",
    "read_head",
    "read_layer",
    "read_linear",
    "read_lora",
    "read_norm",
    "read_router",
    "read_routers",
    "reason_against_adapters",
    "reason_against_delta_kernels",
    "reason_against_recurrent_layers",
    "reason_against_triton",
    "recorded_routes",
    "recurrent_layers",
    "recurrent_projections",
    "replaced_routing",
    "rounding_of",
    "run_probe",
    "stock_inputs",
    "tiny_config",
    "tiny_model",
    "tower_modules",
    "unwrap",
    "watched_routing",
    "weight_count",
    "without_failing_fla",
]
