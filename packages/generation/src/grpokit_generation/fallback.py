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
from grpokit_generation.draws import draw, logprobs_of, row_key
from grpokit_generation.model_state import language_model, without_generation_defaults
from grpokit_generation.rows import upload


class Batching(Enum):
    """Which prompts may share a call of `generate`."""

    PADDED = auto()
    EQUAL_LENGTHS = auto()
    ONE_ROW = auto()


class _Recorder:
    """Draws from what `generate`'s processors leave, and keeps one token and one log-prob a row and step."""

    def __init__(self, keys: Tensor, temperature: float) -> None:
        self._keys = keys
        self._temperature = temperature
        self.tokens: list[Tensor] = []
        self.logprobs: list[Tensor] = []

    def decoding_loop(
        self, model: Any, input_ids: Tensor, logits_processor: Any, generation_config: Any, **model_kwargs: Any
    ) -> Any:
        """A `custom_generate`: the only place that sees the logits both before and after all processors."""

        def choose(input_ids: Tensor, logits: Tensor) -> Tensor:
            scores = logits_processor(input_ids, logits.clone())
            tokens = draw(scores, self._keys, torch.full_like(self._keys, len(self.tokens)))
            self.tokens.append(tokens)
            self.logprobs.append(logprobs_of(tokens, logits, self._temperature))
            return torch.full_like(scores, -math.inf).scatter_(1, tokens[:, None], 0.0)

        generation_config.do_sample = False  # The loop now takes our token, and leaves the global generator alone.
        processors = LogitsProcessorList([choose])
        return model._sample(input_ids, processors, generation_config=generation_config, **model_kwargs)


def _batches(lengths: list[int], new_tokens: int, slots: int, max_rows: int, batching: Batching) -> Iterator[list[int]]:
    order = sorted(range(len(lengths)), key=lambda row: -lengths[row])
    while order:
        longest = lengths[order[0]]
        size = 1 if batching is Batching.ONE_ROW else min(max_rows, slots // (longest + new_tokens))
        batch = [row for row in order[:size] if batching is Batching.PADDED or lengths[row] == longest]
        yield batch
        order = order[len(batch) :]


def left_padded(prompts: Sequence[Sequence[int]], device: torch.device) -> dict[str, Tensor]:
    longest = max(map(len, prompts))
    # Penalties look at the padding too, so each row is padded with a token that it holds anyway.
    tokens = [[prompt[0]] * (longest - len(prompt)) + list(prompt) for prompt in prompts]
    mask = [[0] * (longest - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    return {"input_ids": upload(tokens, device), "attention_mask": upload(mask, device)}


def _generate(
    model: Any, config: SamplingConfig, prompts: list[Sequence[int]], keys: list[int]
) -> Iterator[Completion]:
    device = language_model(model).device
    settings = config.to_generation_config()
    settings.pad_token_id = config.stop_token_ids[0] if config.stop_token_ids else 0
    if settings.disable_compile is None:
        settings.disable_compile = settings.compile_config is None  # Every new shape would compile again.
    recorder = _Recorder(upload(keys, device), config.temperature)
    model.generate(**left_padded(prompts, device), generation_config=settings, custom_generate=recorder.decoding_loop)
    stops = set(config.stop_token_ids)
    drawn, logprobs = (torch.stack(steps[: config.max_new_tokens], 1) for steps in (recorder.tokens, recorder.logprobs))
    for ids, values in zip(drawn.tolist(), logprobs.tolist(), strict=True):
        length = next((index + 1 for index, token in enumerate(ids) if token in stops), len(ids))
        yield Completion(tuple(ids[:length]), tuple(values[:length]), finished=ids[length - 1] in stops)


def sample_with_generate(
    model: Any,
    config: SamplingConfig,
    prompts: Sequence[Sequence[int]],
    group_size: int,
    seeds: Sequence[int],
    batching: Batching,
    *,
    slots: int,
    max_rows: int,
) -> list[Completion]:
    """Every prompt's completions in one flat list, in batches whose caches hold at most `slots` tokens."""
    rows = [prompt for prompt in prompts for _ in range(group_size)]
    keys = [row_key(seed, member) for seed in seeds for member in range(group_size)]
    completions: dict[int, Completion] = {}
    with without_generation_defaults(model):
        for batch in _batches([len(row) for row in rows], config.max_new_tokens, slots, max_rows, batching):
            sampled = _generate(model, config, [rows[row] for row in batch], [keys[row] for row in batch])
            completions.update(zip(batch, sampled, strict=True))
    return [completions[row] for row in range(len(rows))]
