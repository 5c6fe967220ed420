"""The benchmark workloads, as `workloads.json` defines them.

Weights are random, so nothing is downloaded. Prompts are uniform random token ids. Completions are ragged because the
last `vocab_size // mean_completion` token ids all end a sequence.
"""

import argparse
import copy
import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

SHAPE_FIELDS = ("prompts", "generations", "prompt_tokens", "max_completion", "mean_completion")


@dataclass(frozen=True)
class ToolUse:
    """Every turn but the last calls a tool, which sleeps for a lognormal time."""

    turns: int
    result_tokens: int
    median_seconds: float
    sigma: float


@dataclass(frozen=True)
class StepWorkload:
    """One optimizer step: a rollout and its update."""

    model: str
    prompts: int
    generations: int
    prompt_tokens: int  # of text
    max_completion: int
    mean_completion: int  # with tools, of one turn
    layers: int | None = None  # keep only the model's first layers
    image_pixels: tuple[int, int] | None = None  # one image a prompt
    tools: ToolUse | None = None

    @property
    def vocab_size(self) -> int:
        return _text_settings(MODELS[self.model])["vocab_size"]

    @property
    def stop_token_ids(self) -> range:
        return range(self.vocab_size - self.vocab_size // self.mean_completion, self.vocab_size)

    def __str__(self) -> str:
        model = f"{self.model} cut to {self.layers} layers" if self.layers else self.model
        return (
            f"{model}, {self.prompts} prompts of {self.prompt_tokens} tokens x {self.generations}, "
            f"a stop every {self.mean_completion} tokens, at most {self.max_completion}"
        )


@dataclass(frozen=True)
class LossWorkload:
    """The head and the loss, forward and backward."""

    sequences: int
    length: int
    hidden_size: int
    vocab_size: int


def _step(entry: dict[str, Any]) -> StepWorkload:
    fields = dict(entry)
    if "image_pixels" in fields:
        fields["image_pixels"] = tuple(fields["image_pixels"])
    if "turns" in fields:
        wait = fields.pop("tool_seconds")
        turns, result_tokens = fields.pop("turns"), fields.pop("result_tokens")
        fields["tools"] = ToolUse(turns, result_tokens, wait["lognormal_median"], wait["sigma"])
        fields["mean_completion"] = fields.pop("mean_turn")
    return StepWorkload(**fields)


_FILE = json.loads(Path(__file__).with_suffix(".json").read_text())
MODELS: dict[str, dict[str, Any]] = _FILE["models"]
STEPS = {name: _step(entry) for name, entry in _FILE["steps"].items()}
LOSSES = {name: LossWorkload(**entry) for name, entry in _FILE["losses"].items()}


def _text_settings(settings: dict[str, Any]) -> dict[str, Any]:
    return settings.get("text_config", settings)


def model_config(name: str, layers: int | None = None) -> PreTrainedConfig:
    settings = copy.deepcopy(MODELS[name])
    text = _text_settings(settings)
    if layers:
        dropped = text["num_hidden_layers"] - layers
        if dropped < 0:
            raise SystemExit(f"--layers is {layers}, but {name} has only {text['num_hidden_layers']}.")
        text["num_hidden_layers"] = layers
        if "layer_types" in text:
            text["layer_types"] = text["layer_types"][:layers]
        if "num_kv_shared_layers" in text:
            text["num_kv_shared_layers"] = max(0, text["num_kv_shared_layers"] - dropped)
    return AutoConfig.for_model(**settings)


def build_model(
    name: str, dtype: torch.dtype, device: torch.device | str, layers: int | None = None
) -> PreTrainedModel:
    """The named architecture with its own seeded initialisation, built on the device."""
    auto_class: Any = AutoModelForCausalLM
    if "vision_config" in MODELS[name]:
        from transformers import AutoModelForImageTextToText

        auto_class = AutoModelForImageTextToText
    torch.manual_seed(0)
    with torch.device(device):
        return auto_class.from_config(model_config(name, layers), dtype=dtype)


def placement() -> tuple[torch.dtype, str]:
    if torch.cuda.is_available():
        return torch.bfloat16, "cuda"
    return torch.float32, "cpu"


def random_prompts(count: int, tokens: int, vocab_size: int) -> list[list[int]]:
    return torch.randint(vocab_size, (count, tokens), generator=torch.Generator().manual_seed(0)).tolist()


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def add_shape_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("in place of the workload's own")
    group.add_argument("--model", choices=MODELS)
    group.add_argument("--layers", type=positive, help="keep only the model's first layers")
    group.add_argument("--image-pixels", type=positive, nargs=2, help="width and height")
    for name in SHAPE_FIELDS:
        group.add_argument("--" + name.replace("_", "-"), type=positive)


def reshaped(workload: StepWorkload, options: argparse.Namespace) -> StepWorkload:
    """The workload with what `add_shape_arguments` has parsed."""
    given = {name: getattr(options, name) for name in ("model", "layers", "image_pixels", *SHAPE_FIELDS)}
    workload = replace(workload, **{name: value for name, value in given.items() if value is not None})
    if not 2 <= workload.mean_completion <= workload.vocab_size:
        raise SystemExit(
            f"--mean-completion is {workload.mean_completion}. Give it 2 to {workload.vocab_size}, "
            "so that some token ids stop a completion and others do not."
        )
    model_config(workload.model, workload.layers)  # Too many layers are reported before any work begins.
    return workload
