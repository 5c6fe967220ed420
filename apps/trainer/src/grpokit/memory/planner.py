"""Fit each step into memory: tokens per forward pass, layers to checkpoint or offload, and the rollout's cache.

No choice made here changes a completion or a gradient.
"""

import copy
import gc
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import groupby

import psutil
import torch
from tqdm.auto import tqdm

from grpokit.config import GRPOConfig, settings
from grpokit.distributed.launch import ON_ANY_RANK
from grpokit.memory import allocator
from grpokit.memory.attempts import Attempt
from grpokit.memory.footprint import Footprint, lasting_bytes, transient_bytes
from grpokit.memory.trust import Trust
from grpokit.model.multimodal import layers_of
from grpokit.model.places import Model
from grpokit.model.walking import clear_gradients
from grpokit.records import Row
from grpokit_checkpointing import enable_checkpointing
from grpokit_generation import Sampler

logger = logging.getLogger("grpokit")

GIB = 2**30
_AMPLE_TOKENS = 16384  # A larger pass is no faster.
_AMPLE_CPU_TOKENS = 4096
USABLE = 0.9  # of the free memory; the rest goes to fragmentation and short-lived tensors
# Gradients are made between activations, and pin the pages that they share with them, however little memory is free.
_PINNED = 0.3  # of the gradients' size
_MOST_PINNED = GIB
_TIGHT = 0.5  # of the memory, in weights, gradients and optimizer state
_CPU_SHARE = 0.6  # of the machine's memory
_RUNS_AGAIN = "The %s ran out of memory, and runs again with a smaller plan and the same result."


@dataclass(frozen=True, slots=True)
class Plan:
    token_budget: int
    checkpointed_layers: int
    offloaded: bool = False  # whether the checkpointed layers' inputs wait on the host


def choose_plan(
    footprint: Footprint, room: float, longest_row: int, total: int, ample: int, args: GRPOConfig, host_room: float = 0
) -> Plan:
    """Checkpoint as few layers as leave room for an efficient pass, then fill the room with tokens.

    The host holds layers' inputs only for a row that would not fit otherwise.
    """
    wanted = max(longest_row, min(total, args.token_budget or min(footprint.efficient_tokens, ample)))
    layers = settings.checkpointed_layers(args, footprint.layers)
    if layers is None:
        fitting = (n for n in range(footprint.layers) if footprint.tokens_within(room, n) >= wanted)
        layers = next(fitting, footprint.layers)
    tokens = footprint.tokens_within(room, layers)
    token_budget = args.token_budget or max(longest_row, min(ample, tokens))
    on_host = max(token_budget, longest_row) * layers * footprint.layer_input_per_token
    may_offload = "offload" not in settings.mapping(args.activation_checkpointing_kwargs)
    return Plan(token_budget, layers, may_offload and tokens < longest_row and 0 < on_host <= host_room)


def has_hard_limit(device: torch.device, args: GRPOConfig) -> bool:
    return device.type == "cuda" or args.max_memory_gib is not None  # A CPU may have swap.


def capacity_of(device: torch.device, args: GRPOConfig) -> float:
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        allowed = total * torch.cuda.get_per_process_memory_fraction(device)
        capacity = min(free + torch.cuda.memory_reserved(device), allowed)
    else:
        capacity = _host_capacity()
    return min(capacity, (args.max_memory_gib or float("inf")) * GIB)


def _host_capacity() -> float:
    """Not what happens to be free: that would make the rounding, and so a resumed run, depend on other programs."""
    return _CPU_SHARE * psutil.virtual_memory().total / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _sequence_lengths(rows: Sequence[Row]) -> tuple[int, ...]:
    """Of the prompts and completions as a pack feeds them. Padded rows are longer, so no more of them fit a pass."""
    prompts = [len(ids) for (ids, _), _ in groupby(row.prompt for row in rows)]
    completions = [max(len(row.completion.token_ids) - 1, 0) for row in rows]
    return tuple(sorted(prompts + completions))


