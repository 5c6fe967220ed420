"""The state of the rows being decoded. It lives on the device at fixed addresses, so CUDA graphs can advance it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from grpokit_generation.config import SamplingConfig
from grpokit_generation.draws import draw, filtered_scores, logprobs_of

MAX_ROWS = 512
EMPTY_SEAT = MAX_ROWS  # Always done. It pads a batch to the size of a graph.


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
    """A row keeps one seat from admission to retirement. A step is given the seats to advance."""

    def __init__(self, config: SamplingConfig, vocab_size: int, device: torch.device) -> None:
        seats = MAX_ROWS + 1
        self.config = config
        self._fields = torch.zeros(len(Rows._fields), seats, dtype=torch.int64, device=device)
        self.rows = Rows(*self._fields)
        self.rows.done.fill_(1)
        self.tokens = torch.empty(seats, config.max_new_tokens, dtype=torch.int32, device=device)
        self.logprobs = torch.empty(seats, config.max_new_tokens, dtype=torch.float32, device=device)
        self.is_stop = torch.zeros(vocab_size, dtype=torch.bool, device=device)
        self.is_stop.index_fill_(0, upload(config.stop_token_ids, device), True)
        penalised = config.repetition_penalty != 1
        self.seen = torch.zeros(seats, vocab_size, dtype=torch.bool, device=device) if penalised else None

    def select(self, seats: Tensor) -> Rows:
        return Rows(*self._fields.index_select(1, seats))

    def seat(
        self, seats: Tensor, prompts: Sequence[Sequence[int]], starts: Sequence[tuple[int, int]], keys: Sequence[int]
    ) -> None:
        """Start rows that have drawn nothing yet. `starts` holds each one's prompt slot and own slot."""
        entries = [
            (0, len(prompt) - 1, prompt_start, len(prompt), own_start, 0, 0, key)
            for prompt, (prompt_start, own_start), key in zip(prompts, starts, keys, strict=True)
        ]
        self._fields.index_copy_(1, seats, upload(entries, seats.device).T)
        if self.seen is not None:
            owners = upload([row for row, prompt in enumerate(prompts) for _ in prompt], seats.device)
            tokens = upload([token for prompt in prompts for token in prompt], seats.device)
            self.seen.index_fill_(0, seats, False)
            self.seen.view(-1).index_fill_(0, seats[owners] * self.seen.shape[1] + tokens, True)

    def reopen(self, seats: Tensor, appended: Sequence[Sequence[int]]) -> None:
        """Let rows that are done draw again, after tokens that they did not draw. `tokens` does not record those."""
        lengths = upload([len(tokens) for tokens in appended], seats.device)
        self.rows.position.index_add_(0, seats, lengths)
        self.rows.count.index_add_(0, seats, lengths)
        self.rows.done.index_fill_(0, seats, 0)
        if self.seen is not None and any(appended):
            owners = upload([row for row, tokens in enumerate(appended) for _ in tokens], seats.device)
            ids = upload([token for tokens in appended for token in tokens], seats.device)
            self.seen.view(-1).index_fill_(0, seats[owners] * self.seen.shape[1] + ids, True)


def advance(table: RowTable, seats: Tensor, logits: Tensor) -> None:
    """Draw and append a token for each seat that is not done. The twin of `kernels.sampling.advance`."""
    config, rows = table.config, table.rows
    live = rows.done[seats] == 0
    if not live.all():
        seats, logits = seats[live], logits[live]
        if not len(seats):
            return
    logits = logits.float()
    counts = rows.count[seats]
    seen = None if table.seen is None else table.seen[seats]
    tokens = draw(filtered_scores(logits, seen, config), rows.key[seats], counts)
    table.tokens[seats, counts] = tokens.int()
    table.logprobs[seats, counts] = logprobs_of(tokens, logits, config.temperature)
    if table.seen is not None:
        table.seen[seats, tokens] = True
    rows.token[seats] = tokens
    rows.position[seats] += 1
    rows.count[seats] = counts + 1
    rows.done[seats] = (table.is_stop[tokens] | (counts + 1 == config.max_new_tokens)).long()
