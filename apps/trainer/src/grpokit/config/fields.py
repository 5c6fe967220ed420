"""The fields of `GRPOConfig`. The class that declares a field gives its row in the table of `docs/trl.md`.

`HfArgumentParser` reads these declarations too, which sets two rules. It hands a field's metadata to argparse, so
bounds go in `Annotated`. Of `a | b | None` it keeps only `b`, so `str` comes second.
"""

import argparse
import math
import sys
from dataclasses import dataclass, field
from typing import Annotated, Any

from transformers import TrainingArguments

# A mapping, or its JSON text until the config is built.
Options = dict[str, Any] | str | None


@dataclass(frozen=True)
class Bound:
    """The numbers that a field takes."""

    description: str
    lowest: float = -math.inf
    highest: float = math.inf
    whole: bool = False

    def admits(self, value: object) -> bool:
        if not isinstance(value, int | float) or not math.isfinite(value):
            return False
        if self.whole and isinstance(value, bool | float):
            return False
        return self.lowest <= value <= self.highest


def at_least(lowest: int) -> Bound:
    return Bound(f"a whole number of at least {lowest}", lowest, whole=True)


COUNT = at_least(1)
FINITE = Bound("a finite number")
NOT_NEGATIVE = Bound("a number of at least 0", lowest=0)
POSITIVE = Bound("a number above 0", lowest=sys.float_info.min)
SHARE = Bound("a number from 0 to 1", lowest=0, highest=1)

INHERITED_BOUNDS = {
    "per_device_train_batch_size": COUNT,
    "per_device_eval_batch_size": COUNT,
    "gradient_accumulation_steps": COUNT,
    "seed": at_least(0),
    "weight_decay": NOT_NEGATIVE,
    "num_train_epochs": NOT_NEGATIVE,
}


def option(default: object, text: str) -> Any:
    return field(default=default, metadata={"help": text})


def switch(name: str, text: str) -> Any:
    """A boolean that is None until set. `HfArgumentParser` alone would give it no bare flag, and no `--no_` flag."""
    negations = [f"--no_{name}", f"--no-{name.replace('_', '-')}"]
    metadata = {"help": text, "nargs": "?", "const": True, "aliases": negations, "action": _Switch}
    return field(default=None, metadata=metadata)


class _Switch(argparse.Action):
    def __call__(self, parser: object, namespace: object, values: object, option_string: str | None = None) -> None:
        if str(option_string).startswith(("--no_", "--no-")):
            values = not values
        setattr(namespace, self.dest, values)


def number_or_word(value: int | str | None) -> int | str | None:
    """Read a field that takes either, and that a parser leaves as text."""
    if isinstance(value, str) and value.isdecimal():
        return int(value)
    return value


