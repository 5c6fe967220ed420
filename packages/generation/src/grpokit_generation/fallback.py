"""Sampling through transformers' `generate`, with the engine's randomness and log-probs."""

import math
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList

from grpokit_generation.completion import Completion
from grpokit_generation.config import SamplingConfig
from grpokit_generation.draws import Seed, draw, logprobs_of, row_key
from grpokit_generation.model_state import without_generation_defaults
from grpokit_generation.rows import upload
from grpokit_generation.turns import Key, Turns
from grpokit_models import unwrap


class Batching(Enum):
    """Which prompts may share a call of `generate`."""

    PADDED = auto()
    EQUAL_LENGTHS = auto()
    ONE_ROW = auto()


class _Recorder:
    """Draws from what `generate`'s processors leave, and keeps one token and one log-prob a row and step."""

    def __init__(self, keys: Tensor, counts: Tensor, config: SamplingConfig) -> None:
        """`counts` says how many tokens of its completion each row holds already."""
        self._keys = keys
        self._counts = counts
        self._config = config
        self.tokens: list[Tensor] = []
        self.logprobs: list[Tensor] = []

    def decoding_loop(
        self, model: Any, input_ids: Tensor, logits_processor: Any, generation_config: Any, **model_kwargs: Any
    ) -> Any:
        """A `custom_generate`: the only place that sees the logits both before and after all processors."""

        def choose(input_ids: Tensor, logits: Tensor) -> Tensor:
            scores = logits_processor(input_ids, logits.clone())
            counts = self._counts + len(self.tokens)
            tokens = draw(scores, self._keys, counts)
            self.tokens.append(tokens)
            self.logprobs.append(logprobs_of(tokens, logits, self._config.temperature))
            if stops := self._config.stop_token_ids:  # A row that is full must not keep the batch going.
                tokens = tokens.masked_fill(counts >= self._config.max_new_tokens, stops[0])
            return torch.full_like(scores, -math.inf).scatter_(1, tokens[:, None], 0.0)

        generation_config.do_sample = False  # The loop now takes our token, and leaves the global generator alone.
        processors = LogitsProcessorList([choose])
        return model._sample(input_ids, processors, generation_config=generation_config, **model_kwargs)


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


def left_padded(prompts: Sequence[Sequence[int]], device: torch.device) -> dict[str, Tensor]:
    longest = max(map(len, prompts))
    # Penalties look at the padding too, so each row is padded with a token that it holds anyway.
    tokens = [[prompt[0]] * (longest - len(prompt)) + list(prompt) for prompt in prompts]
    mask = [[0] * (longest - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    return {"input_ids": upload(tokens, device), "attention_mask": upload(mask, device)}


def _generate(
    model: Any, config: SamplingConfig, prompts: list[Sequence[int]], keys: list[int], counts: list[int]
) -> Iterator[Completion]:
    device = unwrap(model).device
    settings = config.to_generation_config()
    settings.max_new_tokens = config.max_new_tokens - min(counts)
    settings.pad_token_id = config.stop_token_ids[0] if config.stop_token_ids else 0
    if settings.disable_compile is None:
        settings.disable_compile = settings.compile_config is None  # Every new shape would compile again.
    recorder = _Recorder(upload(keys, device), upload(counts, device), config)
    model.generate(**left_padded(prompts, device), generation_config=settings, custom_generate=recorder.decoding_loop)
    stops = set(config.stop_token_ids)
    drawn, logprobs = (torch.stack(steps[: config.max_new_tokens], 1) for steps in (recorder.tokens, recorder.logprobs))
    for row, values, count in zip(drawn.tolist(), logprobs.tolist(), counts, strict=True):
        ids = row[: config.max_new_tokens - count]
        length = next((index + 1 for index, token in enumerate(ids) if token in stops), len(ids))
        yield Completion(tuple(ids[:length]), tuple(values[:length]), finished=ids[length - 1] in stops)


def sample_with_generate(
    model: Any,
    config: SamplingConfig,
    prompts: Sequence[Sequence[int]],
    group_size: int,
    seeds: Sequence[Seed],
    batching: Batching,
    turns: Turns | None,
    *,
    cache_slots: int,
    max_rows: int,
) -> list[Completion]:
    """Every prompt's completions in one flat list, in batches whose caches hold at most `cache_slots` tokens."""
    positions = getattr(unwrap(model).config.get_text_config(), "max_position_embeddings", None) or math.inf

    def sample_turn(rows: list[Key]) -> dict[Key, Completion]:
        written = [() if turns is None else turns.tokens(row) for row in rows]
        inputs = [[*prompts[prompt], *tokens] for (prompt, _), tokens in zip(rows, written, strict=True)]
        keys = [row_key(seeds[prompt], member) for prompt, member in rows]
        lengths = [len(tokens) for tokens in inputs]
        rooms = [config.max_new_tokens - len(tokens) for tokens in written]
        sampled: dict[Key, Completion] = {}
        with without_generation_defaults(model):
            for batch in _batches(lengths, rooms, cache_slots, max_rows, batching, positions):
                counts = [len(written[i]) for i in batch]
                completions = _generate(model, config, [inputs[i] for i in batch], [keys[i] for i in batch], counts)
                sampled.update(zip([rows[i] for i in batch], completions, strict=True))
        return {row: sampled[row] for row in rows}

    rows = [(prompt, member) for prompt in range(len(prompts)) for member in range(group_size)]
    if turns is None:
        return list(sample_turn(rows).values())
    while rows:
        rows = list(turns.end({row: (new.token_ids, new.sampler_logprobs) for row, new in sample_turn(rows).items()}))
    return turns.completions()
