"""The state of the rows being decoded. It lives on the device at fixed addresses, so CUDA graphs can advance it."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from grpokit_generation.completion import Transcript
from grpokit_generation.config import MAX_DRAFT, SamplingConfig
from grpokit_generation.transfers import Download, upload

MAX_ROWS = 512
EMPTY_SLOT = MAX_ROWS  # Always done. It pads a step to the size of a graph.
SLOTS = MAX_ROWS + 1
CONTEXT = 512  # Tokens of the prompt that stand before a row's completion in `RowTable.text`.
RECENT = 16  # The most tokens that a row draws between two reports.


class Field(IntEnum):
    """Where each number stands in a row's record. Own token 0 is the prompt's last, and draws the first new one."""

    FED = 0  # Own tokens that the cache holds.
    COUNT = 1  # Tokens in the completion, which is also the number of the newest own token.
    DONE = 2
    SHARED = 3  # Tokens of the prompt that the group shares.
    GROUP = 4  # Its prompt's number, plus 1. It is 0 in a slot that this rollout has not used.
    DRAFTED = 5  # The count at which its drafts were written.
    TRIES = 6  # How often a first draft was compared with the draw,
    HITS = 7  # and how often they were equal.
    GUESSED = 8  # Up to this count, the text behind the completion was drawn after a wrong draft.
    TOKENS = 9  # The newest ones, each at its index modulo `RECENT`.
    LOGPROBS = TOKENS + RECENT  # The bits of their float32 values.


RECORD = Field.LOGPROBS + RECENT


class Row(NamedTuple):
    """What the host knows of a row that joins the batch."""

    slot: int
    group: int
    fed: int
    transcript: Transcript
    shift: int = 0  # from a token's index to its position, after images


class RowTable:
    def __init__(self, config: SamplingConfig, vocab_size: int, device: torch.device) -> None:
        self.config = config
        self.records = torch.zeros(SLOTS, RECORD, dtype=torch.int32, device=device)
        self.keys = torch.zeros(SLOTS, dtype=torch.int64, device=device)
        self.shifts = torch.zeros(SLOTS, dtype=torch.int64, device=device)
        # The end of the prompt, the completion, and drafts of its next tokens.
        self.text = torch.zeros(SLOTS, CONTEXT + config.max_new_tokens + MAX_DRAFT, dtype=torch.int32, device=device)
        self.is_stop = torch.zeros(vocab_size, dtype=torch.bool, device=device)
        self.is_stop.index_fill_(0, upload(config.stop_token_ids, device), True)
        penalised = config.repetition_penalty != 1
        self.seen = torch.zeros(SLOTS, vocab_size, dtype=torch.bool, device=device) if penalised else None
        self.clear()

    def __getitem__(self, field: Field) -> Tensor:
        return self.records[:, field]

    def clear(self) -> None:
        """Drafts from an earlier rollout would change this one's batches, and so its rounding."""
        self.text.zero_()
        self.records.zero_()
        self[Field.DONE].fill_(1)

    def load(self, rows: Sequence[Row]) -> None:
        device = self.records.device
        slots = upload([row.slot for row in rows], device)
        records = np.zeros((len(rows), RECORD), dtype=np.int32)
        text = np.zeros((len(rows), CONTEXT + max(len(row.transcript.tokens) for row in rows)), dtype=np.int32)
        for record, line, (_, group, fed, transcript, _) in zip(records, text, rows, strict=True):
            record[[Field.FED, Field.COUNT, Field.DRAFTED]] = fed, len(transcript.tokens), -1
            record[[Field.SHARED, Field.GROUP]] = len(transcript.prompt) - 1, group + 1
            context = transcript.prompt[-CONTEXT:]
            line[CONTEXT - len(context) : CONTEXT] = context
            line[CONTEXT : CONTEXT + len(transcript.tokens)] = transcript.tokens
        self.records.index_copy_(0, slots, upload(records, device, torch.int32))
        self.text[:, : text.shape[1]].index_copy_(0, slots, upload(text, device, torch.int32))
        self.keys.index_copy_(0, slots, upload([row.transcript.key for row in rows], device))
        self.shifts.index_copy_(0, slots, upload([row.shift for row in rows], device))
        if self.seen is not None:
            vocab_size = self.seen.shape[1]
            seen = [row.slot * vocab_size + np.array([*row.transcript.prompt, *row.transcript.tokens]) for row in rows]
            self.seen.index_fill_(0, slots, False)
            self.seen.view(-1).index_fill_(0, upload(np.concatenate(seen), device), True)


class Progress(NamedTuple):
    """A row's record on the host."""

    fields: list[int]
    recent_logprobs: list[float]

    def since(self, count: int) -> tuple[list[int], list[float]]:
        """The tokens that were drawn after the first `count`, and their log-probs."""
        places = [index % RECENT for index in range(count, self.fields[Field.COUNT])]
        tokens = self.fields[Field.TOKENS :]
        return [tokens[place] for place in places], [self.recent_logprobs[place] for place in places]


class Report:
    """The rows' records at this point of the device's queue."""

    def __init__(self, table: RowTable) -> None:
        self._download = Download(table.records)

    def wait(self, slots: list[int]) -> list[Progress]:
        records = self._download.wait().numpy()[slots]
        logprobs = records[:, Field.LOGPROBS :].view(np.float32)
        return list(map(Progress, records[:, : Field.LOGPROBS].tolist(), logprobs.tolist()))
