"""Read flags and a YAML file into one set of values, with the same names and types for both."""

import argparse
import json
import os
import re
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, NoReturn, get_args, get_origin, get_type_hints

from transformers import HfArgumentParser
from transformers.hf_argparser import string_to_bool

from grpokit.cli.config_file import read_config
from grpokit.cli.job import LORA_SETTINGS, NAMES, Job
from grpokit.config import GRPOConfig, trl_fields
from grpokit.config.fields import number_or_word
from grpokit.errors import FileError, UsageError, did_you_mean

# `trl grpo` hands the flags that it does not know to torchrun or to `accelerate launch`.
_PROCESS_COUNTS = ("nnodes", "nproc_per_node", "num_machines")
_LAUNCHER = re.compile(
    r"(master|main_process|rdzv|fsdp|deepspeed|dynamo|megatron_lm|zero3?|offload)_.*|(node|machine)_rank"
    r"|accelerate_config|config_file|standalone|multi_gpu|use_deepspeed"
)
_FOR_A_LAUNCHER = "Give it to a launcher: `torchrun ... -m grpokit train` or `accelerate launch ... -m grpokit train`."
_REPLACED = {
    "cpu": "Use use_cpu.",
    "gpu_ids": "Set CUDA_VISIBLE_DEVICES.",
    "max_prompt_length": "Prompts are never cut: filter the dataset.",
    "mixed_precision": "Use bf16 or fp16.",
    "torch_dtype": "Use dtype.",
    "use_fsdp": "Use fsdp.",
    "warmup_ratio": "Use warmup_steps, which takes a share too.",
}
_PURPOSES = {
    "train": "Train a model with GRPO. With no flags: a small model, on a built-in arithmetic task.",
    "check": "Sample a small batch with the flags of `grpokit train`, and say whether that run could learn.",
    "eval": "Measure pass@k of --model_name_or_path on held-out rows. It takes the flags of `grpokit train`.",
}
_TEXT_KEYS = ("path", "name", "data_dir", "split", "revision")
_EXPONENT = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)[eE][-+]?\d+")
_DEFAULTS = {item.name: item.default for item in (*fields(Job), *fields(GRPOConfig)) if item.init}
_CONFIG_FIELDS = {item.name for item in fields(GRPOConfig) if item.init}
_HINTS = get_type_hints(Job) | get_type_hints(GRPOConfig)


class _Parser(HfArgumentParser):
    """Returns only what was given, so that a YAML file and the arithmetic task can supply the rest."""

    def __init__(self, command: str) -> None:
        super().__init__(
            [Job, GRPOConfig],  # type: ignore[list-item]
            prog=f"grpokit {command}",
            usage=f"grpokit {command} [--config FILE.yaml] [--FLAG VALUE ...]",
            description=_PURPOSES[command],
            allow_abbrev=False,
            formatter_class=argparse.HelpFormatter,
        )
        self.add_argument("--config", metavar="FILE.yaml", help="The same settings as YAML. Flags override it.")
        if command == "eval":
            self.add_argument("--results", metavar="FILE.json", help="Write the metrics and completions to this file.")
        for name in _PROCESS_COUNTS:
            self.add_argument(f"--{name}", f"--{name.replace('_', '-')}", type=int, help=argparse.SUPPRESS)
        self._negative_number_matcher = re.compile(r"-\.?\d")  # argparse would take -1e-3 for a flag.
        self.register("type", int, _whole_number)
        for action in self._actions:
            _adapt(action)

    def error(self, message: str) -> NoReturn:
        raise UsageError(message)

    def given(self, argv: Sequence[str]) -> dict[str, Any]:
        values, unknown = self.parse_known_args(argv)
        if unknown and not unknown[0].startswith("-"):
            self.error(f"{unknown[0]!r} belongs to no flag. Write each setting as --name value.")
        if unknown:
            flag = unknown[0].partition("=")[0]
            self.error(f"{flag} is not a flag.{_advice(flag.lstrip('-'), '--')} --help lists them all.")
        return vars(values)

    def given_in_file(self, path: str) -> dict[str, Any]:
        """Each value is parsed as its flag would be, and so gets its field's type: YAML alone reads 1e-6 as text."""
        settings = _read_yaml(path)
        flags = [word for name, value in settings.items() for word in _as_flag(name, value)]
        try:
            return _nulls(settings) | self.given(flags)
        except UsageError as error:
            raise UsageError(f"{path}: {error}") from None


