"""The sampling settings, shared by whoever samples and whoever scores."""

import copy
import difflib
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any

from transformers import GenerationConfig
from transformers.generation.configuration_utils import ALL_CACHE_IMPLEMENTATIONS

# GenerationConfig accepts "paged" but keeps it out of its own list.
_CACHE_IMPLEMENTATIONS = tuple(dict.fromkeys((*ALL_CACHE_IMPLEMENTATIONS, "paged")))

MAX_DRAFT = 3  # The most tokens that speculation guesses for a row in one pass.

_FIELD_OF_KEY = {
    "max_new_tokens": "max_new_tokens",
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "eos_token_id": "stop_token_ids",
    "stop_strings": "stop_strings",
    "cache_implementation": "cache_implementation",
}
# Prompts arrive as tokens and completions leave unpadded, so these cannot change a result.
_NO_EFFECT = ("pad_token_id", "bos_token_id")
_ALREADY_SO = {"do_sample": True, "use_cache": True, "num_beams": 1, "num_beam_groups": 1, "num_return_sequences": 1}
_REFUSED = {
    key: reason
    for keys, reason in {
        "do_sample": "completions are always sampled; set top_k=1 for greedy tokens",
        "use_cache": "decoding always uses a cache; choose one with cache_implementation",
        "num_return_sequences": "set num_generations instead",
        "max_length": "set max_new_tokens instead",
        "token_healing": "a prompt's tokens are never changed; remove it",
        "num_beams num_beam_groups diversity_penalty constraints force_words_ids penalty_alpha dola_layers "
        "guidance_scale": "completions must be independent samples from the model; remove it",
        "prompt_lookup_num_tokens assistant_early_exit use_mtp is_assistant speculation_type": (
            "transformers' speculation serves no batches, and the engine has its own (draft_tokens); remove it"
        ),
        "output_scores output_logits output_attentions output_hidden_states return_dict_in_generate": (
            "the sampler returns tokens and their log-probs only; remove it"
        ),
    }.items()
    for key in keys.split()
}


@dataclass(frozen=True, kw_only=True)
class SamplingConfig:
    """How completions are sampled. Names, meanings and the order of the filters are transformers'.

    Keys of `generation_kwargs` that name a field (`eos_token_id` names `stop_token_ids`) move into that field, so the
    fields always tell the truth. It is an error if the field holds another value than its default or the key's.
    """

    max_new_tokens: int
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float | None = None
    repetition_penalty: float = 1.0
    stop_token_ids: Sequence[int] = ()
    stop_strings: Sequence[str] = ()
    generation_kwargs: Mapping[str, Any] | None = field(default=None, hash=False)
    cache_implementation: str | None = None

    def __post_init__(self) -> None:
        defaults = {item.name: item.default for item in fields(self)}
        values = {name: _checked(name, getattr(self, name)) for name in _FIELD_OF_KEY.values()}
        folded, rest = _split_kwargs(self.generation_kwargs)
        for key, given in folded.items():
            name = _FIELD_OF_KEY[key]
            value = _checked(name, given)
            if values[name] not in (defaults[name], value):
                raise ValueError(
                    f"{name}={values[name]!r} conflicts with generation_kwargs[{key!r}]={given!r}. Set only one."
                )
            values[name] = value
        for name, value in {**values, "generation_kwargs": rest or None}.items():
            object.__setattr__(self, name, value)
        if rest:
            self.to_generation_config()  # transformers validates the keys that only it knows.

    def to_generation_config(self) -> GenerationConfig:
        """A new `GenerationConfig` with these settings.

        `generate` fills whatever is unset from the model's own `generation_config`. `Sampler` prevents that.
        """
        settings = {key: getattr(self, name) for key, name in _FIELD_OF_KEY.items()}
        settings["eos_token_id"] = list(self.stop_token_ids) or None
        settings["stop_strings"] = list(self.stop_strings) or None
        return GenerationConfig(**settings, **_ALREADY_SO, **copy.deepcopy(dict(self.generation_kwargs or {})))


def checked_integer(name: str, value: Any, minimum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}.")
    if int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}.")
    return int(value)


def _checked_number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, got {value!r}.")
    number = float(value)
    valid, expected = {
        "temperature": (0 < number < math.inf, "positive and finite (for greedy tokens, set top_k=1)"),
        "top_p": (0 < number <= 1, "above 0 and at most 1 (1 turns it off)"),
        "min_p": (0 <= number <= 1, "between 0 and 1 (None turns it off)"),
        "repetition_penalty": (0 < number < math.inf, "positive and finite (1 turns it off)"),
    }[name]
    if not valid:
        raise ValueError(f"{name} must be {expected}, got {value!r}.")
    return number


def _checked_strings(value: Any) -> tuple[str, ...]:
    strings = () if value is None else (value,) if isinstance(value, str) else value
    if not isinstance(strings, list | tuple | set) or not all(isinstance(string, str) for string in strings):
        raise TypeError(f"stop_strings must be a string or a list of strings, got {value!r}. In YAML, quote each.")
    if "" in strings:
        raise ValueError("stop_strings holds an empty string, which would end every completion at once. Remove it.")
    return tuple(sorted(set(strings)))


def _checked(name: str, value: Any) -> Any:
    """The field's value in its one normal form, so that equal settings compare equal."""
    if name == "max_new_tokens":
        return checked_integer(name, value, 1)
    if name == "top_k":
        return 0 if value is None else checked_integer("top_k (0 turns it off)", value, 0)
    if name == "stop_token_ids":
        tokens = () if value is None else value if isinstance(value, Iterable) else (value,)
        return tuple(sorted({checked_integer("Each of stop_token_ids", token, 0) for token in tokens}))
    if name == "stop_strings":
        return _checked_strings(value)
    if name == "cache_implementation":
        if value is not None and value not in _CACHE_IMPLEMENTATIONS:
            raise ValueError(
                f"cache_implementation={value!r} is unknown. Use None or one of: {', '.join(_CACHE_IMPLEMENTATIONS)}."
            )
        return value
    return None if name == "min_p" and value is None else _checked_number(name, value)


def _split_kwargs(kwargs: Mapping[str, Any] | None) -> tuple[dict[str, Any], dict[str, Any]]:
    """The keys that name a field, and those that only `generate` can honour."""
    if kwargs is None:
        return {}, {}
    if not isinstance(kwargs, Mapping):
        raise TypeError(f"generation_kwargs must be a dict or None, got {kwargs!r}.")
    known = [key for key in vars(GenerationConfig()) if not key.startswith("_") and key != "transformers_version"]
    folded, rest = {}, {}
    for key, value in kwargs.items():
        if key not in known:
            close = difflib.get_close_matches(str(key), known, n=1)
            fix = f"Did you mean {close[0]!r}?" if close else "Its keys are those of transformers.GenerationConfig."
            raise ValueError(f"generation_kwargs has the unknown key {key!r}. {fix}")
        if value is None or key in _NO_EFFECT or (key in _REFUSED and value == _ALREADY_SO.get(key, False)):
            continue
        if key in _REFUSED:
            raise ValueError(f"generation_kwargs[{key!r}]={value!r} is not supported: {_REFUSED[key]}.")
        if key in _FIELD_OF_KEY:
            folded[key] = value
        else:
            rest[key] = copy.deepcopy(value)
    return folded, rest
