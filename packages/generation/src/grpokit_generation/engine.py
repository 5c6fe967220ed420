"""The rollout loop: admit requests, decode a few tokens, retire the requests that are done."""

from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from grpokit_generation.attention import DecodeAttention, Extension
from grpokit_generation.cache import Cache, CacheShape
from grpokit_generation.completion import Completion
from grpokit_generation.config import SamplingConfig
from grpokit_generation.decoder import Decoder
from grpokit_generation.draws import Seed, row_key
from grpokit_generation.graphs import StepGraphs, bucket_for
from grpokit_generation.outputs import Download, OnGroup, OutputCollector
from grpokit_generation.rows import EMPTY_BATCH_SLOT, MAX_ROWS, RowTable, advance, upload
from grpokit_generation.scheduler import Request, Scheduler, cache_slots_wanted
from grpokit_generation.support import reason_against_graphs
from grpokit_generation.turns import Turns
from grpokit_models import describe, reason_against_triton

PREFILL_TOKENS = 8192
_GATHERED_TOKENS = 4 * PREFILL_TOKENS  # An extension copies its whole row out of the cache, one layer at a time.
_BURST = 4  # Decode steps that are queued between two looks at the done flags.
_LONG_ROW = 1024

Prompts = Sequence[Sequence[int]]


def kernels_serve(device: torch.device, dtype: torch.dtype) -> bool:
    return dtype != torch.float64 and reason_against_triton(device) is None


class _DoneFlags:
    """Which requests were done at one point of the device's queue."""

    def __init__(self, done: Tensor, requests: list[Request]) -> None:
        self._requests = requests
        self._flags = Download(done)

    def wait(self) -> set[Request]:
        flags = self._flags.wait()[0].tolist()
        return {request for request in self._requests if flags[request.batch_slot]}


