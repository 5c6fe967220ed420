"""The host's side of routing: the routes of each prompt and row so far.

A token is routed once. If it is computed again, as after a pre-emption, its route is forced, so that every sampled
token has followed from the routes that are reported.
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch

from grpokit_generation.completion import Routes
from grpokit_generation.routers import RoutePlaces
from grpokit_generation.routing import RouteTable
from grpokit_generation.scheduler import Prefix, Request
from grpokit_generation.transfers import Download, send


class BurstRoutes(NamedTuple):
    download: Download
    ends: dict[Request, int]  # where each row's routes end in it


class RouteLog:
    """For one rollout."""

    def __init__(self, table: RouteTable) -> None:
        self._table = table
        self._no_routes = torch.empty(0, *table.route_shape, dtype=table.dtype, device="cpu").numpy()
        self._route_bytes = int(np.prod(table.route_shape)) * table.dtype.itemsize
        self._prefills: dict[Prefix, tuple[Download, slice]] = {}
        self._prompts: dict[Prefix, np.ndarray] = {}  # with the last token, as the first member routed it
        self._own: dict[Request, bytearray] = {}
        self._repeating: dict[Request, int] = {}  # rows that will be fed routed tokens, and how many those are

    def places_of(self, prefixes: Sequence[Prefix]) -> RoutePlaces:
        """For a prefill of these, end to end."""
        spans = _spans(prefixes)
        tokens, device = spans[-1].stop, self._table.device
        routes = torch.zeros(tokens, *self._table.route_shape, dtype=self._table.dtype, device=device)
        known = torch.zeros(tokens, dtype=torch.bool, device=device)
        for prefix, span in zip(prefixes, spans, strict=True):
            if prefix in self._prefills or prefix in self._prompts:
                routes[span] = send(torch.from_numpy(self._shared(prefix).copy()), device)
                known[span].fill_(True)
        places = torch.arange(tokens, device=device)
        return RoutePlaces(routes, places, known, leaders=places)

    def after_prefill(self, prefixes: Sequence[Prefix], places: RoutePlaces) -> None:
        download = Download(places.table)
        for prefix, span in zip(prefixes, _spans(prefixes), strict=True):
            if prefix not in self._prompts:
                self._prefills[prefix] = download, span

    def start(self, requests: Sequence[Request]) -> None:
        """They have joined the batch."""
        known = []
        for request in requests:
            own = self._own.setdefault(request, bytearray())
            if not own and request.prefix in self._prompts:
                own += self._prompts[request.prefix][-1].tobytes()
            known.append(len(own) // self._route_bytes)
            if known[-1] > request.fed:
                self._repeating[request] = known[-1]
        self._table.load([request.slot for request in requests], known)

    def before_burst(self, widths: Mapping[Request, int], steps: int) -> None:
        parts = []
        for request in [request for request in self._repeating if request in widths]:
            numbers = np.arange(request.least_fed, self._repeating[request])
            if len(numbers) <= widths[request]:
                del self._repeating[request]
            numbers = numbers[: steps * widths[request]]
            parts.append((np.full_like(numbers, request.slot), numbers, self._view(self._own[request])[numbers]))
        if parts:
            self._table.restore(*map(np.concatenate, zip(*parts, strict=True)))

    def after_burst(self, widths: Mapping[Request, int], steps: int) -> BurstRoutes:
        slots = np.array([request.slot for request in widths])
        counts = steps * np.array(list(widths.values()))
        return BurstRoutes(self._table.newest(slots, counts), dict(zip(widths, counts.cumsum().tolist(), strict=True)))

    def take(self, burst: BurstRoutes, requests: Sequence[Request], device_fed: Sequence[int]) -> None:
        """Add the routes of the tokens that each request has kept. The device may have fed it more."""
        size = self._route_bytes
        data = burst.download.wait().numpy().data.cast("B")
        for request, fed in zip(requests, device_fed, strict=True):
            own = self._own[request]
            origin = (burst.ends[request] - fed) * size  # where its token 0 would stand
            if len(own) < request.fed * size:
                own += data[origin + len(own) : origin + request.fed * size]
            if request.prefix not in self._prompts:
                self._complete_prompt(request)

    def routes_of(self, request: Request) -> Routes:
        prompt, own = self._prompts[request.prefix], self._view(bytes(self._own[request]))
        if not np.array_equal(prompt[-1], own[0]):  # It joined after its siblings, but before their first report.
            prompt = np.concatenate([prompt[:-1], own[:1]])
        return Routes(prompt, own[1:])

    def forget(self, request: Request) -> None:
        del self._own[request]

    def _complete_prompt(self, request: Request) -> None:
        prompt = np.concatenate([self._shared(request.prefix), self._view(self._own[request])[:1]])
        prompt.flags.writeable = False
        self._prompts[request.prefix] = prompt
        self._prefills.pop(request.prefix, None)

    def _shared(self, prefix: Prefix) -> np.ndarray:
        if prefix in self._prompts:
            return self._prompts[prefix][:-1]
        if not prefix.tokens:
            return self._no_routes
        download, span = self._prefills[prefix]
        return download.wait().numpy()[span]

    def _view(self, data: bytes | bytearray) -> np.ndarray:
        return np.frombuffer(data, self._no_routes.dtype).reshape(-1, *self._table.route_shape)


def _spans(prefixes: Sequence[Prefix]) -> list[slice]:
    edges = accumulate((len(prefix.tokens) for prefix in prefixes), initial=0)
    return [slice(start, end) for start, end in pairwise(edges)]
