"""What becomes of each field of the config: it is supported, harmless or refused. None is ignored in silence.

`python -m grpokit.config.trl_fields` prints the table of `docs/trl.md`.
"""

import logging
from collections.abc import Callable
from dataclasses import MISSING, fields
from typing import NamedTuple

from grpokit.config.fields import EngineFields, EvaluationFields, Fields, ObjectiveFields, TrainerFields
from grpokit.config.sharding import sharding

logger = logging.getLogger("grpokit")


def _declared_by(group: type) -> str:
    return " ".join(field.name for field in fields(group))


OBJECTIVE_FIELDS = tuple(field.name for field in fields(ObjectiveFields))

# Each table maps a note to the names that it applies to. Only the fields that no group declares are spelled out.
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
    "See [the trainer](trainer.md#settings)": f"""
        per_device_train_batch_size per_device_eval_batch_size gradient_accumulation_steps bf16 fp16
        activation_checkpointing activation_checkpointing_kwargs gradient_checkpointing gradient_checkpointing_kwargs
        use_liger_kernel liger_kernel_config remove_unused_columns {_declared_by(TrainerFields)}""",
    "See [evaluation](evaluation.md)": _declared_by(EvaluationFields),
    "See [several GPUs](distributed.md)": "fsdp fsdp_config ddp_backend ddp_timeout log_on_each_node log_level_replica",
    "See [objectives](objectives.md)": _declared_by(ObjectiveFields),
}
HARMLESS = {
    "rollouts run on grpokit's own engine, which max_cache_gib sizes": f"{_declared_by(EngineFields)} use_cache",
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


class _Conditional(NamedTuple):
    """Supported fields that act only while another setting allows it."""

    names: str
    applies: Callable[[Fields], object]
    otherwise: str


_CONDITIONAL = (
    _Conditional(
        "sapo_temperature_pos sapo_temperature_neg", lambda args: args.loss_type == "sapo", "loss_type is not sapo"
    ),
    _Conditional(
        "vespo_k_pos vespo_lambda_pos vespo_k_neg vespo_lambda_neg",
        lambda args: args.loss_type == "vespo",
        "loss_type is not vespo",
    ),
    _Conditional(
        "epsilon delta", lambda args: args.loss_type not in ("cispo", "sapo", "vespo"), "this loss_type does not clip"
    ),
    _Conditional(
        "epsilon_high", lambda args: args.loss_type not in ("sapo", "vespo"), "this loss_type has no upper bound"
    ),
    _Conditional("importance_sampling_level", lambda args: args.loss_type != "vespo", "vespo weighs whole rows itself"),
    _Conditional(
        "scale_rewards",
        lambda args: args.multi_objective_aggregation == "sum_then_normalize",
        "normalize_then_sum does its own scaling",
    ),
    _Conditional("fsdp_config", sharding, "fsdp is off"),
    _Conditional("use_bias_correction_kl", lambda args: args.beta, "beta is 0"),
    _Conditional(
        "ref_model_mixup_alpha ref_model_sync_steps", lambda args: args.sync_ref_model, "sync_ref_model is off"
    ),
    _Conditional(
        "entropy_target entropy_coef_delta entropy_coef_min entropy_coef_max",
        lambda args: args.use_adaptive_entropy,
        "use_adaptive_entropy is off",
    ),
    _Conditional(
        """vllm_importance_sampling_mode vllm_importance_sampling_clip_max vllm_importance_sampling_clip_min
        vllm_importance_sampling_cap""",
        lambda args: args.use_vllm and args.vllm_importance_sampling_correction,
        "the sampler correction is off",
    ),
    _Conditional("vllm_mode vllm_structured_outputs_regex", lambda args: args.use_vllm, "use_vllm is off"),
    _Conditional("num_completions_to_print", lambda args: args.log_completions, "log_completions is off"),
    _Conditional(
        "log_unique_prompts",
        lambda args: args.log_completions and "wandb" in (args.report_to or ()),
        "no table of completions goes to wandb",
    ),
)
# The fields that may be refused or have no effect.
WATCHED = " ".join([*HARMLESS.values(), *REFUSED.values(), *(entry.names for entry in _CONDITIONAL)]).split()


def defaults(args: Fields) -> dict[str, object]:
    """The default of each watched field that this version of transformers has."""
    found: dict[str, object] = {}
    for field in fields(args):
        if field.name in WATCHED:
            found[field.name] = field.default if field.default_factory is MISSING else field.default_factory()
    return found


def screen(args: Fields) -> None:
    """Raise for a refused field, and keep harmless ones from acting."""
    for alternative, names in REFUSED.items():
        for name in names.split():
            if _is_in_use(args, name):
                raise ValueError(f"{name}={getattr(args, name)!r:.80} is not supported. {alternative}")
    args.torch_compile = False
    args.torch_compile_backend = None
    args.torch_compile_mode = None
    args.enable_jit_checkpoint = False
    args.ignore_data_skip = False


def announce(args: Fields, has_tools: bool) -> None:
    """One notice for all that was set in vain."""
    notes = []
    if args.use_vllm:
        notes.append("vLLM is not used, as rollouts run on grpokit's own engine.")
    if args.log_completions and "trackio" in (args.report_to or ()):
        notes.append("log_completions sends no table to trackio. Find it in the folder `completions` of output_dir.")
    unused = _unused_settings(args)
    for name in ("max_tool_calling_iterations", "tool_workers"):
        if getattr(args, name) is not None and not has_tools:
            unused.append(f"{name} (there are no tools)")
    if unused:
        notes.append(f"These settings have no effect: {'; '.join(unused)}.")
    if notes:
        logger.warning(" ".join(notes))


def table() -> str:
    lines = ["| Class | Fields | Note |", "| --- | --- | --- |"]
    for label, notes in (("Supported", SUPPORTED), ("Harmless", HARMLESS), ("Refused", REFUSED)):
        for note, names in notes.items():
            listed = ", ".join(f"`{name}`" for name in names.split())
            lines.append(f"| {label} | {listed} | {note[0].upper()}{note[1:]} |")
    return "\n".join(lines)


def _is_in_use(args: Fields, name: str) -> bool:
    value = getattr(args, name, None)
    if name.startswith("vllm_") and (not args.use_vllm or value == "colocate"):
        return False
    return bool(value)


def _unused_settings(args: Fields) -> list[str]:
    """For each reason, the fields that were set and have no effect."""
    switched_off = {entry.otherwise: entry.names for entry in _CONDITIONAL if not entry.applies(args)}
    unused = []
    for reason, names in (HARMLESS | switched_off).items():
        changed = [name for name in names.split() if name in args.changed_fields]
        if changed:
            unused.append(f"{', '.join(changed)} ({reason})")
    return unused


if __name__ == "__main__":
    print(table())
