"""What becomes of each field of TRL's config: it is supported, harmless or refused. None is ignored in silence.

`python -m grpokit.config.trl_fields` prints the table of `docs/trl.md`.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from dataclasses import MISSING, fields
from typing import TYPE_CHECKING, Any

from grpokit.distributed.launch import sharding

if TYPE_CHECKING:
    from grpokit.config import GRPOConfig

logger = logging.getLogger("grpokit")

OBJECTIVE = "See [objectives](objectives.md)"
SUPPORTED = {
    "As in transformers": """
        output_dir num_train_epochs max_steps learning_rate lr_scheduler_type lr_scheduler_kwargs warmup_steps optim
        optim_args weight_decay adam_beta1 adam_beta2 adam_epsilon optim_target_modules max_grad_norm tf32
        torch_empty_cache_steps logging_strategy logging_steps logging_first_step logging_nan_inf_filter
        include_num_input_tokens_seen log_level disable_tqdm report_to run_name project trackio_space_id
        trackio_bucket_id trackio_static_space_id eval_strategy eval_steps eval_delay eval_on_start save_only_model
        save_strategy save_steps save_total_limit push_to_hub hub_token hub_private_repo
        hub_model_id hub_strategy hub_always_push hub_revision load_best_model_at_end metric_for_best_model
        greater_is_better restore_callback_states_from_checkpoint full_determinism seed data_seed use_cpu
        accelerator_config debug skip_memory_metrics do_train do_eval do_predict resume_from_checkpoint""",
    "See [the trainer](trainer.md#settings)": """
        per_device_train_batch_size per_device_eval_batch_size gradient_accumulation_steps bf16 fp16
        activation_checkpointing activation_checkpointing_kwargs gradient_checkpointing gradient_checkpointing_kwargs
        use_liger_kernel liger_kernel_config remove_unused_columns model_init_kwargs trust_remote_code
        router_aux_loss_coef cast_lm_head_to_fp32 num_generations num_generations_eval max_completion_length
        shuffle_dataset generation_batch_size steps_per_generation num_iterations temperature top_p top_k min_p
        generation_kwargs chat_template_kwargs repetition_penalty cache_implementation max_tool_calling_iterations
        log_completions num_completions_to_print log_unique_prompts""",
    "See [several GPUs](distributed.md)": "fsdp fsdp_config ddp_backend ddp_timeout log_on_each_node log_level_replica",
    OBJECTIVE: """
        loss_type beta use_bias_correction_kl epsilon epsilon_high delta sapo_temperature_pos sapo_temperature_neg
        vespo_k_pos vespo_lambda_pos vespo_k_neg vespo_lambda_neg importance_sampling_level reward_weights
        multi_objective_aggregation scale_rewards mask_truncated_completions sync_ref_model ref_model_mixup_alpha
        ref_model_sync_steps top_entropy_quantile entropy_coef use_adaptive_entropy entropy_coef_min entropy_coef_max
        entropy_coef_delta entropy_target off_policy_mask_threshold vllm_importance_sampling_correction
        vllm_importance_sampling_mode vllm_importance_sampling_clip_max vllm_importance_sampling_clip_min
        vllm_importance_sampling_cap use_vllm""",
}
_ENGINE = "rollouts run on grpokit's own engine, which max_cache_gib sizes"
HARMLESS = {
    _ENGINE: """
        use_transformers_continuous_batching use_transformers_paged transformers_continuous_batching_config
        vllm_model_impl vllm_enable_sleep_mode vllm_gpu_memory_utilization vllm_max_model_length
        vllm_tensor_parallel_size vllm_server_base_url vllm_server_host vllm_server_port vllm_server_timeout
        vllm_group_port use_cache""",
    "dropout is always off": "disable_dropout",
    "decoding runs in CUDA graphs, and the update's shapes change at every step": """
        torch_compile torch_compile_backend torch_compile_mode""",
    "batches are packed to a token budget": "pad_to_multiple_of train_sampling_strategy length_column_name",
    "each step reads its own prompts, with no data loader": """
        dataloader_drop_last dataloader_num_workers dataloader_pin_memory dataloader_persistent_workers
        dataloader_prefetch_factor dataloader_multiprocessing_context dataloader_in_order ignore_data_skip""",
    "GRPO has no labels or predictions": """
        label_names label_smoothing_factor prediction_loss_only eval_do_concat_batches eval_use_gather_object
        eval_accumulation_steps include_for_metrics batch_eval_metrics""",
    "tokens are counted over all ranks, and gradients are summed once a step": """
        average_tokens_across_devices ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers
        ddp_static_graph""",
    "weights are always gathered for a rollout": "ds3_gather_for_generation",
    "the launcher sets the rank": "local_rank",
    "SIGTERM always saves the last finished step": "enable_jit_checkpoint",
    "only text is logged": "log_multimodal",
}
REFUSED = {
    "There is no vLLM server to talk to. Leave it at colocate, and rollouts run in this process.": "vllm_mode",
    "Decoding cannot be constrained. Reward the format, or sample in a rollout_func.": "vllm_structured_outputs_regex",
    "Shard the model with fsdp=True, or fit it with LoRA or quantization_config.": "deepspeed parallelism_config",
    "Put output_dir on a file system that all nodes share.": "save_on_each_node",
    "It would break up groups. The trainer fits each step into memory, and max_memory_gib caps it.": """
        auto_find_batch_size""",
    "Noise would make the scored policy differ from the sampled one. Raise temperature to explore more.": """
        neftune_noise_alpha""",
    "Evaluation runs in the precision of training. Set bf16 or fp16.": "bf16_full_eval fp16_full_eval",
    "Upload the folder `completions` of output_dir with `hf upload --repo-type dataset`.": "log_completions_hub_repo",
}
# Supported fields that wait on another setting.
_WAITING: dict[str, tuple[Callable[[GRPOConfig], object], str]] = {
    "loss_type is not sapo": (lambda a: a.loss_type == "sapo", "sapo_temperature_pos sapo_temperature_neg"),
    "loss_type is not vespo": (
        lambda a: a.loss_type == "vespo",
        "vespo_k_pos vespo_lambda_pos vespo_k_neg vespo_lambda_neg",
    ),
    "this loss_type does not clip": (lambda a: a.loss_type not in ("cispo", "sapo", "vespo"), "epsilon delta"),
    "this loss_type has no upper bound": (lambda a: a.loss_type not in ("sapo", "vespo"), "epsilon_high"),
    "vespo weighs whole rows itself": (lambda a: a.loss_type != "vespo", "importance_sampling_level"),
    "normalize_then_sum does its own scaling": (
        lambda a: a.multi_objective_aggregation == "sum_then_normalize",
        "scale_rewards",
    ),
    "fsdp is off": (sharding, "fsdp_config"),
    "beta is 0": (lambda a: a.beta, "use_bias_correction_kl"),
    "sync_ref_model is off": (lambda a: a.sync_ref_model, "ref_model_mixup_alpha ref_model_sync_steps"),
    "use_adaptive_entropy is off": (
        lambda a: a.use_adaptive_entropy,
        "entropy_target entropy_coef_delta entropy_coef_min entropy_coef_max",
    ),
    "the sampler correction is off": (
        lambda a: a.use_vllm and a.vllm_importance_sampling_correction,
        """vllm_importance_sampling_mode vllm_importance_sampling_clip_max vllm_importance_sampling_clip_min
        vllm_importance_sampling_cap""",
    ),
    "use_vllm is off": (lambda a: a.use_vllm, "vllm_mode vllm_structured_outputs_regex"),
    "log_completions is off": (lambda a: a.log_completions, "num_completions_to_print"),
    "no table of completions goes to wandb": (
        lambda a: a.log_completions and "wandb" in (a.report_to or ()),
        "log_unique_prompts",
    ),
}


def names() -> list[str]:
    return " ".join([*SUPPORTED.values(), *HARMLESS.values(), *REFUSED.values()]).split()


def defaults(args: GRPOConfig) -> dict[str, Any]:
    """Of the fields that may be refused or have no effect."""
    watched = " ".join([*HARMLESS.values(), *REFUSED.values(), *(names for _, names in _WAITING.values())]).split()
    return {
        field.name: field.default if field.default_factory is MISSING else field.default_factory()
        for field in fields(args)
        if field.name in watched
    }


def screen(args: GRPOConfig, earlier: Mapping[str, Any]) -> list[str]:
    """The fields that differ from `earlier`. Raises for a refused one, and keeps harmless ones from acting."""
    changed = [name for name, value in earlier.items() if getattr(args, name) != value]
    for alternative, names in REFUSED.items():
        for name in names.split():
            value = getattr(args, name, None)
            if value and (not name.startswith("vllm_") or (args.use_vllm and value != "colocate")):
                raise ValueError(f"{name}={value!r:.80} is not supported. {alternative}")
    args.torch_compile, args.torch_compile_backend, args.torch_compile_mode = False, None, None
    args.enable_jit_checkpoint = args.ignore_data_skip = False
    return changed


def announce(args: GRPOConfig, has_tools: bool) -> None:
    """One notice for all that was set in vain."""
    idle = HARMLESS | {reason: names for reason, (applies, names) in _WAITING.items() if not applies(args)}
    found = {reason: [name for name in names.split() if name in args._given] for reason, names in idle.items()}
    notes = ["vLLM is not used, as rollouts run on grpokit's own engine."] if args.use_vllm else []
    if args.log_completions and "trackio" in (args.report_to or ()):
        notes.append("log_completions sends no table to trackio. Find it in the folder `completions` of output_dir.")
    if args.max_tool_calling_iterations is not None and not has_tools:
        found["there are no tools"] = ["max_tool_calling_iterations"]
    if listed := "; ".join(f"{', '.join(names)} ({reason})" for reason, names in found.items() if names):
        notes.append(f"These settings have no effect: {listed}.")
    if notes:
        logger.warning(" ".join(notes))


def table() -> str:
    lines = ["| Class | Fields | Note |", "| --- | --- | --- |"]
    for label, notes in (("Supported", SUPPORTED), ("Harmless", HARMLESS), ("Refused", REFUSED)):
        for note, names in notes.items():
            listed = ", ".join(f"`{name}`" for name in names.split())
            lines.append(f"| {label} | {listed} | {note[0].upper()}{note[1:]} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(table())
