"""Load a reward model and its tokenizer, and refuse a checkpoint whose scores would be random."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

_HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "subfolder")
_HEADS = {"classifier", "score"}
_TRAINED_ONE = "Choose a model that was trained for sequence classification with one label."


def load_classifier(name: str, options: Mapping[str, Any]) -> Any:
    from transformers.utils import find_adapter_config_file

    with _loading(name):
        path = find_adapter_config_file(name, **_hub_options(options))
    if path is None:
        return _load_whole(name, options, needs_head=True)

    # transformers can load an adapter itself, but 5.17 then drops the adapter's score head.
    try:
        from peft import PeftModel
    except ImportError as error:
        raise ImportError(f"The reward model {name!r} is an adapter. Run `pip install peft`.") from error
    adapter = json.loads(Path(path).read_bytes())
    has_head = adapter.get("task_type") == "SEQ_CLS" or bool(_HEADS & set(adapter.get("modules_to_save") or ()))
    base_options = {**options, "revision": adapter.get("revision"), "subfolder": ""}
    base = _load_whole(adapter.get("base_model_name_or_path") or "", base_options, needs_head=not has_head)
    base.config.name_or_path = name
    return PeftModel.from_pretrained(base, name, **_hub_options(options))


def _load_whole(name: str, options: Mapping[str, Any], needs_head: bool) -> Any:
    from transformers import AutoConfig, AutoModelForSequenceClassification

    with _loading(name):
        config = AutoConfig.from_pretrained(name, **_file_options(options))
    # The config tells most wrong choices apart before any weights are fetched.
    kind = (config.architectures or [""])[0]
    if needs_head and kind.endswith(("ForCausalLM", "LMHeadModel", "ForMaskedLM")):
        raise ValueError(f"The reward model {name!r} is a {kind}, so its scores would be random. {_TRAINED_ONE}")
    if kind.endswith("ForSequenceClassification") and config.num_labels != 1:
        raise ValueError(
            f"The reward model {name!r} has {config.num_labels} labels. {_TRAINED_ONE} "
            "Or call this one inside a reward function that picks the label."
        )
    # Newer transformers would fetch kernels from the Hub for a model on a GPU, which fails offline.
    use_kernels = options.get("use_kernels")
    if use_kernels is None:
        use_kernels = options.get("kernel_config") is not None
    with _loading(name):
        model, report = AutoModelForSequenceClassification.from_pretrained(
            name, **{**options, "use_kernels": use_kernels, "num_labels": 1, "output_loading_info": True}
        )
    if missing := sorted(key for key in report["missing_keys"] if needs_head or key.partition(".")[0] not in _HEADS):
        raise ValueError(
            f"The reward model {name!r} has no weights for {', '.join(missing[:3])}, so its scores would be random. "
            f"{_TRAINED_ONE}"
        )
    return model


def load_tokenizer(name: str, given: Any, options: Mapping[str, Any]) -> Any:
    from transformers import AutoTokenizer, PreTrainedTokenizerBase

    if given is not None:
        if not isinstance(tokenizer := getattr(given, "tokenizer", given), PreTrainedTokenizerBase):
            raise TypeError(f"A reward model's tokenizer is a {type(given).__name__}. Pass one from AutoTokenizer.")
        return tokenizer
    fix = "Pass one with the model; GRPOTrainer takes it in reward_processing_classes."
    if not name:
        raise ValueError(f"The reward model was not loaded from a folder or the Hub, so it has no tokenizer. {fix}")
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, **_file_options(options))
    except (OSError, ValueError) as error:
        raise ValueError(f"Cannot load a tokenizer from {name!r}. {fix} Cause: {_first_line(error)}") from error
    if not set(tokenizer.get_vocab()) - set(tokenizer.all_special_tokens):
        raise ValueError(f"The reward model {name!r} has no tokenizer files. {fix}")
    return tokenizer


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise ValueError(
            f"Cannot load the reward model {name!r}. Give a folder or a Hub id; where a function belongs, pass the "
            f"function and not its name. Cause: {_first_line(error)}"
        ) from error


def _hub_options(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: options[name] for name in _HUB_OPTIONS if options.get(name) is not None}


def _file_options(options: Mapping[str, Any]) -> dict[str, Any]:
    return {**_hub_options(options), "trust_remote_code": options.get("trust_remote_code", False)}


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
