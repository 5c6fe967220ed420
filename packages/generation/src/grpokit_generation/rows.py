"""The state of the rows being decoded. It lives on the device at fixed addresses, so CUDA graphs can advance it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from grpokit_generation.config import SamplingConfig
from grpokit_generation.draws import draw, filtered_scores, logprobs_of

MAX_ROWS = 512
EMPTY_BATCH_SLOT = MAX_ROWS  # Always done. It pads a batch to the size of a graph.


def upload(values: Sequence[Any], device: torch.device) -> Tensor:
    """Integers to the device, without waiting for the work queued there."""
    host = torch.tensor(values, dtype=torch.int64, device="cpu")
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host.to(device)


class Rows(NamedTuple):
    """Parallel int64 vectors, one entry a row."""

    token: Tensor  # The newest token, which the next step feeds to the model.
    position: Tensor  # That token's position, counted from the start of the prompt.
    prompt_start: Tensor  # The first cache slot of the prompt, shared by the group.
    prompt_length: Tensor
    own_start: Tensor  # The first cache slot of the row's own tokens.
    count: Tensor  # type: ignore[assignment]  # Tokens drawn so far.
    done: Tensor
    key: Tensor  # The source of the row's randomness.


class RowTable:
    """A row keeps one batch slot from admission to retirement. A step is given the batch slots to advance."""

    def __init__(self, config: SamplingConfig, vocab_size: int, device: torch.device) -> None:
        size = MAX_ROWS + 1
        self.config = config
        self._fields = torch.zeros(len(Rows._fields), size, dtype=torch.int64, device=device)
        self.rows = Rows(*self._fields)
        self.rows.done.fill_(1)
        self.tokens = torch.empty(size, config.max_new_tokens, dtype=torch.int32, device=device)
        self.logprobs = torch.empty(size, config.max_new_tokens, dtype=torch.float32, device=device)
        self.is_stop = torch.zeros(vocab_size, dtype=torch.bool, device=device)
        self.is_stop.index_fill_(0, upload(config.stop_token_ids, device), True)
        penalised = config.repetition_penalty != 1
        self.seen = torch.zeros(size, vocab_size, dtype=torch.bool, device=device) if penalised else None

    def select(self, batch_slots: Tensor) -> Rows:
        return Rows(*self._fields.index_select(1, batch_slots))

    def outputs(self, batch_slots: Tensor) -> list[Tensor]:
        """Copies of the rows' token counts, tokens and log-probs."""
        return [output.index_select(0, batch_slots) for output in (self.rows.count, self.tokens, self.logprobs)]

    def start(
        self,
        batch_slots: Tensor,
        prompts: Sequence[Sequence[int]],
        starts: Sequence[tuple[int, int]],
        keys: Sequence[int],
    ) -> None:
        """Start rows that have drawn nothing yet. `starts` holds each one's `prompt_start` and `own_start`."""
        entries = [
            (0, len(prompt) - 1, prompt_start, len(prompt), own_start, 0, 0, key)
            for prompt, (prompt_start, own_start), key in zip(prompts, starts, keys, strict=True)
        ]
        self._fields.index_copy_(1, batch_slots, upload(entries, batch_slots.device).T)
        if self.seen is not None:
            self.seen.index_fill_(0, batch_slots, False)
            _mark_seen(self.seen, batch_slots, prompts)

    def reopen(self, batch_slots: Tensor, appended: Sequence[Sequence[int]]) -> None:
        """Let rows that are done draw again, after tokens that they did not draw. `tokens` does not record those."""
        lengths = upload([len(tokens) for tokens in appended], batch_slots.device)
        self.rows.position.index_add_(0, batch_slots, lengths)
        self.rows.count.index_add_(0, batch_slots, lengths)
        self.rows.done.index_fill_(0, batch_slots, 0)
        if self.seen is not None and any(appended):
            _mark_seen(self.seen, batch_slots, appended)


def _mark_seen(seen: Tensor, batch_slots: Tensor, texts: Sequence[Sequence[int]]) -> None:
    owners = upload([row for row, text in enumerate(texts) for _ in text], batch_slots.device)
    tokens = upload([token for text in texts for token in text], batch_slots.device)
    seen.view(-1).index_fill_(0, batch_slots[owners] * seen.shape[1] + tokens, True)


def advance(table: RowTable, batch_slots: Tensor, logits: Tensor) -> None:
    """Draw and append a token for each batch slot that is not done. The twin of `kernels.sampling.advance`."""
    config, rows = table.config, table.rows
    live = rows.done[batch_slots] == 0
    if not live.all():
        batch_slots, logits = batch_slots[live], logits[live]
        if not len(batch_slots):
            return
    logits = logits.float()
    counts = rows.count[batch_slots]
    seen = None if table.seen is None else table.seen[batch_slots]
    tokens = draw(filtered_scores(logits, seen, config), rows.key[batch_slots], counts)
    table.tokens[batch_slots, counts] = tokens.int()
    table.logprobs[batch_slots, counts] = logprobs_of(tokens, logits, config.temperature)
    if table.seen is not None:
        table.seen[batch_slots, tokens] = True
    rows.token[batch_slots] = tokens
    rows.position[batch_slots] += 1
    rows.count[batch_slots] = counts + 1
    rows.done[batch_slots] = (table.is_stop[tokens] | (counts + 1 == config.max_new_tokens)).long()