@dataclass
class TrainerFields:
    # Model
    model_init_kwargs: Options = option(None, "Passed to from_pretrained for a model id or path.")
    trust_remote_code: bool = option(False, "Allow the model's repository to run its own code.")
    loss_backend: str = option("auto", "auto, triton or torch for the fused head, or liger for Liger's GRPO loss.")
    cast_lm_head_to_fp32: bool = option(False, "Compute the logits of the loss in fp32, which is slower.")
    router_aux_loss_coef: Annotated[float | None, FINITE] = option(
        None, "Weight of a mixture of experts' load-balancing loss. Default: the model's."
    )
    routing_replay: bool = option(True, "Send each token of an update to the experts that it was sampled with.")
    master_weights: bool = option(
        True, "Step bf16 weights through fp32 copies. Without them, most small updates round to nothing."
    )

    # Batches
    num_generations: Annotated[int, at_least(2)] = option(8, "Completions per prompt.")
    max_completion_length: Annotated[int, COUNT] = option(512, "The most tokens in a completion.")
    generation_batch_size: Annotated[int | None, COUNT] = option(
        None, "Completions per rollout. Default: those of one optimizer step."
    )
    steps_per_generation: Annotated[int | None, COUNT] = option(
        None, "The same, counted in batches of per_device_train_batch_size."
    )
    num_iterations: Annotated[int, COUNT] = option(1, "Passes over each rollout.")
    shuffle_dataset: bool = option(True, "Shuffle the prompts anew each epoch.")
    dynamic_sampling: bool = option(False, "Replace groups whose rewards are all equal with fresh prompts, as in DAPO.")
    dynamic_sampling_max_rounds: Annotated[int, COUNT] = option(
        8, "The most rounds of sampling for one rollout, the first included."
    )
    reward_workers: Annotated[int | None, COUNT] = option(
        None, "Threads that score each group as soon as it ends. Default: one call per rollout, after it."
    )
    reward_chunk_size: Annotated[int | None, COUNT] = option(
        None, "The most completions in a worker's call, for rewards that judge each alone. Default: a whole group."
    )

    # Images
    max_image_pixels: Annotated[int | None, COUNT] = option(
        None, "Scale a larger image down to this many pixels. Default: leave its size to the model's processor."
    )
    fetch_image_urls: bool = option(True, "Fetch images that are given as URLs. Default: on, but off in the command.")
    log_multimodal: bool = option(True, "Put thumbnails of images in the report and in the tracker's table.")

    # Memory. None of these changes a completion or a gradient.
    max_memory_gib: Annotated[float | None, POSITIVE] = option(
        None, "The most device memory to use. Default: all that is free."
    )
    token_budget: Annotated[int | None, COUNT] = option(
        None, "The most tokens in one forward pass. Default: as memory allows."
    )
    checkpointed_layers: int | str | None = option(
        None, "A number, all, or auto for as few as memory needs. Default: auto, or all if checkpointing was asked for."
    )
    max_cache_gib: Annotated[float | None, POSITIVE] = option(
        None, "The most memory for a rollout's keys and values. Default: what is free."
    )

    # Sampling
    temperature: float = option(1.0, "Temperature of sampling and of the log-probs in the loss.")
    top_p: float = option(1.0, "Sample among the likeliest tokens that reach this total probability.")
    top_k: int = option(0, "Sample among this many likeliest tokens; 0 means all.")
    min_p: float | None = option(None, "Drop tokens less likely than this share of the likeliest.")
    repetition_penalty: float = option(1.0, "Above 1, discourages tokens that the prompt or completion has used.")
    generation_kwargs: Options = option(None, "Further fields of a transformers GenerationConfig.")
    chat_template_kwargs: Options = option(None, "Passed to the tokenizer's chat template.")
    max_tool_calling_iterations: Annotated[int | None, at_least(0)] = option(
        None, "The most rounds of tool calls in a completion."
    )
    tool_workers: Annotated[int | None, at_least(0)] = option(
        None, "The most sync tool calls at once; 0 runs them in turn on the main thread. Default: one per episode."
    )
    tool_timeout: Annotated[float | None, POSITIVE] = option(
        300.0, "Seconds that a tool, or an environment's reset or get_reward, may take on one call."
    )
    draft_tokens: Annotated[int | None, Bound("a whole number from 0 to 3", 0, 3, whole=True)] = option(
        None, "Tokens that exact speculation drafts for a row in each pass; 0 is off. Default: where it pays."
    )
    cache_implementation: str | None = option(
        None, "Unset or 'static' selects grpokit's engine; any other cache of transformers selects `generate`."
    )

    # Safety
    overwrite_output_dir: bool = option(False, "Replace an earlier run in output_dir, and delete its checkpoints.")
    reward_timeout: Annotated[float | None, POSITIVE] = option(
        None, "Seconds that a reward function may take on one call. Default: any."
    )
    max_retries: Annotated[int, at_least(0)] = option(
        5, "How often a reward or a reset is called again after a lost connection, a timeout, a 429 or a 5xx."
    )
    retry_seconds: Annotated[float, NOT_NEGATIVE] = option(1.0, "The wait before the first retry, which doubles.")

    # Logging
    log_completions: bool = option(False, "At each log, print the last rollout and save it as Parquet.")
    num_completions_to_print: int | None = option(None, "How many of them to print. Default: all.")
    log_unique_prompts: bool = option(False, "Keep one completion per prompt in the table sent to wandb.")


