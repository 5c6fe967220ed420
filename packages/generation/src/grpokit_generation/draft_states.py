"""Drafts in recurrent layers, whose states cannot forget a token.

A step leaves each state after the row's last certain token. The drafts that held then go through it a second time.
"""

from collections.abc import Callable

from torch import Tensor

from grpokit_generation.cache import Cache
from grpokit_generation.rows import Field, RowTable
from grpokit_generation.steps import Step
from grpokit_models import Recurrence


def drafts_before(step: Step, counts: Tensor, ends: Tensor) -> Step:
    """The step of only those drafts whose number is below `ends`. `counts` is the number of the last certain token."""
    offsets, widths = step.numbers - counts - 1, ends - counts - 1
    inside = (step.widths > 0) & (offsets >= 0) & (offsets < widths)
    return step._replace(offsets=offsets, widths=widths * inside)


class DraftedRecurrence:
    """Keeps each layer's inputs until the step has drawn."""

    def __init__(
        self, recurrence: Callable[[Cache, RowTable, Step], Recurrence], cache: Cache, table: RowTable, step: Step
    ) -> None:
        self._recurrence = recurrence
        self._cache, self._table, self._step = cache, table, step
        self._counts = table[Field.COUNT][step.slots]
        self._first = recurrence(cache, table, step)
        self._calls: list[Callable[[Recurrence], Tensor]] = []

    def convolve(self, layer: int, x: Tensor, weight: Tensor, bias: Tensor | None, *, silu: bool) -> Tensor:
        return self._call(lambda recurrence: recurrence.convolve(layer, x, weight, bias, silu=silu))

    def delta_rule(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor
    ) -> Tensor:
        return self._call(lambda recurrence: recurrence.delta_rule(layer, query, key, value, log_decay, beta))

    def keep_accepted(self) -> None:
        """After the step has advanced the rows. A row with no accepted draft touches no state."""
        accepted = drafts_before(self._step, self._counts, self._table[Field.FED][self._step.slots].long())
        second = self._recurrence(self._cache, self._table, accepted)
        for call in self._calls:
            call(second)

    def _call(self, call: Callable[[Recurrence], Tensor]) -> Tensor:
        self._calls.append(call)
        return call(self._first)
