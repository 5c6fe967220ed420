"""`GRPOConfig`: every setting of a run, flat and under TRL's names. `fields.py` declares them."""

import copy
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch

from grpokit.config import checks, settings, trl_fields
from grpokit.config.fields import Fields, number_or_word
from grpokit.config.secrets import without_secrets
from grpokit.config.sharding import sharding

_BEST_METRIC = ("metric_for_best_model", "greater_is_better")
# Fields that follow from others when they are left unset.
_DERIVED = (
    "activation_checkpointing",
    "activation_checkpointing_kwargs",
    "checkpointed_layers",
    "generation_batch_size",
    "gradient_checkpointing",
    "gradient_checkpointing_kwargs",
    "steps_per_generation",
    *_BEST_METRIC,
)
_FIRST_TENSOR_CORES = (7, 0)
_METRIC_SCHEDULERS = ("reduce_lr_on_plateau", "greedy")
_SCALE_ALIASES: dict[object, str] = {True: "group", "true": "group", False: "none", "false": "none"}


@dataclass
class GRPOConfig(Fields):
    """`transformers.TrainingArguments` plus the settings of GRPO. Batch sizes count completions, not prompts.

    A pickled, printed or exported config holds no token and no URL's login. A copy keeps them.
    """

    _mode_is_default = False  # whether the "mode" in lr_scheduler_kwargs was derived
    fp16_is_default = False  # whether it was chosen for the GPU, and so may be dropped for the model

    def __post_init__(self) -> None:
        checks.check_json(self, self._VALID_DICT_FIELDS)
        checks.check_driver(self)
        self._screen(trl_fields.defaults(self))
        unset = self._unset_fields()
        self._settle_precision()
        self._settle_checkpointing()
        self._settle_best_metric()
        super().__post_init__()
        self._settle_values(unset)

    def settle(self) -> None:
        """Fields may have been assigned since construction: derive the others from them anew, and check them."""
        self._screen(self._settled)
        self._forget_derived()
        unset = self._unset_fields()
        self._follow_precision()
        self._settle_checkpointing()
        self._settle_best_metric()
        self._settle_values(unset)

    def use_first_gpu(self) -> None:
        """With several in sight, the Trainer would wrap the model in DataParallel and multiply the batch size."""
        self._n_gpu = 1

    def __setattr__(self, name: str, value: object) -> None:
        # These two count as named once assigned, even if the value is the one that was derived.
        if name in _BEST_METRIC and hasattr(self, "_derived"):
            self._derived: dict[str, object] = {key: item for key, item in self._derived.items() if key != name}
        super().__setattr__(name, value)

    # Keeping secrets

    def to_dict(self) -> dict[str, Any]:
        return Fields.to_dict(self._public_copy())

    def __str__(self) -> str:
        return Fields.__str__(self._public_copy())

    __repr__ = __str__

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "__repr__" not in vars(cls):  # `@dataclass` would write one that prints every field.
            cls.__repr__ = GRPOConfig.__repr__  # type: ignore[method-assign]

    def __getstate__(self) -> dict[str, object]:
        return without_secrets(vars(self))

    def __copy__(self) -> Self:
        return self._with_state(vars(self))

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self._with_state(copy.deepcopy(vars(self), memo))

    def _public_copy(self) -> Self:
        return self._with_state(self.__getstate__())

    def _with_state(self, state: Mapping[str, object]) -> Self:
        config = object.__new__(type(self))
        vars(config).update(state)
        return config

    # Deriving fields

    def _process_fsdp_args(self) -> None:
        """`sharding.py` reads them instead."""

    def _screen(self, earlier: Mapping[str, object]) -> None:
        self.changed_fields |= {name for name, value in earlier.items() if getattr(self, name) != value}
        trl_fields.screen(self)

    def _unset_fields(self) -> list[str]:
        return [name for name in _DERIVED if getattr(self, name) is None]

    def _forget_derived(self) -> None:
        for name, value in self._derived.items():
            if getattr(self, name) == value:
                setattr(self, name, None)
        options = self.lr_scheduler_kwargs
        if self._mode_is_default and isinstance(options, dict) and options.get("mode") == "max":
            self.lr_scheduler_kwargs = {key: value for key, value in options.items() if key != "mode"} or None
        self._mode_is_default = False

    def _settle_values(self, unset: list[str]) -> None:
        self.scale_rewards = _SCALE_ALIASES.get(self.scale_rewards, self.scale_rewards)
        self.pad_to_multiple_of = number_or_word(self.pad_to_multiple_of)
        try:
            checks.check_values(self)
            self._settle_rollout_size()
            self._settle_scheduler_mode()
        finally:  # The user may catch the error, correct the field and try again.
            self._derived = {name: getattr(self, name) for name in unset}
        self._settled: dict[str, object] = {name: getattr(self, name) for name in trl_fields.defaults(self)}

    def _settle_precision(self) -> None:
        if not torch.accelerator.is_available():
            self.use_cpu = True
        is_unset, self.fp16 = self.fp16 is None, bool(self.fp16)
        if self.bf16 is not None:
            return
        launched = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
        if self.fp16:
            self.bf16 = False
        elif launched == "no":
            # Half precision is about ten times slower than fp32 on most CPUs, and older GPUs only emulate bf16.
            on_gpu = torch.cuda.is_available() and not self.use_cpu
            self.bf16 = on_gpu and torch.cuda.is_bf16_supported(including_emulation=False)
            if is_unset and on_gpu and not self.bf16:
                self.fp16 = self.fp16_is_default = torch.cuda.get_device_capability() >= _FIRST_TENSOR_CORES
        elif launched in ("bf16", "fp16"):
            self.bf16 = launched == "bf16"
            self.fp16 = launched == "fp16"
        else:
            raise ValueError(f"accelerate's mixed_precision={launched} is not supported. Use bf16, fp16 or no.")

    def _follow_precision(self) -> None:
        if self.bf16 and self.fp16:  # The one that was assigned since wins.
            self.fp16 = self.mixed_precision != "fp16"
            self.bf16 = not self.fp16
        self.mixed_precision = "fp16" if self.fp16 else "bf16" if self.bf16 else "no"

    def _settle_checkpointing(self) -> None:
        """Give both names one value. The newer wins, as in transformers, which reads one or the other by version."""
        if self.activation_checkpointing is None:
            self.activation_checkpointing = self.gradient_checkpointing
        if self.activation_checkpointing_kwargs is None:
            self.activation_checkpointing_kwargs = self.gradient_checkpointing_kwargs
        if self.checkpointed_layers is None:
            shards = sharding(self)
            by_fsdp = shards is not None and shards.activation_checkpointing
            is_asked = self.activation_checkpointing or self.activation_checkpointing_kwargs or by_fsdp
            self.checkpointed_layers = "all" if is_asked else "auto"
        self.checkpointed_layers = number_or_word(self.checkpointed_layers)
        if self.activation_checkpointing is None:
            self.activation_checkpointing = True
        self.gradient_checkpointing = self.activation_checkpointing
        self.gradient_checkpointing_kwargs = self.activation_checkpointing_kwargs

    def _settle_best_metric(self) -> None:
        """transformers would judge by the loss, which in GRPO is noise around zero."""
        keeps_best = self.load_best_model_at_end or self.save_strategy == "best"
        needs_metric = keeps_best or self.lr_scheduler_type in _METRIC_SCHEDULERS
        if needs_metric and self.metric_for_best_model is None:
            if self.greater_is_better is not None and not self.greater_is_better:
                raise ValueError(
                    "greater_is_better=False would choose the worst reward, as metric_for_best_model defaults to "
                    "'reward'. Name the metric that should fall, or drop greater_is_better."
                )
            self.metric_for_best_model = "reward"
        if self.greater_is_better is None and self.metric_for_best_model is not None:
            self.greater_is_better = not self.metric_for_best_model.endswith("loss")

    def _settle_scheduler_mode(self) -> None:
        """Unless told otherwise, these schedulers take a rising metric for a worsening one."""
        options = settings.mapping(self.lr_scheduler_kwargs)
        if self.lr_scheduler_type in _METRIC_SCHEDULERS and self.greater_is_better and "mode" not in options:
            self.lr_scheduler_kwargs = options | {"mode": "max"}
            self._mode_is_default = True

    def _settle_rollout_size(self) -> None:
        batch = self.per_device_train_batch_size * self.world_size
        size = self.generation_batch_size
        steps = self.steps_per_generation
        if size is None:
            size = batch * (steps or self.gradient_accumulation_steps)
        elif steps is not None and size != batch * steps:
            raise ValueError(f"generation_batch_size={size} contradicts steps_per_generation={steps}. Set one of them.")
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
        self.generation_batch_size = size
        self.steps_per_generation = size // batch
