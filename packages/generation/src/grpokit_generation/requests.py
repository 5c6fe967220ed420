"""The loop over requests: `submit` them, `step` until a turn ends, and `resume` or `retire` that request."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from grpokit_generation.completion import Transcript
from grpokit_generation.engine import Engine
from grpokit_generation.graphs import BUCKETS, CHEAP_TOKENS, bucket_for
from grpokit_generation.pages import MAX_WIDTH
from grpokit_generation.route_log import BurstRoutes
from grpokit_generation.rows import Field, Progress, Report, Row
from grpokit_generation.scheduler import Prefix, Request, Scheduler
from grpokit_generation.speculation import DraftPolicy
from grpokit_generation.turns import Turns


@dataclass(frozen=True, slots=True)
class RolloutStats:
    """What one call of `sample` took on the engine.

    Attributes:
        tokens_per_pass: Tokens that a row drew in a forward pass, on average. Speculation raises it above 1.
        steps: Forward passes, without prefills.
        preemptions: How often a row lost its pages, and had to be computed again.
        peak_cache_bytes: The size to which the cache grew.
    """

    tokens_per_pass: float = 1.0
    steps: int = 0
    preemptions: int = 0
    peak_cache_bytes: int = 0


class _Burst(NamedTuple):
    """Steps that are queued together, without a word from the host between them."""

    widths: dict[Request, int]  # tokens that each step feeds each row
    steps: int
    drafts: int  # of those tokens


class _Queued(NamedTuple):
    burst: _Burst
    runs: list[int]  # each request's, to tell whether it has left the batch since
    report: Report
    routes: BurstRoutes | None


def _widths_beside(rows: Sequence[Request], behind: Sequence[Request]) -> dict[Request, int]:
    """Every row takes a token, and those that are behind share what is left of the step."""
    size = bucket_for(max(CHEAP_TOKENS, len(rows) + MAX_WIDTH))
    if sum(min(request.backlog, MAX_WIDTH) for request in behind) > 2 * BUCKETS[-1]:
        size = BUCKETS[-1]
    spare = size - len(rows)
    widths = dict.fromkeys(rows, 1)
    for request in behind:
        widths[request] = min(request.backlog, MAX_WIDTH, 1 + spare)
        spare -= widths[request] - 1
    return widths


def _like_widths(behind: Sequence[Request]) -> dict[Request, int]:
    """Plain torch pads each row to the widest, so a step takes only those that are furthest behind."""
    widths = {request: min(request.backlog, MAX_WIDTH) for request in behind}
    furthest = sorted(behind, key=lambda request: -widths[request])
    chosen = set(furthest[: BUCKETS[-1] // widths[furthest[0]]])
    return {request: width for request, width in widths.items() if request in chosen}


class RequestLoop:
    def __init__(self, engine: Engine, scheduler: Scheduler, policy: DraftPolicy) -> None:
        self._engine = engine
        self._scheduler = scheduler
        self._policy = policy
        self._routes = engine.route_log
        self._max_new_tokens = engine.table.config.max_new_tokens
        self._queue: deque[_Queued] = deque()
        self._steps = 0
        self._drawn = 0
        self._drawing_passes = 0

    @property
    def is_idle(self) -> bool:
        return not (self._scheduler.running or self._scheduler.has_resumed)

    @property
    def stats(self) -> RolloutStats:
        tokens_per_pass = self._drawn / self._drawing_passes if self._drawn else 1.0
        return RolloutStats(tokens_per_pass, self._steps, self._scheduler.preemptions, self._scheduler.pages.nbytes)

    def submit(self, number: int, group: Sequence[Transcript]) -> list[Request]:
        prefix = Prefix(number, group[0].prompt[:-1], group[0].prompt[-1], group[0].images)
        requests = [Request(prefix, member, transcript) for member, transcript in enumerate(group)]
        self._scheduler.waiting += requests
        return requests

    def step(self) -> list[Request]:
        """Queue a few decode steps, and return the requests whose turn is now known to have ended. They are paused."""
        self._admit()
        ended: list[Request] = []
        burst = self._next_burst()
        while not self._scheduler.reserve({request: width * burst.steps for request, width in burst.widths.items()}):
            if self._queue:  # It may show that pages are free, or that fewer are needed.
                ended += self._read_report()
            elif ended:
                return ended
            else:
                self._scheduler.preempt()
            burst = self._next_burst()
        if burst.widths:
            self._enqueue(burst)
        if len(self._queue) > (self._engine.lag if burst.widths else 0):
            ended += self._read_report()
        return ended

    def resume(self, request: Request) -> None:
        """Go on after whatever has been appended to its transcript."""
        self._scheduler.resume(request)

    def retire(self, request: Request) -> None:
        self._scheduler.retire(request)
        if self._routes:
            self._routes.forget(request)

    def _admit(self) -> None:
        requests, prefixes = self._scheduler.admit()
        if not requests:
            return
        self._engine.cache.grow(self._scheduler.pages.sizes)
        self._engine.prefill(prefixes)
        rows = [Row(one.slot, one.prefix.number, one.fed, one.transcript, one.prefix.shift) for one in requests]
        self._engine.table.load(rows)
        if self._routes:
            self._routes.start(requests)
        self._policy.restart([request.slot for request in requests])

    def _next_burst(self) -> _Burst:
        rows = [request for request in self._scheduler.running if request.least_fed < self._max_new_tokens]
        rows.sort(key=lambda request: request.key)  # Neighbours then read the same prefix.
        if not rows:
            return _Burst({}, 0, 0)
        if behind := [request for request in rows if request.backlog > 1]:
            widths = _widths_beside(rows, behind) if self._engine.has_kernels else _like_widths(behind)
            return _Burst(widths, 1, 0)
        cached = sum(request.least_fed + len(request.prefix.tokens) for request in rows)
        drafts = self._policy.drafts_for([request.slot for request in rows], cached)
        steps = min(self._engine.burst, self._max_new_tokens - min(request.least_fed for request in rows))
        return _Burst(dict.fromkeys(rows, 1 + drafts), steps, drafts)

    def _enqueue(self, burst: _Burst) -> None:
        engine, scheduler = self._engine, self._scheduler
        engine.cache.grow(scheduler.pages.sizes)
        engine.cache.map_pages(scheduler.new_entries())
        rows = [(request.slot, width) for request, width in burst.widths.items()]
        if self._routes:
            self._routes.before_burst(burst.widths, burst.steps)
        engine.run(rows, burst.steps, drafts=burst.drafts, try_drafts=self._policy.is_adaptive)
        routes = self._routes.after_burst(burst.widths, burst.steps) if self._routes else None
        for request, width in burst.widths.items():
            request.least_fed += burst.steps * (width - burst.drafts)
            request.most_fed += burst.steps * width
        runs = [request.runs for request in burst.widths]
        self._queue.append(_Queued(burst, runs, Report(engine.table), routes))
        self._steps += burst.steps

    def _read_report(self) -> list[Request]:
        burst, runs, report, routes = self._queue.popleft()
        requests = [request for request, run in zip(burst.widths, runs, strict=True) if request.runs == run]
        slots = [request.slot for request in requests]
        records = report.wait(slots)
        self._policy.observe(slots, [progress.fields[Field.TRIES : Field.HITS + 1] for progress in records])
        ended = dict(pair for pair in zip(requests, records, strict=True) if self._take(*pair, burst))
        if self._routes and routes:
            self._routes.take(routes, requests, [progress.fields[Field.FED] for progress in records])
            for request in ended:
                request.transcript.routes = self._routes.routes_of(request)
        for request, progress in ended.items():
            stopped = progress.fields[Field.DONE] and progress.fields[Field.FED] == request.fed
            self._scheduler.pause(request, ran_on=not stopped)
        return list(ended)

    def _take(self, request: Request, progress: Progress, burst: _Burst) -> bool:
        """Bring a request up to its record. Returns whether its turn has ended."""
        transcript, width = request.transcript, burst.widths[request]
        tokens, logprobs = progress.since(len(transcript.tokens))
        extra = self._engine.extra_tokens
        if extra:  # The row also draws behind its last token.
            room = 0 if transcript.turn_is_over else transcript.room
            del tokens[room:], logprobs[room:]
        has_ended = transcript.add_sampled(tokens, logprobs)
        most = len(transcript.tokens) + extra
        fed = min(progress.fields[Field.FED], most)  # A stop string shows only on the host.
        request.least_fed += fed - request.fed - burst.steps * (width - burst.drafts)
        request.most_fed += fed - request.fed - burst.steps * width
        request.fed = fed
        self._scheduler.release_unseen(request)
        self._drawn += len(tokens)
        self._drawing_passes += min(burst.steps, len(tokens))
        return has_ended and fed == most


def roll_out(engine: Engine, scheduler: Scheduler, policy: DraftPolicy, turns: Turns) -> RolloutStats:
    loop = RequestLoop(engine, scheduler, policy)
    requests = {request.key: request for pair in enumerate(turns.groups) for request in loop.submit(*pair)}
    while requests:
        turns.tick()
        ended = loop.step()
        for request in ended:
            turns.end_turn(request.key)
        idle = loop.is_idle and not (ended and scheduler.waiting)  # The next step may admit others.
        crowded = bool(scheduler.waiting) and 3 * len(turns.paused) >= len(scheduler.running)
        responses = turns.take_responses(idle=idle, crowded=crowded)
        if idle and scheduler.waiting and not responses:  # Slow tools' rows hold the memory that others wait for.
            scheduler.preempt()
        for key, goes_on in responses.items():
            if goes_on:
                loop.resume(requests[key])
            else:
                loop.retire(requests.pop(key))
    return loop.stats
