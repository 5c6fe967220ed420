"""The rollout loop: admit rows, decode a few tokens, retire the rows that are done."""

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
from grpokit_generation.harvest import Download, Harvest, OnGroup
from grpokit_generation.rows import EMPTY_SEAT, MAX_ROWS, RowTable, advance, upload
from grpokit_generation.scheduler import Row, Scheduler, slots_wanted
from grpokit_generation.support import reason_against_graphs
from grpokit_generation.triton_trial import reason_against_triton
from grpokit_generation.turns import Turns

PREFILL_TOKENS = 8192
_GATHERED_TOKENS = 4 * PREFILL_TOKENS  # An extension copies its whole row out of the cache, one layer at a time.
_BURST = 4
_LONG_ROW = 1024


def kernels_serve(device: torch.device, dtype: torch.dtype) -> bool:
    return dtype != torch.float64 and reason_against_triton(device) is None


class _DoneFlags:
    """Which rows were done at one point of the device's queue."""

    def __init__(self, done: Tensor, rows: list[Row]) -> None:
        self._rows, self._flags = rows, Download(done)

    def wait(self) -> set[Row]:
        flags = self._flags.wait()[0].tolist()
        return {row for row in self._rows if flags[row.seat]}


def _prefill_batches(rows: list[Row], prompts: Sequence[Sequence[int]]) -> Iterator[list[Row]]:
    """Longest first, so that prompts of like length share a batch."""
    rows = sorted(rows, key=lambda row: -len(prompts[row.prompt]))
    while rows:
        size = max(1, PREFILL_TOKENS // len(prompts[rows[0].prompt]))
        yield rows[:size]
        rows = rows[size:]


def _extension_batches(extensions: dict[Row, Extension]) -> Iterator[list[Row]]:
    """Longest first, and as many as fit both limits once they are padded."""
    batch: list[Row] = []
    widest = 0
    for row in sorted(extensions, key=lambda row: -len(extensions[row].tokens)):
        size, widest = len(batch) + 1, max(widest, extensions[row].end)
        if batch and (size * len(extensions[batch[0]].tokens) > PREFILL_TOKENS or size * widest > _GATHERED_TOKENS):
            yield batch
            batch, widest = [], extensions[row].end
        batch.append(row)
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
        text_config = model.config.get_text_config()
        self.device: torch.device = model.device
        self.cache = Cache(CacheShape.of(text_config), dtype, self.device)
        self.table = RowTable(config, text_config.vocab_size, self.device)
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
        self._batch = torch.full((MAX_ROWS,), EMPTY_SEAT, device=self.device)  # The seats that a step advances.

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
            self._batch.fill_(EMPTY_SEAT)
            self.graphs.prepare(self._step, rows, fingerprint)

    def sample(
        self,
        prompts: Sequence[Sequence[int]],
        group_size: int,
        seeds: Sequence[Seed],
        turns: Turns | None,
        *,
        slots: int,
        max_rows: int,
        on_group: OnGroup | None = None,
    ) -> list[Completion]:
        """Every prompt's completions in one flat list, from a cache of at most `slots` tokens."""
        lengths, max_new_tokens = [len(prompt) for prompt in prompts], self.table.config.max_new_tokens
        max_rows = min(max_rows, len(prompts) * group_size, slots // max_new_tokens)
        slots = min(slots, slots_wanted(lengths, group_size, max_new_tokens, max_rows))
        scheduler = Scheduler(lengths, group_size, max_new_tokens, slots=slots, max_rows=max_rows)
        self.cache.has_had_long_rows |= max(lengths) + max_new_tokens > _LONG_ROW
        with self.decoder.installed() as fingerprint:
            self.prepare_graphs(max_rows, fingerprint)
            with self.cache.allocated(slots):
                if turns is not None:
                    return self._roll_out_turns(scheduler, prompts, seeds, turns)
                harvest = Harvest(group_size, self.table.config.stop_token_ids, on_group)
                self._roll_out(scheduler, prompts, seeds, harvest)
                return harvest.completions()

    def _roll_out(
        self, scheduler: Scheduler, prompts: Sequence[Sequence[int]], seeds: Sequence[Seed], harvest: Harvest
    ) -> None:
        # With kernels the host reads flags that are one burst old, so the device always has work queued.
        burst, lag = (_BURST, 1) if self._kernels else (1, 0)
        flags: deque[_DoneFlags] = deque()
        first_logits: dict[int, Tensor] = {}
        step = 0
        while scheduler.running or scheduler.waiting:
            if admitted := scheduler.admit(step):
                first_logits = self._start(admitted, prompts, seeds, first_logits)
            flags.append(_DoneFlags(self.table.rows.done, list(scheduler.running.values())))
            done = flags.popleft().wait() if len(flags) > lag else set()
            if leaving := [row for row in scheduler.running.values() if row in done or row.last_step == step]:
                harvest.add(leaving, self._retire(leaving, scheduler))
            if rows := list(scheduler.running.values()):
                steps = min(burst, rows[0].last_step - step)
                self._decode(rows, steps, changed=bool(admitted or leaving))
                step += steps

    def _roll_out_turns(
        self, scheduler: Scheduler, prompts: Sequence[Sequence[int]], seeds: Sequence[Seed], turns: Turns
    ) -> list[Completion]:
        """A row that is done keeps its seat and its slots, outside the batch, until the caller has responded."""
        burst, lag = (_BURST, 1) if self._kernels else (1, 0)
        flags: deque[_DoneFlags] = deque()
        first_logits: dict[int, Tensor] = {}
        paused: set[Row] = set()
        batch: list[Row] = []
        while scheduler.running or scheduler.waiting:
            if admitted := scheduler.admit(0):  # Steps do not tell a row's length here, so only the flags end it.
                first_logits = self._start(admitted, prompts, seeds, first_logits)
            flags.append(_DoneFlags(self.table.rows.done, list(scheduler.running.values())))
            if len(flags) > lag:
                paused |= flags.popleft().wait()
            if scheduler.should_respond(len(paused)):
                self._respond([row for row in scheduler.running.values() if row in paused], scheduler, prompts, turns)
                paused.clear()
                flags.clear()  # They show as done the rows that have just gone on or left.
                continue
            previous, batch = batch, [row for row in scheduler.running.values() if row not in paused]
            self._decode(batch, burst, changed=batch != previous)
        return turns.completions()

    def _respond(self, rows: list[Row], scheduler: Scheduler, prompts: Sequence[Sequence[int]], turns: Turns) -> None:
        """Hand over the rows' turns. Then retire each row, or feed it the response and draw its next token."""
        keys = [(row.prompt, row.member) for row in rows]
        seats = upload([row.seat for row in rows], self.device)
        outputs = self.table.rows.count, self.table.tokens, self.table.logprobs
        counts, tokens, logprobs = (output.index_select(0, seats).cpu() for output in outputs)
        spans = [slice(len(turns.tokens(key)), count) for key, count in zip(keys, counts.tolist(), strict=True)]
        appended = turns.end(
            {keys[i]: (tokens[i, span].tolist(), logprobs[i, span].tolist()) for i, span in enumerate(spans)}
        )
        extensions = {}
        for row, key, span in zip(rows, keys, spans, strict=True):
            if key not in appended:
                scheduler.retire(row)
                continue
            # No step feeds a row that is done, so the cache lacks its stop token too.
            stop, length = span.stop - 1, len(prompts[row.prompt])
            fed = turns.tokens(key)[stop:]
            extensions[row] = Extension(fed, length + stop, row.prompt_start, length, row.own_start)
        for batch in _extension_batches(extensions):
            logits = self.decoder.extend([extensions[row] for row in batch])
            seats = upload([row.seat for row in batch], self.device)
            self.table.reopen(seats, [appended[row.prompt, row.member] for row in batch])
            self._advance(self.table, seats, logits)

    def _start(
        self, rows: list[Row], prompts: Sequence[Sequence[int]], seeds: Sequence[Seed], logits: dict[int, Tensor]
    ) -> dict[int, Tensor]:
        """Prefill new prompts and draw each row's first token. Returns the logits that waiting rows may still need."""
        for batch in _prefill_batches([row for row in rows if row.member == 0], prompts):
            last = self.decoder.prefill([prompts[row.prompt] for row in batch], [row.prompt_start for row in batch])
            logits = logits | dict(zip([row.prompt for row in batch], last, strict=True))
        seats = upload([row.seat for row in rows], self.device)
        self.table.seat(
            seats,
            [prompts[row.prompt] for row in rows],
            [(row.prompt_start, row.own_start) for row in rows],
            [row_key(seeds[row.prompt], row.member) for row in rows],
        )
        self._advance(self.table, seats, torch.stack([logits[row.prompt] for row in rows]))
        return {rows[-1].prompt: logits[rows[-1].prompt].clone()}

    def _decode(self, rows: list[Row], steps: int, *, changed: bool) -> None:
        if self.on_step:
            self.on_step()
        size = bucket_for(len(rows)) if self._kernels else len(rows)
        if changed:
            seats = [row.seat for row in rows] + [EMPTY_SEAT] * (size - len(rows))
            self._batch[:size].copy_(upload(seats, self.device))
        run = self.graphs.replay if self.graphs and self.graphs.obstacle is None else self._step
        for _ in range(steps):
            run(size)

    def _step(self, size: int) -> None:
        """One token for every row. This is what a graph holds."""
        seats = self._batch[:size]
        self._advance(self.table, seats, self.decoder.decode(self.table.select(seats)))

    def _retire(self, rows: list[Row], scheduler: Scheduler) -> Download:
        for row in rows:
            scheduler.retire(row)
        seats = upload([row.seat for row in rows], self.device)
        outputs = self.table.rows.count, self.table.tokens, self.table.logprobs
        return Download(*(output.index_select(0, seats) for output in outputs))
