"""Sampling through transformers' `generate`, with the engine's randomness and log-probs."""

import math
from collections.abc import Iterable, Iterator, Sequence
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList, StoppingCriteriaList

from grpokit_generation.completion import Transcript
from grpokit_generation.config import SamplingConfig
from grpokit_generation.draws import draw, logprobs_of
from grpokit_generation.model_state import without_generation_defaults
from grpokit_generation.transfers import upload
from grpokit_generation.turns import Turns
from grpokit_models import Placed, stock_inputs, unwrap


class Batching(Enum):
    """Which prompts may share a call of `generate`."""

    PADDED = auto()
    EQUAL_LENGTHS = auto()
    ONE_ROW = auto()


class _Recorder:
    """Draws from what `generate`'s processors leave, and writes each token and its log-prob to its row's transcript."""

    def __init__(self, rows: Sequence[Transcript], temperature: float, device: torch.device) -> None:
        self._rows = rows
        self._temperature = temperature
        self._keys = upload([row.key for row in rows], device)
        self._counts = upload([len(row.tokens) for row in rows], device)

    def decoding_loop(
        self, model: Any, input_ids: Tensor, logits_processor: Any, generation_config: Any, **model_kwargs: Any
    ) -> Any:
        """A `custom_generate`: the only place that sees the logits both before and after all processors."""

        def choose(input_ids: Tensor, logits: Tensor) -> Tensor:
            scores = logits_processor(input_ids, logits.clone())
            tokens = draw(scores, self._keys, self._counts)
            self._counts += 1
            logprobs = logprobs_of(tokens, logits, self._temperature)
            for row, token, logprob in zip(self._rows, tokens.tolist(), logprobs.tolist(), strict=True):
                if not row.turn_is_over:
                    row.add_sampled([token], [logprob])
            return torch.full_like(scores, -math.inf).scatter_(1, tokens[:, None], 0.0)

        generation_config.do_sample = False  # The loop now takes our token, and leaves the global generator alone.
        processors = LogitsProcessorList([choose])
        return model._sample(input_ids, processors, generation_config=generation_config, **model_kwargs)

    def have_ended(self, input_ids: Tensor, scores: object, **_: object) -> Tensor:
        return torch.tensor([row.turn_is_over for row in self._rows], device=input_ids.device)


def _batches(
    lengths: list[int], rooms: list[int], cache_slots: int, max_rows: int, batching: Batching, positions: float
) -> Iterator[list[int]]:
    """A batch's longest row may run for as long as its roomiest, and must still fit the cache and the `positions`."""
    order = sorted(range(len(lengths)), key=lambda row: -lengths[row])
    if batching is Batching.ONE_ROW:
        max_rows = 1
    while order:
        batch = order[:1]
        longest = lengths[order[0]]
        room = rooms[order[0]]
        for row in order[1:max_rows]:
            width = longest + max(room, rooms[row])
            alike = batching is Batching.PADDED or lengths[row] == longest
            if not alike or (len(batch) + 1) * width > cache_slots or (rooms[row] > room and width > positions):
                break
            batch.append(row)
            room = width - longest
        yield batch
        order = order[len(batch) :]


def _alike(rows: Iterable[Transcript]) -> list[list[Transcript]]:
    """Rows with images share a batch only if it needs no padding, of tokens or of pixels."""
    kinds: dict[tuple[Placed, int], list[Transcript]] = {}
    for row in rows:
        kinds.setdefault((row.images, len(row.prompt) + len(row.tokens) if row.images else 0), []).append(row)
    return list(kinds.values())


def left_padded(prompts: Sequence[Sequence[int]], device: torch.device) -> dict[str, Tensor]:
    longest = max(map(len, prompts))
    # Penalties look at the padding too, so each row is padded with a token that it holds anyway.
    tokens = [[prompt[0]] * (longest - len(prompt)) + list(prompt) for prompt in prompts]
    mask = [[0] * (longest - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    return {"input_ids": upload(tokens, device), "attention_mask": upload(mask, device)}


def _generate(model: Any, config: SamplingConfig, rows: list[Transcript]) -> None:
    device = unwrap(model).device
    settings = config.to_generation_config()
    settings.max_new_tokens = max(row.room for row in rows)
    settings.stop_strings = None  # transformers would also find one that starts before the turn.
    settings.pad_token_id = config.stop_token_ids[0] if config.stop_token_ids else 0
    if settings.disable_compile is None:
        settings.disable_compile = settings.compile_config is None  # Every new shape would compile again.
    recorder = _Recorder(rows, config.temperature, device)
    text = left_padded([[*row.prompt, *row.tokens] for row in rows], device)
    with stock_inputs(unwrap(model), text["input_ids"], [row.images for row in rows]) as inputs:
        model.generate(
            **text | inputs,
            generation_config=settings,
            stopping_criteria=StoppingCriteriaList([recorder.have_ended]),
            custom_generate=recorder.decoding_loop,
        )


def sample_with_generate(
    model: Any, config: SamplingConfig, turns: Turns, batching: Batching, *, cache_slots: int, max_rows: int
) -> None:
    """Sample turn after turn, in batches whose caches hold at most `cache_slots` tokens."""
    positions = getattr(unwrap(model).config.get_text_config(), "max_position_embeddings", None) or math.inf
    keys = [(prompt, member) for prompt, group in enumerate(turns.groups) for member in range(len(group))]
    while keys:
        with without_generation_defaults(model):
            for rows in _alike(map(turns.transcript, keys)):
                lengths = [len(row.prompt) + len(row.tokens) for row in rows]
                for batch in _batches(lengths, [row.room for row in rows], cache_slots, max_rows, batching, positions):
                    _generate(model, config, [rows[index] for index in batch])
        for key in keys:
            turns.end_turn(key)
        keys = []
        while turns.paused:  # One large batch is faster than a small one for each response.
            turns.tick()
            keys += [key for key, goes_on in turns.take_responses(idle=True).items() if goes_on]
        keys.sort()
