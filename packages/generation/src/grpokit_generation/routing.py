"""The device's side of routing: the engine gates for the model's routers, and records their choices.

Shapes: L routers, K experts for each token. A token's route is [L, K].
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch import Tensor

from grpokit_generation.graphs import BUCKETS
from grpokit_generation.pages import MAX_WIDTH
from grpokit_generation.routers import RoutePlaces
from grpokit_generation.rows import EMPTY_SLOT, SLOTS, Field, RowTable
from grpokit_generation.steps import Step
from grpokit_generation.support import Unsupported
from grpokit_generation.transfers import Download, send, upload
from grpokit_models import Gating, Routers, UnsupportedError, replaced_routing

Gate = Callable[[Gating, Tensor, RoutePlaces | None, int], tuple[Tensor, Tensor]]

_RING = MAX_WIDTH  # No burst of steps feeds a row more tokens.


class Routing:
    """Stands in for the routers inside `installed`."""

    def __init__(self, routers: Routers, gate: Gate) -> None:
        self._routers = routers
        self._gate = gate
        self._places: RoutePlaces | None = None
        self._calls = 0

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as stack:
            try:
                stack.enter_context(replaced_routing(self._routers, self._route))
            except UnsupportedError as error:
                raise Unsupported(f"a router has changed since the sampler was made: {error}") from error
            yield

    @contextmanager
    def recording(self, places: RoutePlaces) -> Iterator[None]:
        """Around one forward pass."""
        self._places, self._calls = places, 0
        try:
            yield
        finally:
            self._places = None
        if self._calls != len(self._routers.modules):
            raise Unsupported("the model no longer calls each of its routers once")

    def _route(self, router: int, logits: Tensor) -> tuple[Tensor, Tensor]:
        self._calls += 1
        return self._gate(self._routers.gating, logits, self._places, router)


class RouteTable:
    """The routes of each row's newest tokens. The host takes them after each burst, so a ring holds them all.

    A row's last token draws nothing, but it has a route too. So the row table allows one token more than a completion
    has, and a row is done only when its last token has been fed. The host drops what the row draws meanwhile.
    """

    def __init__(self, routers: Routers, table: RowTable) -> None:
        self._table = table
        self.device = table.records.device
        self.route_shape = len(routers.modules), routers.gating.top_k
        self.dtype = routers.gating.route_dtype
        self._ring = torch.zeros(SLOTS * _RING, *self.route_shape, dtype=self.dtype, device=self.device)
        # Padding and rows that are done all take this route, so that they cost the weights of few experts.
        self._ring[EMPTY_SLOT * _RING] = torch.arange(routers.gating.top_k, device=self.device)
        self._known = torch.zeros(SLOTS, dtype=torch.int64, device=self.device)  # own tokens whose routes are forced
        self._last = torch.zeros(SLOTS, dtype=torch.int32, device=self.device)  # the number of the last own token
        self._unique = torch.arange(-BUCKETS[-1], 0, dtype=torch.int32, device=self.device)  # No group has these.
        self.clear()

    def clear(self) -> None:
        self._known.zero_()[EMPTY_SLOT:].fill_(1)
        self._last.fill_(-1)

    def load(self, slots: Sequence[int], known: Sequence[int]) -> None:
        """For rows that join the batch: how many of their own tokens have been routed before."""
        on_device, counts = upload([slots, known], self.device)
        self._known.index_copy_(0, on_device, counts)
        self._last.index_fill_(0, on_device, self._table.config.max_new_tokens - 1)

    def restore(self, slots: np.ndarray, numbers: np.ndarray, routes: np.ndarray) -> None:
        """Hand back the routes of tokens that the next burst feeds again."""
        places = upload(slots * _RING + numbers % _RING, self.device)
        self._ring.index_copy_(0, places, send(torch.from_numpy(routes), self.device))

    def places_of(self, step: Step) -> RoutePlaces:
        slots = step.slots.masked_fill(step.widths == 0, EMPTY_SLOT)
        places = torch.add(step.numbers % _RING, slots, alpha=_RING)
        # Each member is fed the prompt's last token. Rounding must not route these apart, as an update has only one.
        kinds = torch.where(step.numbers == 0, self._table[Field.GROUP][slots], self._unique[: len(slots)])
        leaders = (kinds[:, None] == kinds).view(torch.uint8).argmax(1)
        return RoutePlaces(self._ring, places, step.numbers < self._known[slots], leaders)

    def hold_ended_rows(self) -> None:
        """After a step: a row that has just drawn its last token stays for one step more."""
        done, count = self._table[Field.DONE], self._table[Field.COUNT]
        torch.where(done > 0, self._last.minimum(count), self._last, out=self._last)
        done.copy_(self._table[Field.FED] > self._last)

    def newest(self, slots: np.ndarray, counts: np.ndarray) -> Download:
        """The routes of the last tokens that each row has kept, end to end. Rejected drafts lie behind those."""
        back = np.arange(counts.sum()) - np.repeat(counts.cumsum(), counts)
        rows, offsets = upload(np.stack([np.repeat(slots, counts), back]), self.device)
        numbers = self._table[Field.FED][rows] + offsets
        return Download(self._ring.index_select(0, torch.add(numbers % _RING, rows, alpha=_RING)))