@dataclass
class EvaluationFields:
    num_generations_eval: Annotated[int | None, COUNT] = option(
        None, "Completions per prompt in evaluation. Default: num_generations."
    )
    pass_reward: str | None = option(
        None,
        "The reward function that says whether a completion is correct, for pass@k. "
        "Default: the built-in accuracy reward, or the only one.",
    )
    pass_threshold: Annotated[float | None, FINITE] = option(
        None,
        "A completion passes when that reward reaches this. Default: 1. Set alone, it applies to the total reward, "
        "and a built-in accuracy reward must be 1 as well.",
    )
    eval_temperature: float | None = option(None, "0 is greedy. Default: as in training, like the next three.")
    eval_top_p: float | None = option(None, "top_p in evaluation.")
    eval_top_k: int | None = option(None, "top_k in evaluation.")
    eval_max_completion_length: Annotated[int | None, COUNT] = option(None, "max_completion_length in evaluation.")


@dataclass
class ObjectiveFields:
    loss_type: str = option("dapo", "dapo, grpo, dr_grpo, bnpo, cispo, sapo, luspo or vespo.")
    beta: float = option(0.0, "Weight of the KL penalty against the initial model; 0 needs no reference pass.")
    use_bias_correction_kl: bool = option(True, "Multiply the KL estimate by the importance ratio.")
    epsilon: Annotated[float, NOT_NEGATIVE] = option(0.2, "The ratio is clipped below at 1 - epsilon.")
    epsilon_high: float | None = option(
        None, "The ratio is clipped above at 1 + epsilon_high (default: epsilon), and under cispo at epsilon_high (5)."
    )
    delta: float | None = option(None, "Upper bound on the unclipped ratio.")
    importance_sampling_level: str = option("token", "token or sequence.")
    reward_weights: list[float] | None = option(None, "One weight per reward function. Default: all 1.")
    scale_rewards: str = option("group", "Divide advantages by the standard deviation of the group, the batch or none.")
    mask_truncated_completions: bool = option(False, "Leave completions that hit the length cap out of the loss.")
    multi_objective_aggregation: str = option("sum_then_normalize", "Or normalize_then_sum, which scales each reward.")
    off_policy_mask_threshold: float | None = option(
        None, "Drop completions with a negative advantage whose mean log-prob has fallen by more than this."
    )
    sapo_temperature_pos: float = option(1.0, "Sharpness of sapo's gate for positive advantages.")
    sapo_temperature_neg: float = option(1.05, "Sharpness of sapo's gate for the others.")
    vespo_k_pos: float = option(2.0, "Power of vespo's weight for advantages of 0 or more.")
    vespo_lambda_pos: float = option(3.0, "Decay of vespo's weight for advantages of 0 or more.")
    vespo_k_neg: float = option(3.0, "Power of vespo's weight for negative advantages.")
    vespo_lambda_neg: float = option(2.0, "Decay of vespo's weight for negative advantages.")

    # Reference
    sync_ref_model: bool = option(False, "Move the KL reference toward the policy at intervals.")
    ref_model_mixup_alpha: Annotated[float, SHARE] = option(0.6, "The policy's share of the moved reference.")
    ref_model_sync_steps: Annotated[int, COUNT] = option(512, "Steps between two such moves.")

    # Entropy
    top_entropy_quantile: Annotated[float, SHARE] = option(
        1.0, "Train on this share of a step's tokens, those of highest entropy."
    )
    entropy_coef: Annotated[float, FINITE] = option(0.0, "Weight of a bonus on the mean entropy.")
    use_adaptive_entropy: bool = option(False, "Steer that weight, and apply it only while entropy is low.")
    entropy_target: Annotated[float, FINITE] = option(
        0.2, "At or below this entropy the weight rises, and above it the weight falls."
    )
    entropy_coef_delta: Annotated[float, NOT_NEGATIVE] = option(0.005, "The weight's change per step.")
    entropy_coef_min: Annotated[float, FINITE] = option(0.0, "The lowest steered weight.")
    entropy_coef_max: Annotated[float, FINITE] = option(1.0, "The highest steered weight.")

    # Sampler correction
    use_vllm: bool = option(False, "Turn on the sampler correction. Rollouts run on grpokit's engine either way.")
    vllm_importance_sampling_correction: bool = option(True, "With use_vllm, weigh by policy over sampler probability.")
    vllm_importance_sampling_mode: str = option(
        "sequence_mask", "token_truncate, token_mask, sequence_truncate or sequence_mask."
    )
    vllm_importance_sampling_clip_max: float | None = option(3.0, "Larger weights are truncated or masked.")
    vllm_importance_sampling_clip_min: float | None = option(None, "Smaller weights are truncated or masked.")
    vllm_importance_sampling_cap: float | None = option(None, "The older name of vllm_importance_sampling_clip_max.")


