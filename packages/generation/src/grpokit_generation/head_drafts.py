"""Drafts from a model's own multi-token head, which has one more layer of the cache.

After each forward pass, the head reads each token's hidden state with the token that follows it. Its result at a row's
last kept token gives the first draft, and each further draft takes one more pass. Drafts are drawn with the noise that
their positions will get, so they hold as often as the head's distribution agrees with the model's.
"""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from torch import Tensor

from grpokit_generation.cache import Cache
from grpokit_generation.decoder import Decoder
from grpokit_generation.experts import DecodeExperts
from grpokit_generation.interface import Backend
from grpokit_generation.operations import Operations
from grpokit_generation.prefill import PrefillAttention
from grpokit_generation.rows import CONTEXT, EMPTY_SLOT, SLOTS, Field, RowTable
from grpokit_generation.scheduler import Prefix
from grpokit_generation.steps import Step
from grpokit_generation.transfers import upload
from grpokit_generation.weights import weights_read
from grpokit_models import ModelSpec, MultiTokenHead, describe


def with_head(spec: ModelSpec, head: MultiTokenHead | None) -> ModelSpec:
    """The layers that the cache serves."""
    return replace(spec, layers=spec.layers + describe(head.body.config).layers) if head else spec


class HeadDrafts:
    def __init__(
        self, model: Any, head: MultiTokenHead, cache: Cache, table: RowTable, operations: Operations, fuse: bool
    ) -> None:
        self._model, self._head = model, head.place(cache.device, cache.dtype)
        self._cache, self._table, self._operations = cache, table, operations
        experts = DecodeExperts(head.body, cache.dtype, with_kernels=operations.are_kernels, enabled=True)
        self._decoder = Decoder(head.body, cache, None, fuse, experts, first_layer=len(cache.data) - 1)
        self._latest = head.fusion.new_zeros(SLOTS, len(head.fusion))  # the head's result for each row
        self._hidden: list[Tensor] = []  # The model leaves its last hidden states here.
        self.weights_read = weights_read(head.body)[0] + head.fusion.numel()
        self.output_weights = model.get_output_embeddings().weight.numel()

    @contextmanager
    def installed(self) -> Iterator[Hashable]:
        """Yields what changes when graphs must be captured again."""
        self._latest.zero_()
        hook = self._model.get_decoder().register_forward_hook(lambda *call: self._hidden.append(call[-1][0]))
        try:
            with hook, self._decoder.installed() as fingerprint:
                yield fingerprint
        finally:
            self._hidden.clear()

    def after_prefill(self, prefixes: Sequence[Prefix], attention: PrefillAttention) -> None:
        following = [token for prefix in prefixes for token in (*prefix.tokens[1:], prefix.following)]
        inputs = self._inputs(upload(following, self._cache.device), self._hidden.pop().flatten(0, 1))
        self._decoder.hidden_states(inputs[None], attention.positions[None], attention, None)

    def after_step(self, step: Step, attention: Backend) -> None:
        """Once the step has advanced the rows."""
        following = self._table.text[step.slots, CONTEXT + step.numbers]
        results = self._pass(step, following, self._hidden.pop().flatten(0, 1), attention)
        is_last = (step.widths > 0) & (step.numbers + 1 == self._table[Field.FED][step.slots])
        self._latest[step.slots.where(is_last, EMPTY_SLOT)] = results.where(is_last[:, None], 0).to(self._latest.dtype)

    def draft(self, layout: Tensor, count: int) -> None:
        """Write `count` tokens behind the text of each row of a narrow layout. They use the next step's pages."""
        table = self._table
        step = self._operations.locate(table, layout, False)
        counts = table[Field.COUNT][step.slots]
        step = step._replace(widths=step.widths * (step.numbers == counts))
        table[Field.DRAFTED][step.slots] = counts.where(step.widths > 0, -1)
        results = self._latest[step.slots]
        for later in reversed(range(count)):
            output_head = self._model.get_output_embeddings()
            drawn, _ = self._operations.draw(table, step, output_head(results.to(output_head.weight.dtype)))
            places = step.slots, CONTEXT + step.numbers
            table.text[places] = tokens = drawn.int().where(step.widths > 0, table.text[places])
            if later:
                results = self._pass(step, tokens, results, self._operations.attention(self._cache, table, step))
                widths = step.widths * (step.numbers + 1 < table.config.max_new_tokens)
                step = step._replace(widths=widths, numbers=step.numbers + widths, positions=step.positions + widths)

    def _pass(self, step: Step, following: Tensor, hidden: Tensor, attention: Backend) -> Tensor:
        inputs = self._inputs(following, hidden)
        return self._decoder.hidden_states(inputs[:, None], step.positions[:, None], attention, step.widths)[:, 0]

    def _inputs(self, following: Tensor, hidden: Tensor) -> Tensor:
        return self._head.join(self._model.get_input_embeddings()(following), hidden)