def read_flags(argv: Sequence[str], command: str = "train") -> tuple[Job, dict[str, Any]]:
    """The job, and the `GRPOConfig` fields that were given."""
    parser = _Parser(command)
    values = parser.given(argv)
    if path := values.pop("config", None):
        values = parser.given_in_file(path) | values
    if "nproc_per_node" in values:
        values.setdefault("num_processes", values.pop("nproc_per_node"))
    for name in ("nnodes", "num_machines"):
        machines = values.pop(name, 1)
        if machines != 1:
            raise UsageError(f"{name} is {machines}, and the command starts one machine's processes. {_FOR_A_LAUNCHER}")
    lora = [name for name in values if name in LORA_SETTINGS and values[name] != _DEFAULTS[name]]
    if lora and "use_peft" not in values:
        raise UsageError(f"--{lora[0]} has no effect without --use_peft. Add that, or drop the LoRA settings.")
    if len(values.get("report_to") or ()) == 1:
        values["report_to"] = values["report_to"][0]  # transformers reads "none" and "all" only as bare words.
    job = Job(**{name: values.pop(name) for name in NAMES if name in values})
    return job, values


def _adapt(action: argparse.Action) -> None:
    """Drop a flag's default, and let it take all that its field does."""
    action.default = argparse.SUPPRESS
    if action.dest in _CONFIG_FIELDS and not action.option_strings[0].startswith("--no_"):
        action.help = _help(action.dest, action.help or "")
    if action.type is string_to_bool:
        action.nargs = "?"
        action.const = True
    elif action.dest == "report_to":
        action.nargs = "+"
        action.type = str
    elif action.type is str and int in _types(action.dest):
        action.type = number_or_word
    elif get_origin(action.type) is dict:
        action.type = json.loads


def _help(name: str, text: str) -> str:
    """transformers' own text would promise what some of its fields do not do here."""
    for reason, names in trl_fields.HARMLESS.items():
        if name in names.split():
            return f"No effect: {reason}."
    for alternative, names in trl_fields.REFUSED.items():
        if name in names.split():
            return f"Not supported. {alternative}"
    default = _DEFAULTS[name]
    if isinstance(default, int | float | str) and default is not False and "Default" not in text:
        return f"{text} Default: {getattr(default, 'value', default)}."
    return text


def _types(name: str) -> tuple[object, ...]:
    """The members of a setting's union. The parser keeps only one, and overwrites the field's own type with it."""
    return get_args(_HINTS.get(name))


def _whole_number(text: str) -> int:
    if _EXPONENT.fullmatch(text) and float(text).is_integer():
        return int(float(text))
    return int(text)


def _advice(name: str, prefix: str = "") -> str:
    name = name.replace("-", "_")
    if name in _REPLACED:
        return f" {_REPLACED[name]}"
    if _LAUNCHER.fullmatch(name):
        return f" {_FOR_A_LAUNCHER}"
    return did_you_mean(name, _DEFAULTS, prefix)


def _nulls(settings: dict[str, object]) -> dict[str, None]:
    """The settings that a null switches off. No flag can spell that."""
    names = [name for name, value in settings.items() if value is None and _DEFAULTS.get(name) is not None]
    for name in names:
        if type(None) not in _types(name):
            raise UsageError(f"{name} cannot be null. Give it a value, or remove the line.")
    return dict.fromkeys(names)


def _read_yaml(path: str) -> dict[str, object]:
    settings, lines = read_config(Path(path))
    environment = settings.pop("env", None) or {}
    if not isinstance(environment, dict):
        raise UsageError(f"{path}: env must hold `NAME: value` lines.")
    os.environ.update({str(name): str(value) for name, value in environment.items()})
    for name in settings:
        if name not in _DEFAULTS and name not in _PROCESS_COUNTS:
            raise FileError(Path(path), lines.get(name, 1), f"{name!r} is not a setting.{_advice(str(name))}")
    return settings


def _as_flag(name: str, value: object) -> list[str]:
    if value is None or value == []:
        return []
    if name == "datasets" and not value:
        return []
    if value is False and name.endswith("_strategy"):  # YAML reads a bare `no` as a boolean.
        return [f"--{name}=no"]
    if isinstance(value, list) and name != "datasets":
        return [f"--{name}", *map(str, value)]
    if isinstance(value, dict | list | bool):
        return [f"--{name}={json.dumps(_with_numbers(value), default=str)}"]
    return [f"--{name}={value}"]


def _with_numbers(value: object) -> object:
    """Turn text such as 1e-6 into a number, at any depth."""
    if isinstance(value, dict):
        return {key: item if key in _TEXT_KEYS else _with_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_numbers(item) for item in value]
    if isinstance(value, str) and _EXPONENT.fullmatch(value):
        return float(value)
    return value
