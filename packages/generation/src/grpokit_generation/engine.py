"""The device's side of sampling: the cache, the row table, and steps over them, in CUDA graphs where they can be."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from itertools import count
from typing import Any

import torch
from torch import Tensor

from grpokit_generation.cache import Cache
from grpokit_generation.config import MAX_DRAFT, SamplingConfig
from grpokit_generation.decoder import Decoder
from grpokit_generation.draft_states import DraftedRecurrence
from grpokit_generation.experts import DecodeExperts
from grpokit_generation.graphs import BUCKETS, CHEAP_TOKENS, Shape, StepGraphs, bucket_for
from grpokit_generation.head_drafts import HeadDrafts, with_head
from grpokit_generation.operations import operations
from grpokit_generation.pages import MAX_WIDTH, Pages, pages_for
from grpokit_generation.route_log import RouteLog
from grpokit_generation.routing import RouteTable, Routing
from grpokit_generation.rows import RECENT, RowTable
from grpokit_generation.scheduler import Prefix, Scheduler
from grpokit_generation.steps import Step, lay_out
from grpokit_generation.support import reason_against_graphs, reason_against_kernels
from grpokit_generation.transfers import upload
from grpokit_generation.weights import weights_read
from grpokit_models import (
    MultiTokenHead,
    Recurrence,
    Routers,
    UnsupportedError,
    describe,
    read_routers,
)

PREFILL_TOKENS = 8192
_USUAL_ROUTED_SHARE = 1 / 16  # of the experts that a token takes, where the routers are not known
_HEAD_TRY_EVERY = 4  # bursts, since a try reads the whole output head
_BURST = RECENT // (1 + MAX_DRAFT)


def kernels_serve(config: Any, cache: Cache) -> bool:
    return reason_against_kernels(config, cache) is None


def _routers_of(model: Any) -> tuple[Routers | None, str | None]:
    try:
        return read_routers(model), None
    except UnsupportedError as reason:
        return None, str(reason)


def _prefill_batches(prefixes: Sequence[Prefix]) -> Iterator[list[Prefix]]:
    """Longest first, so that prompts of like length share a batch."""
    prefixes = sorted((prefix for prefix in prefixes if prefix.tokens), key=lambda prefix: -len(prefix.tokens))
    while prefixes:
        size = max(1, PREFILL_TOKENS // len(prefixes[0].tokens))
        yield prefixes[:size]
        prefixes = prefixes[size:]


class Engine:
    """Must be built and called inside `sampling_mode`."""

    def __init__(
        self,
        model: Any,
        config: SamplingConfig,
        dtype: torch.dtype,
        autocast_dtype: torch.dtype | None,
        fuse: bool = True,
        serve_experts: bool = True,
        record_routes: bool = False,
        head: MultiTokenHead | None = None,
    ) -> None:
        self.device: torch.device = model.device
        self._config = model.config
        self.cache = Cache(with_head(describe(model.config), head), dtype, self.device)
        self.weights_read = weights_read(model)
        routers, self.no_routes_reason = _routers_of(model)
        self.routed_share = routers.gating.top_k / routers.gating.experts if routers else _USUAL_ROUTED_SHARE
        self.extra_tokens = 1 if routers and record_routes else 0  # that a row is fed, for `RouteTable`'s reason
        config = replace(config, max_new_tokens=config.max_new_tokens + self.extra_tokens)
        self.table = RowTable(config, model.config.get_text_config().vocab_size, self.device)
        self.has_kernels = kernels_serve(model.config, self.cache)
        self.operations = operations(self.has_kernels)
        self._routing = Routing(routers, self.operations.gate) if routers else None
        self._routes = RouteTable(routers, self.table) if routers and record_routes else None
        self.route_log: RouteLog | None = None  # during a rollout that records routes
        experts = DecodeExperts(model, dtype, with_kernels=self.has_kernels, enabled=serve_experts)
        self.decoder = Decoder(model, self.cache, autocast_dtype, fuse and self.has_kernels, experts)
        self.head_drafts = head and HeadDrafts(
            model, head, self.cache, self.table, self.operations, fuse and self.has_kernels
        )
        self.graphs: StepGraphs | None = None
        if self.has_kernels and self.device.type == "cuda":
            self.graphs = StepGraphs(self.device, reason_against_graphs(model))
        # Steps between two reports, and how many reports the host stays behind so that the device always has work.
        self.burst, self.lag = (_BURST, 1) if self.has_kernels else (1, 0)
        self._layouts = torch.empty(2, 3 * BUCKETS[-1], dtype=torch.int64, device=self.device)  # to step, to draft
        self._rows: dict[bool, Sequence[tuple[int, int]]] = {}  # that each layout holds
        self._captures_late = True
        self._chances = count()  # to try drafts, in this rollout

    @property
    def no_graphs_reason(self) -> str | None:
        if self.graphs:
            return self.graphs.obstacle
        if self.device.type != "cuda":
            return "they need a CUDA device"
        return reason_against_kernels(self._config, self.cache)

    @contextmanager
    def rollout(self, longest_prompt: int, max_new_tokens: int, max_rows: int, budget: int) -> Iterator[Scheduler]:
        """Take the model over for rows of up to these lengths, with a cache of up to `budget` bytes."""
        max_new_tokens += self.extra_tokens
        shapes = [pool.shape for pool in self.cache.pools]
        one_row = [shape.row_pages(longest_prompt - 1, max_new_tokens) for shape in shapes]
        columns = self.cache.widen_tables(pages_for(longest_prompt) + pages_for(max_new_tokens))
        self.table.clear()
        self._rows.clear()
        self._chances = count()
        drafting = self.head_drafts.installed() if self.head_drafts else nullcontext()
        with self.decoder.installed() as fingerprint, drafting as of_head, self.cache.in_use(), self._routed():
            if self.graphs:
                self.graphs.keep_for((columns, fingerprint, of_head))
            yield Scheduler(Pages(shapes, budget, one_row, max_rows), max_rows, max_new_tokens)

    def prepare(self, rows: int, *, beside_threads: bool = False) -> None:
        """Be ready to decode up to this many rows. The largest comes first, so that the others fit in its memory.

        Wide steps are captured when first needed, unless the caller's threads will run by then: one that waits for the
        device would break the capture. The rare step that is wider still then runs without a graph.
        """
        widest = bucket_for(max(CHEAP_TOKENS, rows + MAX_WIDTH)) if beside_threads else 0
        for bucket in reversed(BUCKETS):
            if bucket <= widest:
                self._prepare(Shape(bucket, wide=True))
            if bucket <= bucket_for(rows):
                self._prepare(Shape(bucket, wide=False))
            if self.head_drafts and beside_threads and bucket <= min(bucket_for(rows), CHEAP_TOKENS // 2):
                for drafts in range(MAX_DRAFT):
                    self._prepare(Shape(bucket, wide=False, drafts=1 + drafts))
        self._captures_late = not beside_threads

    def prefill(self, prefixes: Sequence[Prefix]) -> None:
        for batch in _prefill_batches(prefixes):
            with self._recording_prefill(batch):
                attention = self.decoder.prefill(batch)
            if self.head_drafts:
                self.head_drafts.after_prefill(batch, attention)

    def run(self, rows: Sequence[tuple[int, int]], steps: int, *, drafts: int, try_drafts: bool) -> None:
        """Queue steps for rows, each a slot and a width, of which `drafts` tokens are drafts.

        `try_drafts` lets narrow steps count how drafts would do.
        """
        shapes = [self._ready(rows)]
        tries = try_drafts and not shapes[0].wide and 2 * len(rows) <= CHEAP_TOKENS
        if self.head_drafts and tries:
            chance = next(self._chances)  # At the first, the head has read no row yet.
            tries = chance > 0 and (chance < _HEAD_TRY_EVERY or chance % _HEAD_TRY_EVERY == 0)
        if self.head_drafts and (drafts or tries):
            drafting = self._ready([(slot, 1) for slot, _ in rows], drafts or 1)
            shapes = [drafting, *shapes] * steps if drafts else [drafting, *shapes * steps]
        else:
            if tries:
                self.operations.draft(self.table, self._layout(shapes[0]))
            shapes *= steps
        for shape in shapes:
            run = self.graphs.replay if self.graphs and self.graphs.holds(shape) else self._step
            run(shape)

    @contextmanager
    def verifying(self, step: Step) -> Iterator[Tensor]:
        """Yields the step's logits. The block advances the rows, and recurrent states then take the drafts it kept."""
        state = self.cache, self.table, step
        recurrence: Recurrence | None = None
        if self.cache.state_pools and step.wide:
            recurrence = DraftedRecurrence(self.operations.recurrence, *state)
        elif self.cache.state_pools:
            recurrence = self.operations.recurrence(*state)
        attention = self.operations.attention(*state)
        shifted = step
        if self.decoder.has_spatial_positions:
            shifted = step._replace(positions=step.positions + self.table.shifts[step.slots])
        with self._recording_step(step):
            logits = self.decoder.decode(shifted, attention, recurrence)
        yield logits
        if isinstance(recurrence, DraftedRecurrence):
            recurrence.keep_accepted()
        if self.head_drafts:
            self.head_drafts.after_step(step, attention)

    @contextmanager
    def _routed(self) -> Iterator[None]:
        if self._routes:
            self._routes.clear()
            self.route_log = RouteLog(self._routes)
        try:
            with self._routing.installed() if self._routing else nullcontext():
                yield
        finally:
            self.route_log = None

    @contextmanager
    def _recording_prefill(self, prefixes: Sequence[Prefix]) -> Iterator[None]:
        if self._routing is None or self.route_log is None:
            yield
            return
        places = self.route_log.places_of(prefixes)
        with self._routing.recording(places):
            yield
        self.route_log.after_prefill(prefixes, places)

    def _recording_step(self, step: Step) -> AbstractContextManager[None]:
        if self._routing is None or self._routes is None:
            return nullcontext()
        return self._routing.recording(self._routes.places_of(step))

    def _step(self, shape: Shape) -> None:
        """This is what a graph holds."""
        layout = self._layout(shape)
        if self.head_drafts and shape.drafts:
            self.head_drafts.draft(layout, shape.drafts)
            return
        if shape.wide and not self.head_drafts:
            self.operations.draft(self.table, layout)
        step = self.operations.locate(self.table, layout, shape.wide)
        with self.verifying(step) as logits:
            self.operations.advance(self.table, step, logits)
        if self._routes:
            self._routes.hold_ended_rows()

    def _ready(self, rows: Sequence[tuple[int, int]], drafts: int = 0) -> Shape:
        tokens = sum(width for _, width in rows)
        shape = Shape(bucket_for(tokens) if self.has_kernels else tokens, tokens > len(rows), drafts)
        if self._captures_late:
            self._prepare(shape)
        if rows != self._rows.get(drafts > 0):
            self._lay_out(rows, shape)
        return shape

    def _prepare(self, shape: Shape) -> None:
        if self.graphs and not self.graphs.is_ready(shape):
            self._lay_out([], shape)  # Warming up runs the step, which must change nothing.
            self.graphs.prepare(self._step, shape)

    def _layout(self, shape: Shape) -> Tensor:
        return self._layouts[int(shape.drafts > 0), : 3 * shape.tokens].view(3, -1)

    def _lay_out(self, rows: Sequence[tuple[int, int]], shape: Shape) -> None:
        self._layout(shape).copy_(upload(lay_out(rows, shape.tokens), self.device))
        self._rows[shape.drafts > 0] = rows
