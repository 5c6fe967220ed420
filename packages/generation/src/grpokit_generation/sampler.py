"""The public entry: checks the input and sends it to the engine or to `generate`."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from grpokit_generation.cache import default_budget
from grpokit_generation.completion import Completion
from grpokit_generation.config import SamplingConfig, checked_integer
from grpokit_generation.draws import Seed
from grpokit_generation.engine import Engine
from grpokit_generation.fallback import Batching, sample_with_generate
from grpokit_generation.model_state import sampling_mode
from grpokit_generation.outputs import OnGroup
from grpokit_generation.probe import proven_engine, safe_batching
from grpokit_generation.rows import MAX_ROWS
from grpokit_generation.support import Unsupported, reason_against_engine
from grpokit_generation.turns import Respond, Turns
from grpokit_models import cached_values_per_token, unwrap


class Sampler:
    """Samples groups of completions from a model's weights as they are at each call.

    Args:
        model: A transformers causal language model, or a PEFT model of one. Every call leaves it as it was.
        config: The sampling settings. The model's own `generation_config` is never used.
        autocast_dtype: `torch.bfloat16` or `torch.float16` to compute under autocast. `None` computes in the weights'
            types, whatever autocast the caller or accelerate has turned on.
        max_cache_bytes: A cap on the memory for keys and values. The default follows free memory. Also an attribute.
        max_rows: A cap on the completions decoded at once, which are never more than 512. Also an attribute.

    The attribute `on_step` may hold a function to call every few tokens, whose error ends the sampling.
    """

    def __init__(
        self,
        model: nn.Module,
        config: SamplingConfig,
        *,
        autocast_dtype: torch.dtype | None = None,
        max_cache_bytes: int | None = None,
        max_rows: int | None = None,
    ) -> None:
        if not isinstance(config, SamplingConfig):
            raise TypeError(f"config must be a SamplingConfig, got {type(config).__name__}.")
        if autocast_dtype not in (None, torch.bfloat16, torch.float16):
            raise ValueError(f"autocast_dtype must be torch.bfloat16, torch.float16 or None, got {autocast_dtype!r}.")
        self._model = model
        self._inner = _checked_model(model)
        self._config = config
        self._autocast_dtype = autocast_dtype
        self.max_cache_bytes = max_cache_bytes
        self.max_rows = max_rows
        self.on_step: Callable[[], object] | None = None
        self._checked_caps()
        self._engine: Engine | None = None
        self._fallback_reason: str | None = None
        self._batching: Batching | None = None
        self._placement: tuple[torch.device, torch.dtype, int] | None = None  # for which the path was chosen
        self._earlier_captures = 0
        with sampling_mode(model, self._inner.device, autocast_dtype):
            self._choose_path()

    @property
    def config(self) -> SamplingConfig:
        return self._config

    @property
    def fallback_reason(self) -> str | None:
        """Why `generate` is used in place of the engine, or `None` on the engine."""
        return self._fallback_reason

    @property
    def no_graphs_reason(self) -> str | None:
        """Why decoding runs without CUDA graphs, or `None` with them. A later call may lose them too."""
        return self._engine.no_graphs_reason if self._engine else "they are part of the engine"

    @property
    def captures(self) -> int:
        """How many CUDA graphs have been captured so far."""
        graphs = self._engine and self._engine.graphs
        return self._earlier_captures + (graphs.captures if graphs else 0)

    @property
    def cache_bytes_per_token(self) -> int:
        """The cache that one token takes. The engine stores a prompt once, and `generate` once a completion."""
        return cached_values_per_token(self._inner.config) * self._dtype.itemsize

    def sample(
        self,
        prompts: Sequence[Sequence[int]],
        num_generations: int,
        *,
        seeds: Sequence[int],
        respond: Respond | None = None,
        first_members: Sequence[int] | None = None,
        on_group: OnGroup | None = None,
    ) -> list[list[Completion]]:
        """`num_generations` completions for each prompt of token ids.

        A completion's randomness comes from its prompt's seed and its index in the group, and from nothing else.
        With `first_members`, each prompt's indices start there, so that a group can be sampled in parts.

        `respond` gets a dict from (prompt index, member index) to the completion so far, for rows that have just ended
        a turn. It returns a dict from such keys to token ids: those rows go on after these tokens, and the others end.

        `on_group` gets a prompt's index and its completions: as soon as they have ended on the engine, and at the end
        with `generate` or `respond`. Decoding waits for it, and it must not use the model.
        """
        group_size = checked_integer("num_generations", num_generations, 1)
        prompts = [_checked_prompt(index, prompt, self._inner) for index, prompt in enumerate(prompts)]
        if first_members is None:
            first_members = [0] * len(prompts)
        firsts = _one_each("first_members", first_members, len(prompts))
        keys = list(map(Seed, _one_each("seeds", seeds, len(prompts)), firsts))
        if not prompts:
            return []
        _check_positions(self._inner, max(map(len, prompts)), self._config.max_new_tokens)
        device, _, vocab_size = self._present_placement()
        turns = None if respond is None else Turns(respond, self._config, vocab_size, device)
        announced: dict[int, list[Completion]] = {}

        def announce(index: int, group: list[Completion]) -> None:
            _check_finite(group)
            if on_group is not None and announced.get(index) != group:
                announced[index] = group
                on_group(index, list(group))

        with sampling_mode(self._model, self._inner.device, self._autocast_dtype):
            if self._engine and self._engine.decoder.fuses_for_the_first_time():
                self._placement = None  # The probe has seen only the model's own modules.
            if self._placement != self._present_placement():
                self._choose_path()
            completions = self._sample(prompts, group_size, keys, turns, on_group and announce)
        groups = [completions[start : start + group_size] for start in range(0, len(completions), group_size)]
        for index, group in enumerate(groups):
            announce(index, group)
        return groups

    def _sample(
        self,
        prompts: Sequence[Sequence[int]],
        group_size: int,
        seeds: list[Seed],
        turns: Turns | None,
        on_group: OnGroup | None,
    ) -> list[Completion]:
        cache_slots, max_rows = self._limits(max(map(len, prompts)))
        if self._engine:
            self._engine.on_step = self.on_step
            try:
                return self._engine.sample(
                    prompts, group_size, seeds, turns, cache_slots=cache_slots, max_rows=max_rows, on_group=on_group
                )
            except Unsupported as error:
                if turns is not None and turns.completions():  # Starting over would repeat what the caller has done.
                    raise RuntimeError(
                        f"The engine stopped after a turn: {error}. Do not use the model in respond."
                    ) from error
                self._leave_engine(str(error))
        if self._batching is None:
            self._batching = safe_batching(self._model)
        with self._inner.register_forward_pre_hook(self._before_forward):
            return sample_with_generate(
                self._model,
                self._config,
                prompts,
                group_size,
                seeds,
                self._batching,
                turns,
                cache_slots=cache_slots,
                max_rows=max_rows,
            )

    def _before_forward(self, *_: object) -> None:
        if self.on_step:
            self.on_step()

    @property
    def _dtype(self) -> torch.dtype:
        weights = self._inner.dtype
        return weights if weights == torch.float64 else self._autocast_dtype or weights

    def _present_placement(self) -> tuple[torch.device, torch.dtype, int]:
        return self._inner.device, self._inner.dtype, self._inner.config.get_text_config().vocab_size

    def _choose_path(self) -> None:
        placement = self._present_placement()
        _, _, vocab_size = placement
        largest = max(self._config.stop_token_ids, default=0)
        if largest >= vocab_size:
            raise ValueError(f"stop_token_ids holds {largest}, but the model's token ids end at {vocab_size - 1}.")
        self._batching = None
        self._leave_engine(reason_against_engine(self._model, self._config))
        if self._fallback_reason is None:
            self._engine, self._fallback_reason = proven_engine(
                self._model, self._config, self._dtype, self._autocast_dtype
            )
        self._placement = placement

    def _leave_engine(self, reason: str | None) -> None:
        self._earlier_captures = self.captures
        self._engine, self._fallback_reason = None, reason

    def _checked_caps(self) -> tuple[int | None, int | None]:
        return (
            None if self.max_cache_bytes is None else checked_integer("max_cache_bytes", self.max_cache_bytes, 1),
            None if self.max_rows is None else checked_integer("max_rows", self.max_rows, 1),
        )

    def _limits(self, longest_prompt: int) -> tuple[int, int]:
        """The most tokens in the cache, and the most rows at once."""
        cap, max_rows = self._checked_caps()
        least = (longest_prompt + self._config.max_new_tokens) * self.cache_bytes_per_token
        if cap is None:
            cap = max(least, default_budget(self._inner.device))
        elif cap < least:
            raise ValueError(
                f"max_cache_bytes={cap} cannot hold a prompt of {longest_prompt} tokens with one completion of "
                f"{self._config.max_new_tokens}. Raise it to at least {least}, or lower max_new_tokens."
            )
        return cap // self.cache_bytes_per_token, min(max_rows or MAX_ROWS, MAX_ROWS)


def _checked_model(model: nn.Module) -> Any:
    """The transformers model itself. PEFT's wrapper hands `generate` on to it, and DDP's does not."""
    if isinstance(model, PreTrainedModel) or hasattr(model, "get_base_model"):
        inner = unwrap(model)
        if inner.can_generate() and not inner.config.is_encoder_decoder:
            return inner
    raise TypeError(
        f"model must be a transformers causal language model or a PEFT model of one, got {type(model).__name__}. "
        "Load it with AutoModelForCausalLM, and pass it without a DDP or compile wrapper."
    )


def _check_finite(group: Sequence[Completion]) -> None:
    if any(math.isnan(sum(completion.sampler_logprobs)) for completion in group):
        raise FloatingPointError(
            "The model gave NaN or infinite logits while sampling. Its weights have diverged, or float16 "
            "overflowed: lower the learning rate, or use bfloat16."
        )


def _checked_prompt(index: int, prompt: Any, model: Any) -> list[int]:
    try:
        tokens = [operator.index(token) for token in (prompt.tolist() if hasattr(prompt, "tolist") else prompt)]
    except TypeError:
        raise TypeError(
            f"prompts[{index}] must be a sequence of token ids, got {prompt!r:.60}. Tokenize each prompt first."
        ) from None
    if not tokens:
        raise ValueError(f"prompts[{index}] is empty. Give it at least one token, such as the BOS token.")
    vocab_size = model.config.get_text_config().vocab_size
    if min(tokens) < 0 or max(tokens) >= vocab_size:
        raise ValueError(
            f"prompts[{index}] holds token id {min(tokens) if min(tokens) < 0 else max(tokens)}, but the model's ids "
            f"run from 0 to {vocab_size - 1}. Use the model's own tokenizer."
        )
    return tokens


def _one_each(name: str, values: Any, prompts: int) -> list[int]:
    try:
        checked = [operator.index(value) for value in values]
    except TypeError:
        raise TypeError(f"{name} must be a sequence of integers, one a prompt, got {values!r:.60}.") from None
    if len(checked) != prompts:
        raise ValueError(f"There are {len(checked)} {name} for {prompts} prompts. Give one a prompt.")
    return checked


def _check_positions(model: Any, longest_prompt: int, max_new_tokens: int) -> None:
    """Reading past a table of learned positions would end the CUDA context with a device-side assertion."""
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if limit is None or longest_prompt + max_new_tokens <= limit:
        return
    for name, module in model.get_decoder().named_modules():  # A vision tower's positions do not count.
        if isinstance(module, nn.Embedding) and ("wpe" in name or "position" in name):
            raise ValueError(
                f"A prompt of {longest_prompt} tokens and max_new_tokens={max_new_tokens} exceed the model's {limit} "
                "learned positions. Shorten the prompt or lower max_new_tokens."
            )
