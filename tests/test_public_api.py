"""What is released stays. Adding a name here is a promise, and removing one breaks programs."""

import importlib
import inspect

import pytest
import trl

import grpokit

EXPORTS = {
    "grpokit": "GRPOConfig GRPOTrainer",
    "grpokit_checkpointing": "autocast checkpointable_layers disable_checkpointing enable_checkpointing "
    "keep_master_weights parameters_without_gradient suspend_checkpointing",
    "grpokit_generation": "Completion Sampler SamplingConfig",
    "grpokit_loss": "Advantages Head LossBatch LossOutput Objective TokenLogprobs UnsupportedError check_liger "
    "group_advantages grpo_loss head_of liger_grpo_loss logprobs_from_logits loss_from_logits row_weights "
    "token_logprobs",
    "grpokit_packing": "Pack pack packed_attention unsupported_reason",
    "grpokit_profiling": "Profiler current_profiler profiling_context profiling_decorator",
}


@pytest.mark.parametrize("package", EXPORTS)
def test_exports(package):
    module = importlib.import_module(package)
    assert sorted(module.__all__) == sorted(EXPORTS[package].split())
    assert all(getattr(module, name) for name in module.__all__)


def test_the_constructor_takes_trls_arguments_in_trls_order():
    ours, theirs = (inspect.signature(library.GRPOTrainer).parameters for library in (grpokit, trl))
    assert [(p.name, p.default) for p in ours.values()] == [(p.name, p.default) for p in theirs.values()]


def test_shared_settings_have_trls_defaults(tmp_path):
    ours, theirs = (vars(library.GRPOConfig(str(tmp_path), use_cpu=True)) for library in (grpokit, trl))
    shared = [name for name in ours if name in theirs and name != "distributed_state" and not name.startswith("_")]
    assert {name for name in shared if ours[name] != theirs[name]} == {"bf16", "mixed_precision", "use_liger_kernel"}
