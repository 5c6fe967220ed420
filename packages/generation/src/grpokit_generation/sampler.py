"""The public entry: checks the input and sends it to the engine or to `generate`."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from grpokit_generation.arguments import (
    check_positions,
    checked_images,
    checked_limits,
    checked_model,
    checked_prompt,
    one_each,
)
from grpokit_generation.cache import GIB, default_budget, free_bytes
from grpokit_generation.completion import Completion, Transcript
from grpokit_generation.config import SamplingConfig, checked_integer
from grpokit_generation.draws import row_key
from grpokit_generation.engine import Engine
from grpokit_generation.fallback import Batching, sample_with_generate
from grpokit_generation.model_state import sampling_mode
from grpokit_generation.pages import PAGE
from grpokit_generation.probe import proven_engine, reason_against_images, safe_batching
from grpokit_generation.requests import RolloutStats, roll_out
from grpokit_generation.rows import MAX_ROWS
from grpokit_generation.speculation import DraftPolicy, step_cost
from grpokit_generation.stops import Stops
from grpokit_generation.support import Unsupported, reason_against_engine
from grpokit_generation.turns import Callbacks, OnGroup, OnTurn, Respond, Turns
from grpokit_models import MultiTokenHead, Placed, cached_values_per_token


class Sampler:
    """Samples groups of completions from a model's weights as they are at each call.

    Args:
        model: A transformers causal language model, or a PEFT model of one. Every call leaves it as it was.
        config: The sampling settings. The model's own `generation_config` is never used.
        tokenizer: The model's own, which only `stop_strings` need.
        autocast_dtype: `torch.bfloat16` or `torch.float16` to compute under autocast. `None` computes in the weights'
            types, whatever autocast the caller or accelerate has turned on.
        max_cache_bytes: A cap on the memory for keys and values. The default follows free memory. Also an attribute.
        max_rows: A cap on the completions decoded at once, which are never more than 512. Also an attribute.
        draft_tokens: Tokens that the engine guesses for a row in each pass, from 0 to 3. They change no token.
            `None` guesses only while that pays. Also an attribute.
        record_routes: Whether the completions of a mixture of experts hold the experts that each token was sent to.
        multi_token_head: The checkpoint's own, which then makes the drafts. It is moved to the model's device.

    The attribute `on_step` may hold a function to call every few tokens, whose error ends the sampling. `stats`
    describes the last call.
    """

    def __init__(
        self,
        model: nn.Module,
        config: SamplingConfig,
        *,
        tokenizer: Any = None,
        autocast_dtype: torch.dtype | None = None,
        max_cache_bytes: int | None = None,
        max_rows: int | None = None,
        draft_tokens: int | None = None,
        record_routes: bool = False,
        multi_token_head: MultiTokenHead | None = None,
    ) -> None:
        if not isinstance(config, SamplingConfig):
            raise TypeError(f"config must be a SamplingConfig, got {type(config).__name__}.")
        if autocast_dtype not in (None, torch.bfloat16, torch.float16):
            raise ValueError(f"autocast_dtype must be torch.bfloat16, torch.float16 or None, got {autocast_dtype!r}.")
        self._model = model
        self._inner = checked_model(model)
        self._config = config
        self._stops = Stops(config, tokenizer)
        self._autocast_dtype = autocast_dtype
        self._record_routes = record_routes
        self._head = multi_token_head
        self.max_cache_bytes = max_cache_bytes
        self.max_rows = max_rows
        self.draft_tokens = draft_tokens
        self.on_step: Callable[[], object] | None = None
        self.stats = RolloutStats()
        checked_limits(max_cache_bytes, max_rows, draft_tokens)
        self._engine: Engine | None = None
        self._fallback_reason: str | None = None
        self._batching: Batching | None = None
        self._placement: tuple[torch.device, torch.dtype, int] | None = None  # for which the path was chosen
        self._earlier_captures = 0
        self._has_seen_images = False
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
    def no_routes_reason(self) -> str | None:
        """Why completions have no `routes`, or `None` if they have."""
        if not self._record_routes:
            return "record_routes is off"
        return self._engine.no_routes_reason if self._engine else "only the rollout engine records routes"

    @property
    def drafts_with_head(self) -> bool:
        """Whether a multi-token head was given, and has passed the engine's probe."""
        return bool(self._engine and self._engine.head_drafts)

    @property
    def captures(self) -> int:
        """How many CUDA graphs have been captured so far."""
        graphs = self._engine and self._engine.graphs
        return self._earlier_captures + (graphs.captures if graphs else 0)

    @property
    def cache_bytes_per_token(self) -> int:
        """The cache that one token takes. The engine stores a prompt once, and `generate` once a completion."""
        return cached_values_per_token(self._inner.config) * self._dtype.itemsize

    def cache_bytes_for(self, prompt_tokens: int) -> int:
        """The least cache for such a prompt with one longest completion. The engine's sliding layers keep less."""
        tokens = prompt_tokens + self._config.max_new_tokens
        if self._engine is None:
            return tokens * self.cache_bytes_per_token
        least, extra = 0, self._engine.extra_tokens
        for pool in self._engine.cache.pools:
            pages = pool.shape.row_pages(prompt_tokens - 1, self._config.max_new_tokens + extra)
            least += min(tokens, PAGE * pages) * pool.shape.token_bytes + pages * pool.shape.state_bytes
        return least

    def sample(
        self,
        prompts: Sequence[Sequence[int]],
        num_generations: int,
        *,
        seeds: Sequence[int],
        respond: Respond | None = None,
        on_turn: OnTurn | None = None,
        first_members: Sequence[int] | None = None,
        on_group: OnGroup | None = None,
        images: Sequence[Placed] | None = None,
    ) -> list[list[Completion]]:
        """`num_generations` completions for each prompt of token ids.

        A completion's randomness comes from its prompt's seed and its index in the group, and from nothing else.
        With `first_members`, each prompt's indices start there, so that a group can be sampled in parts.

        `respond` gets a dict from (prompt index, member index) to the completion so far, for rows that have just ended
        a turn. It returns a dict from such keys to token ids: those rows go on after these tokens, and the others end.

        `on_turn` gets one such key and completion as soon as that turn has ended. It returns a `Future` of the token
        ids, or of None to end the row. Other rows decode meanwhile.

        `on_group` gets a prompt's index and its completions, as soon as they have ended. Decoding waits for all three
        functions, and none may use the model.

        `images` holds for each prompt its `grpokit_models.Images`, each in a pair after the index of its first token.
        """
        group_size = checked_integer("num_generations", num_generations, 1)
        prompts = [checked_prompt(index, prompt, self._inner) for index, prompt in enumerate(prompts)]
        firsts = [0] * len(prompts) if first_members is None else one_each("first_members", first_members, len(prompts))
        seeds = one_each("seeds", seeds, len(prompts))
        images = checked_images(images, prompts, self._inner)
        if respond and on_turn:
            raise ValueError("respond and on_turn would both answer each turn. Pass only one.")
        if not prompts:
            return []
        check_positions(self._inner, max(map(len, prompts)), self._config.max_new_tokens)
        keys = [
            [row_key(seed, first + i) for i in range(group_size)] for seed, first in zip(seeds, firsts, strict=True)
        ]
        announce = on_group and _once_each(on_group)
        callbacks = Callbacks(respond=respond, on_turn=on_turn, on_group=announce, on_step=self.on_step)
        with sampling_mode(self._model, self._inner.device, self._autocast_dtype):
            if self._engine and self._engine.decoder.fuses_for_the_first_time():
                self._placement = None  # The probe has seen only the model's own modules.
            if self._placement != self._present_placement():
                self._choose_path()
            self._probe_images(prompts, images)
            self.stats = RolloutStats()
            if self._engine:
                turns = self._turns(prompts, images, keys, callbacks)
                if self._sample_on(self._engine, turns):
                    return turns.completions()
            turns = self._turns(prompts, images, keys, callbacks)
            self._sample_with_generate(turns)
            return turns.completions()

    def _probe_images(self, prompts: list[list[int]], images: list[Placed]) -> None:
        """With the first that come, since no probe can make up a model's image inputs."""
        if self._engine and any(images) and not self._has_seen_images:
            shortest = min(
                (pair for pair in zip(prompts, images, strict=True) if pair[1]), key=lambda pair: len(pair[0])
            )
            if reason := reason_against_images(self._engine, self._model, *shortest):
                warnings.warn(f"Sampling goes on with transformers' generate, which is slower: {reason}", stacklevel=3)
                self._leave_engine(reason)
            self._has_seen_images = True

    def _turns(
        self, prompts: Sequence[Sequence[int]], images: list[Placed], keys: list[list[int]], callbacks: Callbacks
    ) -> Turns:
        groups = [
            [Transcript(prompt, key, self._config.max_new_tokens, self._stops, placed) for key in members]
            for prompt, placed, members in zip(prompts, images, keys, strict=True)
        ]
        device, _, vocab_size = self._present_placement()
        return Turns(groups, callbacks, vocab_size, device)

    def _sample_on(self, engine: Engine, turns: Turns) -> bool:
        """Returns False if the engine has given up."""
        longest, budget, max_rows = self._limits(turns)
        policy = DraftPolicy(self.draft_tokens, step_cost(engine))
        try:
            with engine.rollout(longest, self._config.max_new_tokens, max_rows, budget) as scheduler:
                engine.prepare(max_rows, beside_threads=turns.may_start_threads)
                self.stats = roll_out(engine, scheduler, policy, turns)
        except Unsupported as error:
            if turns.has_asked:  # Starting over would repeat what the caller has done.
                raise RuntimeError(
                    f"The engine stopped after a turn: {error}. Do not use the model in respond or on_turn."
                ) from error
            self._leave_engine(str(error))
        return self._engine is not None

    def _sample_with_generate(self, turns: Turns) -> None:
        _, budget, max_rows = self._limits(turns)
        if self._batching is None:
            self._batching = safe_batching(self._model)
        slots = budget // self.cache_bytes_per_token
        with self._inner.register_forward_pre_hook(lambda *_: turns.tick()):
            sample_with_generate(self._model, self._config, turns, self._batching, cache_slots=slots, max_rows=max_rows)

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
        self._batching, self._has_seen_images = None, False
        self._leave_engine(reason_against_engine(self._model, self._config))
        if self._fallback_reason is None:
            self._engine, self._fallback_reason = proven_engine(
                self._model, self._config, self._dtype, self._autocast_dtype, self._record_routes, self._head
            )
        self._placement = placement

    def _leave_engine(self, reason: str | None) -> None:
        self._earlier_captures = self.captures
        self._engine, self._fallback_reason = None, reason

    def _limits(self, turns: Turns) -> tuple[int, int, int]:
        """The longest prompt, the most bytes in the cache, and the most rows at once."""
        cap, max_rows = checked_limits(self.max_cache_bytes, self.max_rows, self.draft_tokens)
        longest = max(len(group[0].prompt) for group in turns.groups)
        least = self.cache_bytes_for(longest)
        row = f"a prompt of {longest} tokens with one completion of {self._config.max_new_tokens}"
        free = free_bytes(self._inner.device)
        if free is not None and least > free:
            raise ValueError(
                f"The cache for {row} takes {least / GIB:.3g} GiB, and {free / GIB:.3g} GiB of the GPU's memory are "
                "free. Shorten the prompt or the completions, or use a smaller model."
            )
        if cap is None:
            cap = max(least, default_budget(free))
        elif cap < least:
            raise ValueError(
                f"max_cache_bytes={cap} cannot hold {row}. Raise it to at least {least}, or lower max_new_tokens."
            )
        return longest, cap, min(max_rows or MAX_ROWS, MAX_ROWS, sum(map(len, turns.groups)))


def _once_each(on_group: OnGroup) -> OnGroup:
    """If `generate` takes over from the engine, it samples again the groups that have been announced."""
    announced: dict[int, list[Completion]] = {}

    def announce(index: int, group: list[Completion]) -> None:
        if announced.get(index) != group:
            announced[index] = group
            on_group(index, list(group))

    return announce
