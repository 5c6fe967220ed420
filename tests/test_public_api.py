"""What is released stays. Adding a name here is a promise, and removing one breaks programs."""

import dataclasses
import importlib
import inspect
from collections import Counter
from pathlib import Path

import pytest
import trl

import grpokit
from grpokit.config import trl_fields

EXPORTS = {
    "grpokit": "GRPOConfig GRPOTrainer",
    "grpokit_checkpointing": "autocast checkpointable_layers disable_checkpointing enable_checkpointing "
    "keep_master_weights parameters_without_gradient suspend_checkpointing",
    "grpokit_generation": "Completion RolloutStats Routes Sampler SamplingConfig",
    "grpokit_loss": "Advantages Head LossBatch LossOutput Objective PolicyTokens TokenLogprobs UnsupportedError "
    "check_liger group_advantages grpo_loss head_of liger_grpo_loss logprobs_from_logits loss_from_logits row_weights "
    "token_logprobs",
    "grpokit_models": "DELTA_CHUNK FAMILIES MULTI_TOKEN_PREFIX RECURRENCE_ARGUMENT UNIT_EPS WRAPPERS Attention "
    "AttentionWeights Block BorrowerWeights DeltaRule DeltaWeights ExpertWeights Experts Gate GatedMLP Gating Layer "
    "ImageBlocks ImageLayout Images Placed Run check_placed stock_inputs tower_modules fast_tower compute_dtype "
    "LayerInputWeights LayerWeights Linear LinearHead Lora MLPWeights ModelSpec MultiTokenHead Norm "
    "OtherMLP Patches Recurrence "
    "Recurrent Reference Routers ShortConv Stacked StandIn UnknownHead UnknownMixer UnsupportedError apply_gate "
    "attention_implementation cached_values_per_token describe eval_mode exact_attention experts_modules "
    "forced_routes gated_delta_rule has_experts is_eight_bit is_hooked is_stock_code is_stock_module "
    "length_dependent_rope logit_errors map_tensors mix_by_delta_rule mix_experts models_table "
    "patch probe_tokens read_experts "
    "read_head read_layer read_linear read_lora read_norm read_router read_routers reason_against_adapters "
    "reason_against_delta_kernels reason_against_recurrent_layers reason_against_triton recorded_routes "
    "recurrent_layers recurrent_projections replaced_routing rounding_of run_probe tiny_config tiny_model unwrap "
    "watched_routing weight_count without_failing_fla FourBit",
    "grpokit_packing": "FusedLayers GroupedExperts Pack pack packed_attention unsupported_reason",
    "grpokit_rewards": "ExitError TimeLimitError can_interrupt exits_as_errors is_no_bug is_transient time_limit "
    "RewardModel Rewards accuracy_reward answer_reward code_reward gather get_code_reward "
    "get_cosine_scaled_reward get_judge_reward get_repetition_penalty_reward get_soft_overlong_punishment "
    "reasoning_accuracy_reward think_format_reward",
    "grpokit_profiling": "Profiler current_profiler profiling_context profiling_decorator",
}


@pytest.mark.parametrize("package", EXPORTS)
def test_exports(package):
    module = importlib.import_module(package)
    assert sorted(module.__all__) == sorted(EXPORTS[package].split())
    assert all(getattr(module, name) for name in module.__all__)


def test_the_constructor_takes_trls_arguments_in_trls_order():
    ours, theirs = (inspect.signature(library.GRPOTrainer).parameters for library in (grpokit, trl))
    positional = [p for p in ours.values() if p.kind is not p.KEYWORD_ONLY]
    assert [(p.name, p.default) for p in positional] == [(p.name, p.default) for p in theirs.values()]


def test_shared_settings_have_trls_defaults(tmp_path):
    ours, theirs = (vars(library.GRPOConfig(str(tmp_path), use_cpu=True)) for library in (grpokit, trl))
    shared = [name for name in ours if name in theirs and name != "distributed_state" and not name.startswith("_")]
    differing = {name for name in shared if ours[name] != theirs[name]} - {"pad_to_multiple_of"}  # TRL resolves "auto"
    assert differing == {"bf16", "mixed_precision", "use_liger_kernel"}


def test_every_field_of_trl_is_accepted_and_has_one_class():
    theirs = {field.name for field in dataclasses.fields(trl.GRPOConfig) if field.init}
    assert theirs <= {field.name for field in dataclasses.fields(grpokit.GRPOConfig)}
    tables = (trl_fields.SUPPORTED, trl_fields.HARMLESS, trl_fields.REFUSED)
    classes = Counter(name for table in tables for names in table.values() for name in names.split())
    assert {name: classes[name] for name in theirs if classes[name] != 1} == {}


def test_the_migration_page_holds_the_table_of_classes():
    page = (Path(__file__).parents[1] / "docs/trl.md").read_text()
    assert trl_fields.table() in page, "paste the output of `python -m grpokit.config.trl_fields` into docs/trl.md"
