"""Recurrent layers over their states in the cache, in plain torch: for prompts, and for a step.

Shapes: T tokens, N sequences that lie end to end among them, C channels, and W the convolution's width.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from grpokit_generation.cache import Cache, StatePool
from grpokit_generation.draft_states import drafts_before
from grpokit_generation.rows import Field, RowTable
from grpokit_generation.steps import Step
from grpokit_generation.transfers import upload
from grpokit_models import gated_delta_rule

_EMPTY = -1  # in place of a page: no token has come before
_Ends = tuple[Tensor, Tensor | None]  # the source and the target pages


class SequenceRecurrence:
    """Each sequence starts from the state in its source page, and leaves its own in its target page, if it has one."""

    def __init__(self, cache: Cache, lengths: list[int], pages: Mapping[StatePool, _Ends]) -> None:
        self._cache = cache
        self._lengths = lengths
        self._pages = pages
        self._sizes = upload(lengths, cache.device)
        self._firsts = self._sizes.cumsum(0) - self._sizes
        self._owners = torch.repeat_interleave(self._sizes, output_size=sum(lengths))

    @classmethod
    def of_prompts(
        cls, cache: Cache, lengths: list[int], pages: Sequence[Sequence[Sequence[int]]]
    ) -> "SequenceRecurrence":
        """`pages` holds each prompt's pages in each pool."""
        ends: dict[StatePool, _Ends] = {}
        for pool, held in zip(cache.pools, zip(*pages, strict=True), strict=True):
            if isinstance(pool, StatePool):
                sources, targets = upload([(_EMPTY, page) for [page] in held], cache.device).T
                ends[pool] = sources, targets
        return cls(cache, lengths, ends)

    def convolve(self, layer: int, x: Tensor, weight: Tensor, bias: Tensor | None, *, silu: bool) -> Tensor:
        windows, _ = self._cache.states(layer)
        sources, targets = self._pages[self._cache.state_pools[layer]]
        earlier = windows.shape[1]
        inputs = torch.cat([_read(windows, sources).flatten(0, 1), x.to(windows.dtype)])

        def at(owners: Tensor, offsets: Tensor) -> Tensor:
            """A negative offset reaches into the sequence's window."""
            starts = torch.where(offsets < 0, (owners + 1) * earlier, len(sources) * earlier + self._firsts[owners])
            return inputs[starts + offsets]

        offsets = torch.arange(len(x), device=x.device) - self._firsts[self._owners]
        output = inputs[-len(x) :] * weight[:, -1] + (0 if bias is None else bias)
        for back in range(1, earlier + 1):
            output += at(self._owners, offsets - back) * weight[:, -1 - back]
        if targets is not None:
            sequences, last = torch.arange(len(sources), device=x.device), torch.arange(-earlier, 0, device=x.device)
            windows[targets] = at(sequences[:, None], self._sizes[:, None] + last)
        return (torch.nn.functional.silu(output) if silu else output).to(x.dtype)

    def delta_rule(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor
    ) -> Tensor:
        _, matrices = self._cache.states(layer)
        sources, targets = self._pages[self._cache.state_pools[layer]]
        output, states = gated_delta_rule(query, key, value, log_decay, beta, self._lengths, _read(matrices, sources))
        if targets is not None:
            matrices[targets] = states.to(matrices.dtype)
        return output


def _read(states: Tensor, pages: Tensor) -> Tensor:
    return states[pages].masked_fill_((pages == _EMPTY).view(-1, *[1] * (states.ndim - 1)), 0)


class StepRecurrence:
    """The twin of `kernels.recurrence.StepRecurrence`.

    A row's first token reads its prompt's state, and from then on the row has its own. So a fork copies nothing.
    Drafts leave no trace in it.
    """

    def __init__(self, cache: Cache, table: RowTable, step: Step) -> None:
        counts = table[Field.COUNT][step.slots]
        firsts = step.numbers - step.offsets
        certain = step._replace(widths=step.widths.minimum(counts + 1 - firsts) * (step.numbers <= counts))
        drafts = drafts_before(step, counts, firsts + step.widths)
        parts = (certain, True), (drafts, False)
        self._parts = [
            (part.widths > 0, _sequences(cache, table, part, stores)) for part, stores in parts if part.widths.any()
        ]

    def convolve(self, layer: int, x: Tensor, weight: Tensor, bias: Tensor | None, *, silu: bool) -> Tensor:
        output = torch.zeros_like(x)
        for live, rows in self._parts:
            output[live] = rows.convolve(layer, x[live], weight, bias, silu=silu)
        return output

    def delta_rule(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor
    ) -> Tensor:
        output = torch.zeros_like(value)
        for live, rows in self._parts:
            output[live] = rows.delta_rule(layer, *(tensor[live] for tensor in (query, key, value, log_decay, beta)))
        return output


def _sequences(cache: Cache, table: RowTable, step: Step, stores: bool) -> SequenceRecurrence:
    firsts = (step.widths > 0) & (step.offsets == 0)
    slots, is_new = step.slots[firsts], step.numbers[firsts] == 0
    has_prefix = table[Field.SHARED][slots] > 0
    pages = {}
    for pool in set(cache.state_pools.values()):
        own = pool.table[slots, has_prefix.long()].long()
        pages[pool] = torch.where(is_new, pool.table[slots, 0].where(has_prefix, _EMPTY), own), own if stores else None
    return SequenceRecurrence(cache, step.widths[firsts].tolist(), pages)