def _prefill_batches(requests: list[Request], prompts: Prompts) -> Iterator[list[Request]]:
    """Longest first, so that prompts of like length share a batch."""
    requests = sorted(requests, key=lambda request: -len(prompts[request.prompt]))
    while requests:
        size = max(1, PREFILL_TOKENS // len(prompts[requests[0].prompt]))
        yield requests[:size]
        requests = requests[size:]


def _extension_batches(extensions: dict[Request, Extension]) -> Iterator[list[Request]]:
    """Longest first, and as many as fit both limits once they are padded."""
    batch: list[Request] = []
    widest = 0
    for request in sorted(extensions, key=lambda request: -len(extensions[request].tokens)):
        size = len(batch) + 1
        widest = max(widest, extensions[request].end)
        if batch and (size * len(extensions[batch[0]].tokens) > PREFILL_TOKENS or size * widest > _GATHERED_TOKENS):
            yield batch
            batch = []
            widest = extensions[request].end
        batch.append(request)
    if batch:
        yield batch


class Engine:
    """Must be built and called inside `sampling_mode`."""

    def __init__(
        self,
        model: Any,
        config: SamplingConfig,
        dtype: torch.dtype,
        autocast_dtype: torch.dtype | None,
        fuse: bool = True,
    ) -> None:
        self.device: torch.device = model.device
        self.cache = Cache(CacheShape.of(describe(model.config)), dtype, self.device)
        self.table = RowTable(config, model.config.get_text_config().vocab_size, self.device)
        self._kernels = kernels_serve(self.device, dtype)
        if self._kernels:
            from grpokit_generation.kernels import attention, sampling

            self.decoder = Decoder(model, self.cache, attention.DecodeAttention, autocast_dtype, fuse)
            self._advance = sampling.advance
        else:
            self.decoder = Decoder(model, self.cache, DecodeAttention, autocast_dtype)
            self._advance = advance
        self.graphs: StepGraphs | None = None
        if self._kernels and self.device.type == "cuda":
            self.graphs = StepGraphs(self.device, reason_against_graphs(model))
        self.on_step: Callable[[], object] | None = None
        # The batch slots that a step advances.
        self._batch = torch.full((MAX_ROWS,), EMPTY_BATCH_SLOT, device=self.device)

    @property
    def no_graphs_reason(self) -> str | None:
        if self.graphs:
            return self.graphs.obstacle
        if self.device.type != "cuda":
            return "they need a CUDA device"
        if self.cache.dtype == torch.float64:
            return "the kernels do not compute in float64"
        return reason_against_triton(self.device)

    def prepare_graphs(self, rows: int, fingerprint: Hashable) -> None:
        if self.graphs:
            self._batch.fill_(EMPTY_BATCH_SLOT)
            self.graphs.prepare(self._step, rows, fingerprint)

    def sample(
        self,
        prompts: Prompts,
        group_size: int,
        seeds: Sequence[Seed],
        turns: Turns | None,
        *,
        cache_slots: int,
        max_rows: int,
        on_group: OnGroup | None = None,
    ) -> list[Completion]:
        """Every prompt's completions in one flat list, from a cache of at most `cache_slots` tokens."""
        lengths = [len(prompt) for prompt in prompts]
        max_new_tokens = self.table.config.max_new_tokens
        max_rows = min(max_rows, len(prompts) * group_size, cache_slots // max_new_tokens)
        cache_slots = min(cache_slots, cache_slots_wanted(lengths, group_size, max_new_tokens, max_rows))
        scheduler = Scheduler(lengths, group_size, max_new_tokens, cache_slots=cache_slots, max_rows=max_rows)
        self.cache.has_had_long_rows |= max(lengths) + max_new_tokens > _LONG_ROW
        with self.decoder.installed() as fingerprint:
            self.prepare_graphs(max_rows, fingerprint)
            with self.cache.allocated(cache_slots):
                if turns is not None:
                    return self._roll_out_turns(scheduler, prompts, seeds, turns)
                collector = OutputCollector(group_size, self.table.config.stop_token_ids, on_group)
                self._roll_out(scheduler, prompts, seeds, collector)
                return collector.completions()

    def _roll_out(
        self, scheduler: Scheduler, prompts: Prompts, seeds: Sequence[Seed], collector: OutputCollector
    ) -> None:
        burst, lag = self._pace()
        flags: deque[_DoneFlags] = deque()
        first_logits: dict[int, Tensor] = {}
        step = 0
        while scheduler.running or scheduler.waiting:
            admitted = scheduler.admit(step)
            if admitted:
                first_logits = self._start(admitted, prompts, seeds, first_logits)
            running = list(scheduler.running.values())
            flags.append(_DoneFlags(self.table.rows.done, running))
            done = flags.popleft().wait() if len(flags) > lag else set()
            leaving = [request for request in running if request in done or request.last_step == step]
            if leaving:
                collector.add(leaving, Download(*self.table.outputs(self._batch_slots(leaving))))
            for request in leaving:
                scheduler.retire(request)
            batch = list(scheduler.running.values())
            if batch:
                steps = min(burst, batch[0].last_step - step)
                self._decode(batch, steps, changed=bool(admitted or leaving))
                step += steps

    def _roll_out_turns(
        self, scheduler: Scheduler, prompts: Prompts, seeds: Sequence[Seed], turns: Turns
    ) -> list[Completion]:
        """A request that is done keeps its batch slot and its cache, outside the batch, until the caller responds."""
        burst, lag = self._pace()
        flags: deque[_DoneFlags] = deque()
        first_logits: dict[int, Tensor] = {}
        paused: set[Request] = set()
        batch: list[Request] = []
        while scheduler.running or scheduler.waiting:
            admitted = scheduler.admit(0)  # Steps do not tell a row's length here, so only the flags end it.
            if admitted:
                first_logits = self._start(admitted, prompts, seeds, first_logits)
            running = list(scheduler.running.values())
            flags.append(_DoneFlags(self.table.rows.done, running))
            if len(flags) > lag:
                paused |= flags.popleft().wait()
            if scheduler.should_respond(len(paused)):
                self._respond([request for request in running if request in paused], scheduler, prompts, turns)
                paused.clear()
                flags.clear()  # They show as done the requests that have just gone on or left.
                continue
            previous = batch
            batch = [request for request in running if request not in paused]
            self._decode(batch, burst, changed=batch != previous)
        return turns.completions()

    def _pace(self) -> tuple[int, int]:
        """The steps in a burst, and how many bursts old the flags are that the host reads.

        With kernels they are one burst old, so the device always has work queued.
        """
        return (_BURST, 1) if self._kernels else (1, 0)

    def _respond(self, requests: list[Request], scheduler: Scheduler, prompts: Prompts, turns: Turns) -> None:
        """Hand over the requests' turns. Then retire each, or feed it the response and draw its next token."""
        counts, tokens, logprobs = (output.cpu() for output in self.table.outputs(self._batch_slots(requests)))
        ends = counts.tolist()
        new_turns = {}
        for index, request in enumerate(requests):
            turn = slice(len(turns.tokens(request.key)), ends[index])
            new_turns[request.key] = tokens[index, turn].tolist(), logprobs[index, turn].tolist()
        appended = turns.end(new_turns)
        extensions = {}
        for request, end in zip(requests, ends, strict=True):
            if request.key not in appended:
                scheduler.retire(request)
                continue
            # No step feeds a row that is done, so the cache lacks its stop token too.
            stop = end - 1
            fed = turns.tokens(request.key)[stop:]
            length = len(prompts[request.prompt])
            extensions[request] = Extension(fed, length + stop, request.prompt_start, length, request.own_start)
        for batch in _extension_batches(extensions):
            logits = self.decoder.extend([extensions[request] for request in batch])
            batch_slots = self._batch_slots(batch)
            self.table.reopen(batch_slots, [appended[request.key] for request in batch])
            self._advance(self.table, batch_slots, logits)

    def _start(
        self, requests: list[Request], prompts: Prompts, seeds: Sequence[Seed], logits: dict[int, Tensor]
    ) -> dict[int, Tensor]:
        """Prefill new prompts and draw each request's first token. Returns the logits that waiting ones may need."""
        for batch in _prefill_batches([request for request in requests if request.member == 0], prompts):
            indices = [request.prompt for request in batch]
            starts = [request.prompt_start for request in batch]
            last_logits = self.decoder.prefill([prompts[index] for index in indices], starts)
            logits = logits | dict(zip(indices, last_logits, strict=True))
        batch_slots = self._batch_slots(requests)
        self.table.start(
            batch_slots,
            [prompts[request.prompt] for request in requests],
            [(request.prompt_start, request.own_start) for request in requests],
            [row_key(seeds[request.prompt], request.member) for request in requests],
        )
        self._advance(self.table, batch_slots, torch.stack([logits[request.prompt] for request in requests]))
        last_prompt = requests[-1].prompt
        return {last_prompt: logits[last_prompt].clone()}

    def _decode(self, requests: list[Request], steps: int, *, changed: bool) -> None:
        if self.on_step:
            self.on_step()
        size = bucket_for(len(requests)) if self._kernels else len(requests)
        if changed:
            padding = [EMPTY_BATCH_SLOT] * (size - len(requests))
            self._batch[:size].copy_(upload([request.batch_slot for request in requests] + padding, self.device))
        run = self.graphs.replay if self.graphs and self.graphs.obstacle is None else self._step
        for _ in range(steps):
            run(size)

    def _step(self, size: int) -> None:
        """One token for every row. This is what a graph holds."""
        batch_slots = self._batch[:size]
        logits = self.decoder.decode(self.table.select(batch_slots))
        self._advance(self.table, batch_slots, logits)

    def _batch_slots(self, requests: list[Request]) -> Tensor:
        return upload([request.batch_slot for request in requests], self.device)
