"""Which requests decode now, and which pages they hold. No tensors here.

A prompt's last token is not shared. Each member is fed it as its own token 0, so that a request starts, goes on after a
turn and is recomputed after a pre-emption in one way: by feeding it the tokens that the cache lacks.
"""

import operator
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from grpokit_generation.completion import Transcript
from grpokit_generation.pages import PAGE, Pages, pages_for
from grpokit_generation.rows import MAX_ROWS
from grpokit_models import Placed

# A prefill costs as much as several decode steps, so rows are admitted in batches, once this share is left running.
_REFILL_AT = 0.75
# Rows come in only if all could then grow by this many tokens. Otherwise they would soon be pre-empted.
_HEADROOM = 256


@dataclass(eq=False, slots=True)
class Prefix:
    """The part of a prompt that its members share."""

    number: int
    tokens: Sequence[int]
    following: int = 0  # the prompt's last token
    images: Placed = ()
    shift: int = 0  # from the index of a later token to its position, as its prefill has found
    pages: list[list[int]] | None = None  # in each pool, while it is in the cache
    references: int = 0


@dataclass(eq=False, slots=True)
class Request:
    """One completion, from its submission to its end. While it runs, it is one row of the batch."""

    prefix: Prefix
    member: int
    transcript: Transcript
    slot: int = -1  # in the row table; the last one if it does not run
    runs: int = 0  # how often it has left the batch, which tells reports that are out of date
    fed: int = 0  # own tokens that the cache is known to hold
    least_fed: int = 0  # and the bounds on that, once the queued steps have run
    most_fed: int = 0
    pages: list[deque[int]] = field(default_factory=list)  # in each pool
    reserved: int = 0  # own tokens up to the end of its last page

    @property
    def key(self) -> tuple[int, int]:
        return self.prefix.number, self.member

    @property
    def backlog(self) -> int:
        """Known tokens that no queued step feeds. It is at most 1 while the row decodes."""
        return len(self.transcript.tokens) + 1 - self.least_fed


