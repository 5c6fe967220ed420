"""Read flags and a YAML file into one set of values, with the same names and types for both."""

import argparse
import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NoReturn

import yaml
from transformers import HfArgumentParser
from transformers.hf_argparser import string_to_bool

from grpokit.cli.errors import UsageError, did_you_mean
from grpokit.config import GRPOConfig, option

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_EXPONENT = re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+")


@dataclass(frozen=True)
class Job:
    """What to train, on what and for what. `GRPOConfig` says how."""

    _argument_group_name = "model, data and rewards"

    model_name_or_path: str = option(DEFAULT_MODEL, f"A Hub id or a folder. Default: {DEFAULT_MODEL}.")
    model_revision: str | None = option(None, "A branch, tag or commit of the model.")
    dtype: str = field(
        default="float32",
        metadata={"help": "Of the weights. Default: float32.", "choices": ["auto", "bfloat16", "float16", "float32"]},
    )
    attn_implementation: str | None = option(None, "transformers' attention, where grpokit's own does not run.")

    dataset_name: str | None = option(
        None, "A Hub id, a folder, or a JSONL, JSON, CSV, TSV or Parquet file. Default: a generated arithmetic task."
    )
    dataset_config: str | None = option(None, "The configuration of a Hub dataset.")
    dataset_train_split: str = option("train", "The split to train on. Default: train.")
    dataset_test_split: str = option("test", "The split to evaluate on, if eval_strategy is set. Default: test.")
    eval_dataset_name: str | None = option(None, "Another dataset or file to evaluate on.")
    prompt_column: str = option("prompt", "The column of prompts. Default: prompt.")
    answer_column: str | None = option(
        None, "The column of right answers, which rewards get as `solution`. Default: solution or answer."
    )
    as_chat: bool = option(False, "Send text prompts through the chat template, as a user's message.")
    system_prompt: str | None = option(None, "The system message of every prompt. Implies --as_chat.")

    reward_funcs: list[str] | None = option(
        None, "Each is a built-in name, file.py:function or module.function. Default: answer_reward."
    )

    use_peft: bool = option(False, "Train a LoRA adapter instead of the weights.")
    lora_r: int = option(16, "LoRA rank. Default: 16.")
    lora_alpha: int = option(32, "LoRA scale. Default: 32.")
    lora_dropout: float = option(0.05, "Stored with the adapter; dropout is off during GRPO.")
    lora_target_modules: list[str] | None = option(None, "Modules to adapt, or all-linear. Default: PEFT's choice.")
    lora_target_parameters: list[str] | None = option(None, "Parameters to adapt, such as fused experts.")
    lora_modules_to_save: list[str] | None = option(None, "Modules to train in full beside the adapter.")
    lora_task_type: str = option("CAUSAL_LM", "PEFT's task type.")
    use_rslora: bool = option(False, "Scale by lora_alpha / sqrt(lora_r).")
    use_dora: bool = option(False, "Train a magnitude beside the direction (DoRA).")


class _Parser(HfArgumentParser):
    """Returns only what was given, so that a YAML file and the arithmetic task can supply the rest."""

    def __init__(self) -> None:
        super().__init__(
            [Job, GRPOConfig],  # type: ignore[list-item]
            prog="grpokit train",
            usage="grpokit train [--config FILE.yaml] [--FLAG VALUE ...]",
            description="Train a model with GRPO. With no flags: a small model, on a built-in arithmetic task.",
            allow_abbrev=False,
            formatter_class=argparse.HelpFormatter,
        )
        self.add_argument("--config", metavar="FILE.yaml", help="The same settings as YAML. Flags override it.")
        self.source = ""
        for action in self._actions:
            action.default = argparse.SUPPRESS
            if action.type is string_to_bool:
                action.nargs, action.const = "?", True
            elif action.dest == "report_to":
                action.nargs, action.type = "+", str

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{self.source}{message}")

    def given(self, argv: Sequence[str]) -> dict[str, Any]:
        values, unknown = self.parse_known_args(argv)
        if unknown and not unknown[0].startswith("-"):
            self.error(f"{unknown[0]!r} belongs to no flag. Write each setting as --name value.")
        if unknown:
            flag = unknown[0].partition("=")[0]
            self.error(f"{flag} is not a flag.{_advice(flag.lstrip('-'), '--')} --help lists them all.")
        return vars(values)


_JOB_NAMES = [item.name for item in fields(Job)]
_NAMES = [*_JOB_NAMES, *(item.name for item in fields(GRPOConfig) if item.init)]


def read_flags(argv: Sequence[str]) -> tuple[Job, dict[str, Any]]:
    """The job, and the `GRPOConfig` fields that were given."""
    parser = _Parser()
    values = parser.given(argv)
    if path := values.pop("config", None):
        parser.source = f"{path}: "
        values = {**parser.given(_as_flags(_read_yaml(path))), **values}
    lora = [name for name in values if "lora" in name or name == "use_dora"]
    if lora and "use_peft" not in values:
        raise UsageError(f"--{lora[0]} has no effect without --use_peft. Add that, or drop the LoRA settings.")
    if len(values.get("report_to", ())) == 1:
        values["report_to"] = values["report_to"][0]  # transformers reads "none" and "all" only as bare words.
    job = Job(**{name: values.pop(name) for name in _JOB_NAMES if name in values})
    return job, values


def _advice(name: str, prefix: str = "") -> str:
    if "vllm" in name:
        return " Remove it: grpokit samples on its own engine."
    return did_you_mean(name, _NAMES, prefix)


def _read_yaml(path: str) -> dict[str, Any]:
    try:
        settings = yaml.safe_load(Path(path).read_bytes())
    except OSError as error:
        raise UsageError(f"Cannot read --config {path}: {error.strerror}. Check the path.") from error
    except yaml.YAMLError as error:
        raise UsageError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(settings, dict | None):
        raise UsageError(f"{path} must hold `name: value` lines, and it holds a {type(settings).__name__}.")
    settings = settings or {}
    environment = settings.pop("env", None) or {}
    if not isinstance(environment, dict):
        raise UsageError(f"{path}: env must hold `NAME: value` lines.")
    os.environ.update({str(name): str(value) for name, value in environment.items()})
    for name in settings:
        if name not in _NAMES:
            raise UsageError(f"{path}: {name!r} is not a setting.{_advice(str(name))}")
    return settings


def _as_flags(settings: dict[str, Any]) -> list[str]:
    """Spell the values as flags, so that each gets its field's type: YAML alone reads 1e-6 as text."""
    flags = []
    for name, value in settings.items():
        if isinstance(value, list):
            flags += [f"--{name}", *map(str, value)] if value else []
        elif value is False and name.endswith("_strategy"):  # YAML reads a bare `no` as a boolean.
            flags.append(f"--{name}=no")
        elif isinstance(value, dict | bool):
            flags.append(f"--{name}={json.dumps(_with_numbers(value))}")
        elif value is not None:
            flags.append(f"--{name}={value}")
    return flags


def _with_numbers(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_numbers(item) for key, item in value.items()}
    return float(value) if isinstance(value, str) and _EXPONENT.fullmatch(value) else value
