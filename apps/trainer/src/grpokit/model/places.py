"""Find a model's files from its name: its config, its processor, and the base under an adapter."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from peft import PeftConfig
from transformers import AutoConfig, PretrainedConfig
from transformers.utils import cached_file

from grpokit.config import GRPOConfig, settings
from grpokit.model import adapters, multimodal

# A transformers causal language model, or a PEFT model around one. The two share no useful base class.
Model = Any

HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "subfolder")


@dataclass(frozen=True)
class Place:
    """A folder or a Hub repository."""

    name: str
    options: dict[str, Any]  # those of HUB_OPTIONS that are set
    trust_remote_code: bool

    def file(self, name: str) -> Path | None:
        with suppress(OSError, ValueError):  # `load_config` explains a wrong name.
            return Path(str(cached_file(self.name, name, **self.options))) if self.name else None
        return None

    @property
    def loading_options(self) -> dict[str, Any]:
        return {**self.options, "trust_remote_code": self.trust_remote_code}


def place_of(model: Model | str, args: GRPOConfig) -> Place:
    given = settings.mapping(args.model_init_kwargs)
    return Place(
        name=model if isinstance(model, str) else model.config.name_or_path,
        options={name: given[name] for name in HUB_OPTIONS if given.get(name) is not None},
        trust_remote_code=given.get("trust_remote_code", args.trust_remote_code),
    )


def is_adapter(model: Model | str, args: GRPOConfig) -> bool:
    if isinstance(model, str):
        return place_of(model, args).file("adapter_config.json") is not None
    return adapters.has_adapter(model)


def base_place(model: Model | str, args: GRPOConfig) -> Place:
    """Where the weights under any adapter are stored."""
    place = place_of(model, args)
    if not isinstance(model, str) or Path(model, "config.json").is_file() or not is_adapter(model, args):
        return place
    adapter = PeftConfig.from_pretrained(model, **place.options)
    name = str(adapter.base_model_name_or_path)
    if (own := Path(name).name).startswith(adapters.BASE_FOLDER):  # It moves with its run.
        folder = Path(model).resolve()
        name = str(next(filter(Path.is_dir, (folder / own, folder.parent / own)), name))
    options = {key: value for key, value in place.options.items() if key not in ("revision", "subfolder")}
    if adapter.revision:
        options["revision"] = adapter.revision
    return Place(name, options, place.trust_remote_code)


def load_config(model: Model | str, args: GRPOConfig) -> PretrainedConfig:
    """The model's config. A wrong name fails here, after one small file and before any weights are fetched."""
    if not isinstance(model, str):
        return model.config
    base = base_place(model, args)
    try:
        config = AutoConfig.from_pretrained(base.name, **base.loading_options)
    except (OSError, ValueError) as error:
        subject = f"the model {model!r}" if base.name == model else f"{base.name!r}, the base of the adapter {model!r}"
        raise ValueError(
            f"Cannot load {subject}. Give a folder that holds config.json, or a Hub id such as "
            f"'HuggingFaceTB/SmolLM2-135M-Instruct' (`hf auth login` opens private ones). Cause: {first_line(error)}"
        ) from error
    if config.is_encoder_decoder or multimodal.auto_class(config) is None:
        raise ValueError(f"{model!r} is a {config.model_type} model. Choose a causal (decoder-only) language model.")
    return config


def processor_files(model: Model | str, args: GRPOConfig) -> dict[str, bytes]:
    """They are copied as they are: building a processor would need torchvision."""
    if not multimodal.is_multimodal(load_config(model, args)):
        return {}
    base = base_place(model, args)
    return {name: path.read_bytes() for name in multimodal.PROCESSOR_FILES if (path := base.file(name))}


def first_line(error: Exception) -> str:
    advice = " If you trust that code, set trust_remote_code." if "trust_remote_code=True" in str(error) else ""
    return str(error).strip().partition("\n")[0] + advice