class Scheduler:
    """A request waits, runs, or is paused between two turns. Each of the latter two holds pages."""

    def __init__(self, pages: Pages, max_rows: int, max_new_tokens: int) -> None:
        self.pages = pages
        self.waiting: deque[Request] = deque()
        self.running: dict[Request, None] = {}  # in order of admission
        self.preemptions = 0
        self._paused: dict[Request, None] = {}
        self._resumed: deque[Request] = deque()  # They hold pages, and wait only for a place in the batch.
        self._kept: Prefix | None = None  # for the first request that waits, though no other refers to it
        self._max_rows = max_rows
        self._max_new_tokens = max_new_tokens
        # Oldest first, so that an ended row's tokens stay for its siblings' drafts.
        self._free_slots = dict.fromkeys(range(MAX_ROWS))
        self._refill_at = [0.0, 0.0]
        self._entries: list[list[tuple[int, int, int]]] = [[] for _ in pages.shapes]

    @property
    def has_resumed(self) -> bool:
        return bool(self._resumed)

    def admit(self) -> tuple[list[Request], list[Prefix]]:
        """The requests that join the batch now, and the prefixes that need a prefill first."""
        admitted: list[Request] = []
        while self._resumed and len(self.running) + len(admitted) < self._max_rows:
            admitted.append(self._resumed.popleft())
        prefixes: list[Prefix] = []
        refills = self.waiting and any(map(operator.le, self._load(), self._refill_at))
        if refills:
            newcomers = self._newcomers([*self.running, *admitted])
            prefixes = self._store(newcomers)
            admitted += newcomers
        for request in admitted:
            self._start(request)
        if refills:
            self._refill_at = [_REFILL_AT * count for count in self._load()]
        return admitted, prefixes

    def reserve(self, growth: Mapping[Request, int]) -> bool:
        """Give each request pages for this many more tokens, or return False and change nothing."""
        ends = {request: min(request.most_fed + tokens, self._max_new_tokens) for request, tokens in growth.items()}
        ends = {request: PAGE * pages_for(end) for request, end in ends.items() if end > request.reserved}
        counts = [
            sum(shape.columns(end) - shape.columns(request.reserved) for request, end in ends.items())
            for shape in self.pages.shapes
        ]
        if not self.pages.has_room(counts):
            return False
        self.pages.make_free(counts)
        for request, end in ends.items():
            for pool, (shape, held) in enumerate(zip(self.pages.shapes, request.pages, strict=True)):
                first = shape.columns(request.reserved)
                taken = self.pages.take(pool, shape.columns(end) - first)
                held += taken
                self._map(pool, request.slot, shape.columns(len(request.prefix.tokens)) + first, taken)
            request.reserved = end
        return True

    def new_entries(self) -> list[list[tuple[int, int, int]]]:
        """Each pool's (slot, column, page) that the device's tables lack."""
        entries, self._entries = self._entries, [[] for _ in self._entries]
        return entries

    def release_unseen(self, request: Request) -> None:
        """Free the pages that have left their layers' window."""
        for pool, (shape, held) in enumerate(zip(self.pages.shapes, request.pages, strict=True)):
            while len(held) > shape.columns(request.reserved) - shape.first_visible(request.fed):
                self.pages.release(pool, [held.popleft()])

    def preempt(self) -> None:
        """Free the pages that are missed the least. The oldest running request, which can always finish, stays."""
        if self._kept:
            self._keep(None)
            return
        self.preemptions += 1
        if self._paused:
            self._evict(self._paused.popitem()[0])
            return
        if self._resumed:
            request = self._resumed.pop()
        else:
            assert len(self.running) > 1, "one row does not fit the cache"
            request = next(reversed(self.running))
            self._stop(request)
        self._evict(request)
        self.waiting.appendleft(request)

    def pause(self, request: Request, *, ran_on: bool = False) -> None:
        """`ran_on` says that the device may have fed it tokens past its turn, which a recurrent state cannot forget."""
        self._stop(request)
        self._paused[request] = None
        if ran_on and any(shape.state_bytes for shape in self.pages.shapes):
            self._keep_for_next(request)
            self._evict(self._paused.popitem()[0])

    def resume(self, request: Request) -> None:
        if request.fed > len(request.transcript.tokens):  # Nothing was appended, so its last token must draw after all.
            del self._paused[request]
            self._evict(request)
        if request in self._paused:
            del self._paused[request]
            self._resumed.append(request)
        else:
            self.waiting.appendleft(request)

    def retire(self, request: Request) -> None:
        if request not in self._paused:  # Its pages went while it was paused.
            return
        del self._paused[request]
        self._keep_for_next(request)
        self._evict(request)

    def _keep_for_next(self, request: Request) -> None:
        if self.waiting and self.waiting[0].prefix is request.prefix:
            self._keep(request.prefix)

    def _load(self) -> tuple[int, int]:
        """How many requests hold a place in the batch, and how many hold pages."""
        return len(self.running), len(self.running) + len(self._paused) + len(self._resumed)

    def _newcomers(self, batch: list[Request]) -> list[Request]:
        """The first of the waiting requests for which there is a place and memory."""
        if self._kept and self._kept is not self.waiting[0].prefix:
            self._keep(None)
        wanted = [0] * len(self.pages.shapes)
        for request in batch:
            wanted = self._with_growth(wanted, request)
        newcomers: list[Request] = []
        prefixes: set[Prefix] = set()
        while self.waiting and len(batch) + len(newcomers) < self._max_rows:
            request = self.waiting[0]
            wanted = self._with_growth(wanted, request)
            if request.prefix.pages is None and request.prefix not in prefixes:
                prefixes.add(request.prefix)
                wanted = [sum(pair) for pair in zip(wanted, self._prefix_pages([request.prefix]), strict=True)]
            if not self.pages.has_room(wanted):
                break
            newcomers.append(self.waiting.popleft())
        return newcomers

    def _with_growth(self, counts: list[int], request: Request) -> list[int]:
        tokens = min(len(request.transcript.tokens) + _HEADROOM, self._max_new_tokens)
        held = map(len, request.pages) if request.pages else [0] * len(counts)
        pools = zip(counts, self.pages.shapes, held, strict=True)
        return [count + max(0, shape.own_pages(tokens) - pages) for count, shape, pages in pools]

    def _prefix_pages(self, prefixes: Sequence[Prefix]) -> list[int]:
        return [sum(len(shape.prompt_pages(len(one.tokens))) for one in prefixes) for shape in self.pages.shapes]

    def _store(self, requests: list[Request]) -> list[Prefix]:
        """Let requests that hold nothing refer to their prefixes. Returns those that were not in the cache."""
        missing = list(dict.fromkeys(request.prefix for request in requests if request.prefix.pages is None))
        self.pages.make_free([count + len(requests) for count in self._prefix_pages(missing)])
        for prefix in missing:
            prefix.pages = [self.pages.take(pool, count) for pool, count in enumerate(self._prefix_pages([prefix]))]
        for request in requests:
            request.prefix.references += 1
            request.pages = [deque() for _ in self.pages.shapes]
        if requests:
            self._keep(None)
        return missing

    def _start(self, request: Request) -> None:
        if request.slot not in self._free_slots:
            request.slot = next(iter(self._free_slots))
        del self._free_slots[request.slot]
        self.running[request] = None
        request.least_fed = request.most_fed = request.fed
        assert request.prefix.pages is not None
        pools = zip(self.pages.shapes, request.prefix.pages, request.pages, strict=True)
        for pool, (shape, shared, own) in enumerate(pools):
            end = shape.columns(len(request.prefix.tokens))
            self._map(pool, request.slot, end - len(shared), shared)
            self._map(pool, request.slot, end + shape.columns(request.reserved) - len(own), own)

    def _stop(self, request: Request) -> None:
        del self.running[request]
        self._free_slots[request.slot] = None
        request.runs += 1

    def _evict(self, request: Request) -> None:
        for pool, held in enumerate(request.pages):
            self.pages.release(pool, held)
        request.pages = []
        request.fed = request.reserved = 0
        self._drop_reference(request.prefix)

    def _keep(self, prefix: Prefix | None) -> None:
        if prefix:
            prefix.references += 1
        if self._kept:
            self._drop_reference(self._kept)
        self._kept = prefix

    def _drop_reference(self, prefix: Prefix) -> None:
        prefix.references -= 1
        if not prefix.references:
            for pool, held in enumerate(prefix.pages or ()):
                self.pages.release(pool, held)
            prefix.pages = None

    def _map(self, pool: int, slot: int, first_column: int, pages: Iterable[int]) -> None:
        self._entries[pool] += [(slot, column, page) for column, page in enumerate(pages, first_column)]