class Planner:
    def __init__(
        self,
        model: Model,
        sampler: Sampler,
        footprint: Footprint,
        args: GRPOConfig,
        rows_per_pass: int | None,
        shards: int | None,
        foreign_rollouts: bool,
    ) -> None:
        """With `rows_per_pass`, every pass holds that many rows, whatever the memory. `shards` is None without FSDP."""
        self._model = model
        self._sampler = sampler
        self._footprint = footprint
        self._args = args
        self._rows_per_pass = rows_per_pass
        self._foreign_rollouts = foreign_rollouts
        self._on_gpu = model.device.type == "cuda"
        self._sharded = shards is not None
        self._lasting = lasting_bytes(model, args, shards, model.device)
        self._transient = transient_bytes(model, shards)
        self._trust = {"rollout": Trust(), "update": Trust()}
        self.announced = False
        self._host_room = _host_capacity() / 2 if self._on_gpu else 0
        self._checkpointed: tuple[int, bool] | None = None
        self._checkpoint(settings.checkpointed_layers(args, footprint.layers) or 0)

    def sampling_with(self, sampler: Sampler, args: GRPOConfig) -> "Planner":
        """A planner of another sampler's rollouts."""
        other = copy.copy(self)
        other._sampler = sampler
        other._args = args
        return other

    def describe(self, rows: Sequence[Row]) -> str:
        """The plan for a step of these rows, in words."""
        return (
            f"of {self._capacity() / GIB:.1f} GiB, {self._lasting / GIB:.2f} go to weights and optimizer state; "
            f"{self._words(self._plan(rows))}"
        )

    def check_fit(self) -> None:
        """Refuse a job in which even one longest completion, with every layer checkpointed, cannot fit."""
        if not has_hard_limit(self._model.device, self._args):
            return
        footprint = self._footprint
        capacity = self._capacity()
        fixed = self._lasting + self._transient
        need = fixed + self._args.max_completion_length * footprint.least_per_token()
        if need > capacity:
            fits = int((capacity - fixed) // footprint.per_token(footprint.layers))
            if fits > 0:
                verdict = f"Rows of up to {fits} tokens would fit: lower max_completion_length, or use"
            else:
                verdict = "Weights, gradients and optimizer state alone exceed that: use"
            raise ValueError(
                f"This job needs at least {need / GIB:.3g} GiB, and {capacity / GIB:.3g} GiB are available. "
                f"{verdict} LoRA, bfloat16 weights, master_weights=False, fsdp on more GPUs or a smaller model."
            )

    @contextmanager
    def capped(self) -> Iterator[None]:
        """Hold torch's allocator to `max_memory_gib`, and keep it from fragmenting.

        A `rollout_func` may share tensors with other processes, which not every system allows in expandable segments.
        """
        cap = self._args.max_memory_gib
        tight = self._lasting + self._footprint.gradients > _TIGHT * self._capacity()
        expands = self._on_gpu and (tight or not self._foreign_rollouts)
        with ExitStack() as stack:
            if self._on_gpu and cap is not None:
                limit = cap * GIB
                if expands:
                    limit -= allocator.OVERSHOOT
                stack.enter_context(allocator.held_to(limit, self._model.device))
            if expands:
                stack.enter_context(allocator.expandable_segments())
            yield

    def rollout_attempts(self, longest_prompt: int) -> Iterator[Attempt]:
        """Each attempt gives the sampler a smaller cache than the last."""
        least = self._sampler.cache_bytes_for(longest_prompt)
        while True:
            size = self._cache_bytes(least)
            self._sampler.max_cache_bytes = size
            attempt = Attempt()
            yield attempt
            if attempt.failure is None:
                return
            for _ in self._backing_off("rollout", attempt.failure):
                if self._cache_bytes(least) != size:
                    break
            logger.warning(_RUNS_AGAIN, "rollout", extra=ON_ANY_RANK)

    def update_attempts(self, rows: Sequence[Row]) -> Iterator[Attempt]:
        """Each attempt starts from no gradients, with fewer tokens a pass or more layers checkpointed than the last."""
        while True:
            plan = self._plan(rows)
            self._checkpoint(plan.checkpointed_layers, plan.offloaded)
            if torch.is_grad_enabled():
                self._announce(plan)
                clear_gradients(self._model)
            budget = 1 if self._rows_per_pass else plan.token_budget
            # Sharded passes run in lockstep with the other ranks', so one rank cannot start again.
            attempt = Attempt(budget, is_last=self._sharded)
            yield attempt
            if attempt.failure is None:
                return
            for _ in self._backing_off("update", attempt.failure):
                if self._plan(rows) != plan:
                    break
            logger.warning(_RUNS_AGAIN, "update", extra=ON_ANY_RANK)

    def after_step(self) -> None:
        self._trust.update({stage: trust.after_step() for stage, trust in self._trust.items()})

    def _cache_bytes(self, least: int) -> int:
        if asked := self._args.max_cache_gib:
            return max(least, int(asked * GIB))
        return max(least, int(0.8 * self._room("rollout")))

    def _plan(self, rows: Sequence[Row]) -> Plan:
        lengths = [len(row.prompt_ids) + len(row.completion.token_ids) for row in rows]
        least = max(lengths) * (self._rows_per_pass or 1)
        ample = _AMPLE_TOKENS if self._on_gpu else _AMPLE_CPU_TOKENS
        footprint = self._footprint
        if footprint.tokens_per_sequence:
            footprint = replace(footprint, sequences=_sequence_lengths(rows))
        return choose_plan(footprint, self._room("update"), least, sum(lengths), ample, self._args, self._host_room)

    def _backing_off(self, stage: str, cause: str) -> Iterator[None]:
        """Plan for less memory at each turn, until the caller finds its plan changed. Raises if it never does."""
        clear_gradients(self._model)
        gc.collect()
        torch.cuda.empty_cache()
        self.announced = False
        trust = self._trust[stage]
        for lower in trust.after_error():
            self._trust[stage] = lower
            yield
        self._trust[stage] = trust
        raise torch.OutOfMemoryError(
            f"The {stage} ran out of memory on its smallest plan. Unset token_budget, checkpointed_layers and "
            f"max_cache_gib and leave checkpointing on, shorten the rows, or use LoRA. {cause}"
        )

    def _capacity(self) -> float:
        return capacity_of(self._model.device, self._args)

    def _room(self, stage: str) -> float:
        used = torch.cuda.memory_allocated(self._model.device) if self._on_gpu else self._lasting
        if stage == "update" and torch.is_grad_enabled():
            used = max(used, self._lasting)  # The plan that is announced must still hold once the optimizer has state.
        free = max(0, self._capacity() - used)
        usable = USABLE * free
        if stage == "rollout":
            return self._trust[stage].share * usable
        if self._on_gpu and torch.is_grad_enabled():
            usable = max(0, min(usable, free - min(_MOST_PINNED, _PINNED * self._footprint.gradients)))
        # No plan can shrink this part, and backing off from it too would leave a tight job no tokens at all.
        fixed = min(usable, self._footprint.gradients + self._footprint.head_fixed)
        return fixed + self._trust[stage].share * (usable - fixed)

    def _checkpoint(self, layers: int, offload: bool = False) -> None:
        if (layers, offload) != self._checkpointed:
            options = settings.mapping(self._args.activation_checkpointing_kwargs)
            if offload:  # Over passes of many lengths, pinned memory would grow to four times what one needs.
                options = {"offload": True, "pin_memory": False} | options
            every = options.pop("every_n_layers", 1)
            text, towers = layers_of(self._model)
            # A tower's activations are in no plan, and take the room that the text layers' have left by then.
            chosen = text[: layers * every : every] + (towers if 4 * layers > len(text) else [])
            enable_checkpointing(self._model, layers=chosen, **options)
            self._checkpointed = layers, offload

    def _announce(self, plan: Plan) -> None:
        if not self.announced and self._args.process_index == 0:
            self.announced = True
            tqdm.write(f"Memory plan for {self._capacity() / GIB:.1f} GiB: {self._words(plan)}.", file=sys.stderr)

    def _words(self, plan: Plan) -> str:
        where = " with their inputs on the host" if plan.offloaded else ""
        return (
            f"up to {plan.token_budget:,} tokens a pass, "
            f"{plan.checkpointed_layers} of {self._footprint.layers} layers checkpointed{where}, "
            f"a rollout cache of up to {(self._sampler.max_cache_bytes or 0) / GIB:.1f} GiB"
        )
