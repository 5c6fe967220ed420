"""The command's own settings, under the names of `trl grpo`."""

from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from pathlib import Path

from grpokit.data.files.options import DataOptions, option

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Job(DataOptions):
    """What to train, on what and for what. `GRPOConfig` says how."""

    _argument_group_name = "model, data and rewards"

    model_name_or_path: str = option(DEFAULT_MODEL, f"A Hub id or a folder. Default: {DEFAULT_MODEL}.")
    model_revision: str | None = option(None, "A branch, tag or commit of the model.")
    dtype: str | None = field(
        default="float32",
        metadata={"help": "Of the weights. Default: float32.", "choices": ["auto", "bfloat16", "float16", "float32"]},
    )
    attn_implementation: str | None = option(None, "transformers' attention, where grpokit's own does not run.")

    reward_funcs: list[str] | None = option(
        None, "Each is a built-in name, file.py:function or module.function. Default: answer_reward, if nothing else."
    )
    reward_model_name_or_path: str | None = option(None, "A sequence classifier, which comes before reward_funcs.")
    tools: list[str] | None = option(
        None, "Functions that the model may call, each as file.py:name. Implies --as_chat."
    )
    environment_factory: str | None = option(
        None, "A class, a function or a dict of them, as file.py:name. It needs no dataset. Implies --as_chat."
    )

    use_peft: bool = option(False, "Train a LoRA adapter instead of the weights.")
    lora_r: int = option(16, "LoRA rank. Default: 16.")
    lora_alpha: int = option(32, "LoRA scale. Default: 32.")
    lora_dropout: float = option(0.05, "Stored with the adapter; dropout is off during GRPO.")
    lora_target_modules: list[str] | None = option(
        None, "Modules to adapt, or all-linear. Default: PEFT's choice, and the projections of recurrent layers."
    )
    lora_target_parameters: list[str] | None = option(None, "Parameters to adapt, such as fused experts.")
    lora_modules_to_save: list[str] | None = option(None, "Modules to train in full beside the adapter.")
    lora_task_type: str = option("CAUSAL_LM", "PEFT's task type.")
    use_rslora: bool = option(False, "Scale by lora_alpha / sqrt(lora_r).")
    use_dora: bool = option(False, "Train a magnitude beside the direction (DoRA).")

    load_in_4bit: bool = option(False, "Quantize the model to 4 bits with bitsandbytes (QLoRA). Needs --use_peft.")
    load_in_8bit: bool = option(False, "Quantize the model to 8 bits with bitsandbytes. Needs --use_peft.")
    bnb_4bit_quant_type: str = field(default="nf4", metadata={"help": "Default: nf4.", "choices": ["fp4", "nf4"]})
    use_bnb_nested_quant: bool = option(False, "Quantize the scales of 4-bit weights too.")
    bnb_4bit_quant_storage: str | None = option(None, "The dtype that 4-bit weights are packed in. Default: uint8.")

    num_processes: int | None = option(None, "Start this many through torchrun, one per GPU of this machine.")
    max_restarts: int = option(0, "How often torchrun starts them again after a failure, from the last checkpoint.")

    ignore_bias_buffers: bool = option(False, "No effect, as in `trl grpo`.")

    @property
    def has_data(self) -> bool:
        return self.dataset_name is not None or self.datasets is not None

    @property
    def is_demo(self) -> bool:
        return not self.has_data and self.environment_factory is None

    def idle_settings(self) -> Iterator[str]:
        """A sentence for each group of settings that were changed but have no effect."""
        from_file = self.dataset_name is not None and Path(self.dataset_name).expanduser().is_file()
        single = ["dataset_config", "dataset_streaming"]
        splits = ["dataset_train_split", "dataset_test_split"]
        groups = [
            (not self.use_peft, "use_peft is off", LORA_SETTINGS),
            (not self.load_in_4bit, "load_in_4bit is off", [name for name in NAMES if "bnb_" in name]),
            (self.datasets is None, "only a `datasets` mixture reads it", ["streaming", "test_split_size"]),
            (self.datasets is not None, "`datasets` names the data", ["dataset_name", *single]),
            (self.datasets is None and from_file, "a file is read whole", [*single, "dataset_train_split"]),
            (not self.has_data, "there is no dataset_name", [*single, *splits, "dataset_encoding"]),
            (True, "GRPO does not read it", ["ignore_bias_buffers"]),
        ]
        for has_no_effect, reason, names in groups:
            changed = [name for name in names if getattr(self, name) != getattr(Job, name)]
            if has_no_effect and changed:
                yield f"No effect, as {reason}: {', '.join(changed)}."


NAMES = [item.name for item in fields(Job)]
LORA_SETTINGS = [name for name in NAMES if "lora" in name or name == "use_dora"]