@dataclass
class EngineFields:
    """TRL's settings for its rollout engines, which change nothing here."""

    use_transformers_continuous_batching: bool = False
    use_transformers_paged: bool = False
    transformers_continuous_batching_config: Options = None
    vllm_model_impl: str = "vllm"
    vllm_enable_sleep_mode: bool = False
    vllm_gpu_memory_utilization: float = 0.3
    vllm_max_model_length: int | None = None
    vllm_tensor_parallel_size: int = 1
    vllm_server_base_url: str | None = None
    vllm_server_host: str = "0.0.0.0"
    vllm_server_port: int = 8000
    vllm_server_timeout: float = 240.0
    vllm_group_port: int = 51216


@dataclass
class Fields(EngineFields, ObjectiveFields, EvaluationFields, TrainerFields, TrainingArguments):
    """All of them. `TrainingArguments` is the last base so that its `output_dir` is the first argument."""

    _VALID_DICT_FIELDS = [  # noqa: RUF012 - the base class parses JSON text in the fields that this names
        *TrainingArguments._VALID_DICT_FIELDS,
        "activation_checkpointing_kwargs",
        "chat_template_kwargs",
        "generation_kwargs",
        "model_init_kwargs",
        "transformers_continuous_batching_config",
    ]

    # Those of `trl_fields.WATCHED` that the user has set. It has no annotation, which would make it a field.
    changed_fields = frozenset[str]()

    # Inherited fields with other defaults
    learning_rate: Annotated[float, NOT_NEGATIVE] = option(1e-6, "The optimizer's initial learning rate.")
    logging_steps: float = option(10, "Log every this many steps, or every this share of the run if below 1.")
    remove_unused_columns: bool = option(False, "Keep the dataset's other columns from the reward functions.")
    bf16: bool | None = switch("bf16", "Compute in bfloat16. Default: on a GPU that has it, unless fp16 is set.")  # type: ignore[assignment]
    fp16: bool | None = switch("fp16", "Compute in float16, with loss scaling. Default: on a GPU without bfloat16.")  # type: ignore[assignment]
    use_liger_kernel: bool | None = switch(  # type: ignore[assignment]
        "use_liger_kernel", "Liger's kernels and fused layers. Default: on a GPU, where they fit."
    )
    activation_checkpointing: bool | None = switch(
        "activation_checkpointing", "Recompute activations. Default: where memory needs it."
    )
    activation_checkpointing_kwargs: Options = option(
        None, "use_reentrant, every_n_layers, offload, and other options of torch's checkpoint function."
    )
    gradient_checkpointing: bool | None = switch(
        "gradient_checkpointing", "The older name of activation_checkpointing."
    )
    gradient_checkpointing_kwargs: Options = option(None, "The older name of activation_checkpointing_kwargs.")

    # Harmless or refused, each for its own reason in `trl_fields.py`
    disable_dropout: bool = False
    ds3_gather_for_generation: bool = True
    pad_to_multiple_of: int | str | None = "auto"
    log_completions_hub_repo: str | None = None
    vllm_mode: str = "colocate"
    vllm_structured_outputs_regex: str | None = None
