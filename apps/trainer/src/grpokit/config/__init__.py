"""`GRPOConfig`: every setting of a run, flat and under TRL's names."""

import os
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch

from grpokit.config import settings, trl_fields
from grpokit.config.carried import CarriedFields
from grpokit.distributed.fresh_store import use_fresh_store
from grpokit.distributed.launch import sharding

# Fields that follow from others when they are left unset.
_DERIVED = (
    "activation_checkpointing",
    "activation_checkpointing_kwargs",
    "checkpointed_layers",
    "generation_batch_size",
    "gradient_checkpointing",
    "gradient_checkpointing_kwargs",
    "steps_per_generation",
)


def option(default: Any, text: str) -> Any:
    return field(default=default, metadata={"help": text})


@dataclass
class GRPOConfig(CarriedFields):
    """`transformers.TrainingArguments` plus the settings of GRPO. Batch sizes count completions, not prompts."""

    _VALID_DICT_FIELDS = [  # noqa: RUF012 - the base class parses JSON text in the fields that this names
        *CarriedFields._VALID_DICT_FIELDS,
        "activation_checkpointing_kwargs",
        "chat_template_kwargs",
        "generation_kwargs",
        "model_init_kwargs",
        "transformers_continuous_batching_config",
    ]

    # Inherited fields with other defaults
    learning_rate: float = option(1e-6, "The optimizer's initial learning rate.")
    logging_steps: float = option(10, "Log every this many steps, or every this share of the run if below 1.")
    remove_unused_columns: bool = option(False, "Keep the dataset's other columns from the reward functions.")
    bf16: bool | None = option(None, "Compute in bfloat16. Default: on a GPU that has it, unless fp16 is set.")  # type: ignore[assignment]
    use_liger_kernel: bool | None = option(None, "Liger's kernels and fused layers. Default: on a GPU, where they fit.")  # type: ignore[assignment]
    activation_checkpointing: bool | None = option(None, "Recompute activations. Default: where memory needs it.")
    activation_checkpointing_kwargs: dict[str, Any] | str | None = option(
        None, "use_reentrant, every_n_layers, offload, and other options of torch's checkpoint function."
    )
    gradient_checkpointing: bool | None = option(None, "The older name of activation_checkpointing.")
    gradient_checkpointing_kwargs: dict[str, Any] | str | None = option(
        None, "The older name of activation_checkpointing_kwargs."
    )

    # Model
    model_init_kwargs: dict[str, Any] | str | None = option(None, "Passed to from_pretrained for a model id or path.")
    trust_remote_code: bool = option(False, "Allow the model's repository to run its own code.")
    cast_lm_head_to_fp32: bool = option(False, "Compute the logits of the loss in fp32, which is slower.")
    router_aux_loss_coef: float | None = option(
        None, "Weight of a mixture of experts' load-balancing loss. Default: the model's. 0 allows packing."
    )
    master_weights: bool = option(
        True, "Step bf16 weights through fp32 copies. Without them, most small updates round to nothing."
    )

    # Batches
    num_generations: int = option(8, "Completions per prompt.")
    max_completion_length: int = option(512, "The most tokens in a completion.")
    generation_batch_size: int | None = option(None, "Completions per rollout. Default: those of one optimizer step.")
    steps_per_generation: int | None = option(None, "The same, counted in batches of per_device_train_batch_size.")
    num_iterations: int = option(1, "Passes over each rollout.")
    shuffle_dataset: bool = option(True, "Shuffle the prompts anew each epoch.")
    dynamic_sampling: bool = option(False, "Replace groups whose rewards are all equal with fresh prompts, as in DAPO.")
    dynamic_sampling_max_rounds: int = option(8, "The most rounds of sampling for one rollout, the first included.")
    reward_workers: int | None = option(
        None, "Threads that score each group as soon as it ends. Default: one call per rollout, after it."
    )
    reward_chunk_size: int | None = option(
        None, "The most completions in a worker's call, for rewards that judge each alone. Default: a whole group."
    )

    # Evaluation
    num_generations_eval: int | None = option(None, "Completions per prompt in evaluation. Default: num_generations.")
    pass_reward: str | None = option(None, "")
    pass_threshold: float | None = option(None, "For pass@k, a completion passes when its total reward reaches this.")
    eval_temperature: float | None = option(None, "0 is greedy. Default: as in training, like the next three.")
    eval_top_p: float | None = option(None, "top_p in evaluation.")
    eval_top_k: int | None = option(None, "top_k in evaluation.")
    eval_max_completion_length: int | None = option(None, "max_completion_length in evaluation.")

    # Memory. None of these changes a completion or a gradient.
    max_memory_gib: float | None = option(None, "The most device memory to use. Default: all that is free.")
    token_budget: int | None = option(None, "The most tokens in one forward pass. Default: as memory allows.")
    checkpointed_layers: str | int | None = option(
        None, "A number, all, or auto for as few as memory needs. Default: auto, or all if checkpointing was asked for."
    )
    max_cache_gib: float | None = option(
        None, "The most memory for a rollout's keys and values. Default: what is free."
    )

    # Sampling
    temperature: float = option(1.0, "Temperature of sampling and of the log-probs in the loss.")
    top_p: float = option(1.0, "Sample among the likeliest tokens that reach this total probability.")
    top_k: int = option(0, "Sample among this many likeliest tokens; 0 means all.")
    min_p: float | None = option(None, "Drop tokens less likely than this share of the likeliest.")
    repetition_penalty: float = option(1.0, "Above 1, discourages tokens that the prompt or completion has used.")
    generation_kwargs: dict[str, Any] | str | None = option(None, "Further fields of a transformers GenerationConfig.")
    chat_template_kwargs: dict[str, Any] | str | None = option(None, "Passed to the tokenizer's chat template.")
    max_tool_calling_iterations: int | None = option(None, "The most rounds of tool calls in a completion.")
    cache_implementation: str | None = option(
        None, "Unset or 'static' selects grpokit's engine; any other cache of transformers selects `generate`."
    )

    # Objective
    loss_type: str = option("dapo", "dapo, grpo, dr_grpo, bnpo, cispo, sapo, luspo or vespo.")
    loss_backend: str = option("auto", "auto, triton or torch for the fused head, or liger for Liger's GRPO loss.")
    beta: float = option(0.0, "Weight of the KL penalty against the initial model; 0 needs no reference pass.")
    use_bias_correction_kl: bool = option(True, "Multiply the KL estimate by the importance ratio.")
    epsilon: float = option(0.2, "The ratio is clipped below at 1 - epsilon.")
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
    ref_model_mixup_alpha: float = option(0.6, "The policy's share of the moved reference.")
    ref_model_sync_steps: int = option(512, "Steps between two such moves.")

    # Entropy
    top_entropy_quantile: float = option(1.0, "Train on this share of a step's tokens, those of highest entropy.")
    entropy_coef: float = option(0.0, "Weight of a bonus on the mean entropy.")
    use_adaptive_entropy: bool = option(False, "Steer that weight, and apply it only while entropy is low.")
    entropy_target: float = option(0.2, "At or below this entropy the weight rises, and above it the weight falls.")
    entropy_coef_delta: float = option(0.005, "The weight's change per step.")
    entropy_coef_min: float = option(0.0, "The lowest steered weight.")
    entropy_coef_max: float = option(1.0, "The highest steered weight.")

    # Sampler correction
    use_vllm: bool = option(False, "Turn on the sampler correction. Rollouts run on grpokit's engine either way.")
    vllm_importance_sampling_correction: bool = option(True, "With use_vllm, weigh by policy over sampler probability.")
    vllm_importance_sampling_mode: str = option(
        "sequence_mask", "token_truncate, token_mask, sequence_truncate or sequence_mask."
    )
    vllm_importance_sampling_clip_max: float | None = option(3.0, "Larger weights are truncated or masked.")
    vllm_importance_sampling_clip_min: float | None = option(None, "Smaller weights are truncated or masked.")
    vllm_importance_sampling_cap: float | None = option(None, "The older name of vllm_importance_sampling_clip_max.")

    # Safety
    overwrite_output_dir: bool = option(False, "Replace an earlier run in output_dir, and delete its checkpoints.")
    reward_timeout: float | None = option(None, "Seconds that a reward function may take on one call. Default: any.")

    # Logging
    log_completions: bool = option(False, "At each log, print the last rollout and save it as Parquet.")
    num_completions_to_print: int | None = option(None, "How many of them to print. Default: all.")
    log_unique_prompts: bool = option(False, "Keep one completion per prompt in the table sent to wandb.")

    def __post_init__(self) -> None:
        settings.check_json(self)
        self._given = trl_fields.screen(self, trl_fields.defaults(self))
        unset = [name for name in _DERIVED if getattr(self, name) is None]
        self._settle_precision()
        self._settle_checkpointing()
        use_fresh_store(timedelta(seconds=self.ddp_timeout))
        super().__post_init__()
        self._settle_values(unset)

    def _process_fsdp_args(self) -> None:
        """`parallel.launch` reads them instead."""

    def _settle_again(self) -> None:
        """Fields may have been assigned since construction: derive the others from them anew, and check them."""
        self._given = sorted({*self._given, *trl_fields.screen(self, self._settled)})
        unset = [name for name, value in self._derived.items() if getattr(self, name) == value]
        for name in unset:
            setattr(self, name, None)
        self._settle_checkpointing()
        self._settle_values(unset)

    def _settle_values(self, unset: list[str]) -> None:
        aliases: dict[Any, str] = {True: "group", "true": "group", False: "none", "false": "none"}
        self.scale_rewards = aliases.get(self.scale_rewards, self.scale_rewards)
        settings.check_values(self)
        self._settle_rollout_size()
        self._derived: dict[str, Any] = {name: getattr(self, name) for name in unset}
        self._settled: dict[str, Any] = {name: getattr(self, name) for name in trl_fields.defaults(self)}

    def _settle_precision(self) -> None:
        if not torch.accelerator.is_available():
            self.use_cpu = True
        launched = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
        if self.bf16 is None and not self.fp16 and launched != "no":
            if launched not in ("bf16", "fp16"):
                raise ValueError(f"accelerate's mixed_precision={launched} is not supported. Use bf16, fp16 or no.")
            self.bf16, self.fp16 = launched == "bf16", launched == "fp16"
        if self.bf16 is None:
            # Half precision is about ten times slower than fp32 on most CPUs, and older GPUs only emulate bf16.
            on_gpu = torch.cuda.is_available() and not self.use_cpu
            self.bf16 = on_gpu and not self.fp16 and torch.cuda.is_bf16_supported(including_emulation=False)

    def _settle_checkpointing(self) -> None:
        """Give both names one value. The newer wins, as in transformers, which reads one or the other by version."""
        for suffix in ("", "_kwargs"):
            newer, older = f"activation_checkpointing{suffix}", f"gradient_checkpointing{suffix}"
            value = getattr(self, older if getattr(self, newer) is None else newer)
            setattr(self, newer, value)
            setattr(self, older, value)
        if self.checkpointed_layers is None:
            by_fsdp = (shards := sharding(self)) and shards.activation_checkpointing
            asked = self.activation_checkpointing or self.activation_checkpointing_kwargs or by_fsdp
            self.checkpointed_layers = "all" if asked else "auto"
        elif str(self.checkpointed_layers).isdecimal():
            self.checkpointed_layers = int(self.checkpointed_layers)
        if self.activation_checkpointing is None:
            self.activation_checkpointing = self.gradient_checkpointing = True

    def _settle_rollout_size(self) -> None:
        batch = self.per_device_train_batch_size * self.world_size
        size, slots = self.generation_batch_size, self.steps_per_generation
        if size is None:
            size = batch * (slots or self.gradient_accumulation_steps)
        elif slots is not None and size != batch * slots:
            raise ValueError(f"generation_batch_size={size} contradicts steps_per_generation={slots}. Set one of them.")
        if size % batch:
            raise ValueError(
                f"generation_batch_size={size} is not a whole number of batches. Use a multiple of {batch}, "
                "which is per_device_train_batch_size times the number of processes."
            )
        if size % self.num_generations:
            raise ValueError(
                f"A rollout of {size} completions does not split into groups of num_generations="
                f"{self.num_generations}. Make per_device_train_batch_size x gradient_accumulation_steps (or "
                f"generation_batch_size, if you set it) a multiple of {self.num_generations}."
            )
        self.generation_batch_size, self.steps_per_generation = size, size // batch
