"""What the probe asks of the engine, and of `generate` on a batch: the model's own logits."""

import sys
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import GenerationConfig

from grpokit_generation.completion import Transcript
from grpokit_generation.config import MAX_DRAFT, SamplingConfig
from grpokit_generation.engine import Engine
from grpokit_generation.fallback import Batching, left_padded
from grpokit_generation.model_state import without_generation_defaults
from grpokit_generation.rows import EMPTY_SLOT, Field, Row
from grpokit_generation.scheduler import Prefix, Request, Scheduler
from grpokit_generation.steps import Step, lay_out
from grpokit_generation.stops import Stops
from grpokit_generation.support import Unsupported
from grpokit_generation.transfers import upload
from grpokit_models import (
    MultiTokenHead,
    Placed,
    Reference,
    exact_attention,
    probe_tokens,
    run_probe,
    stock_inputs,
    unwrap,
)

_PROMPT_LENGTHS = (6, 3)
# The padding is odd, as it would not show in a model that pools keys in windows if it filled a whole number of them.
_BATCH_WIDTH = 11
_PADDED_LENGTHS = (2, 8)
_WIDTHS = (1, 2, 1)  # of the steps that are tried


class _Attempt(NamedTuple):
    engine: Engine | None
    failure: str | None
    unfused: str | None = None  # why it goes without the fused step

    @property
    def lost_graphs(self) -> str | None:
        return self.engine.graphs.obstacle if self.engine and self.engine.graphs else None


def proven_engine(
    model: Any,
    config: SamplingConfig,
    dtype: torch.dtype,
    autocast_dtype: torch.dtype | None,
    record_routes: bool,
    head: MultiTokenHead | None = None,
) -> tuple[Engine | None, str | None]:
    """The fastest engine that passes its probe, or the reason why there is none."""

    def attempt(fuse: bool, serve_experts: bool, head: MultiTokenHead | None = None) -> _Attempt:
        engine = None

        def check() -> str | None:
            nonlocal engine
            engine = Engine(unwrap(model), config, dtype, autocast_dtype, fuse, serve_experts, record_routes, head)
            try:
                return _check_engine(engine, model)
            except Unsupported as error:
                return str(error)

        failure = run_probe(model, check)
        return _Attempt(engine, failure)

    def fused_if_sound(serve_experts: bool) -> _Attempt:
        first = attempt(True, serve_experts)
        trouble = first.failure or first.lost_graphs
        if trouble and first.engine and first.engine.decoder.fused:
            plain = attempt(False, serve_experts)
            # Graphs are worth more than the fused step.
            if first.failure or not (plain.failure or plain.lost_graphs):
                return plain._replace(unfused=trouble)
        return first

    best = fused_if_sound(serve_experts=True)
    if best.failure and best.engine and best.engine.decoder.experts.served:
        stock = fused_if_sound(serve_experts=False)
        if not stock.failure:
            warnings.warn(f"Decoding runs the model's own experts, which is slower: {best.failure}", stacklevel=4)
        best = stock
    if head and best.engine and not best.failure:
        drafting = attempt(best.unfused is None, best.engine.decoder.experts.served, head)
        if trouble := drafting.failure or (not best.lost_graphs and drafting.lost_graphs):
            warnings.warn(f"Decoding runs without the multi-token head: {trouble}", stacklevel=4)
        else:
            best = best._replace(engine=drafting.engine)
    if best.unfused:
        warnings.warn(f"Decoding runs the model's own modules, not the faster fused step: {best.unfused}", stacklevel=4)
    if best.engine:
        experts = best.engine.decoder.experts
        experts.enabled = experts.served  # What the probe has not seen stays off.
    return (None, best.failure) if best.failure else (best.engine, None)


def _check_engine(engine: Engine, model: Any) -> str | None:
    """Prefill two prompts, feed them given tokens in narrow and wide steps, and try a graph."""
    fed = sum(_WIDTHS)
    tokens = probe_tokens(model, len(_PROMPT_LENGTHS), max(_PROMPT_LENGTHS) + fed - 1)

    def own_logits() -> Tensor:
        logits = _plain_logits(model, tokens)
        return torch.stack([logits[row, length - 1 :][:fed] for row, length in enumerate(_PROMPT_LENGTHS)])

    with exact_attention(model):
        reference = Reference.measure(model, own_logits)
    if reference.logits.shape[-1] != len(engine.table.is_stop):
        return "the model's logits do not have the size that its config gives"
    with engine.rollout(max(_PROMPT_LENGTHS), fed, len(tokens), sys.maxsize) as scheduler:
        if mismatch := reference.mismatch(_forced_logits(engine, scheduler, tokens, _PROMPT_LENGTHS)):
            return f"the engine's logits differ from the model's own by {mismatch}"
        engine.prepare(1)
        if engine.head_drafts:
            engine.run([(EMPTY_SLOT, 1 + MAX_DRAFT)], 1, drafts=MAX_DRAFT, try_drafts=False)
    return None


def _plain_logits(model: Any, tokens: Tensor) -> Tensor:
    return model(input_ids=tokens, attention_mask=torch.ones_like(tokens), use_cache=False, return_dict=True).logits


def reason_against_images(engine: Engine, model: Any, prompt: Sequence[int], placed: Placed) -> str | None:
    """Why the engine cannot take such a prompt, or None."""
    fed = sum(_WIDTHS)

    def check() -> str | None:
        tokens = torch.cat([upload([prompt], engine.device), probe_tokens(model, 1, fed - 1)], dim=1)

        def own_logits() -> Tensor:
            with exact_attention(model), stock_inputs(unwrap(model), tokens, [placed]) as inputs:
                return model(**inputs, use_cache=False, logits_to_keep=fed).logits

        reference = Reference.measure(model, own_logits, median=True)
        with engine.rollout(len(prompt), fed, 1, sys.maxsize) as scheduler:
            mismatch = reference.mismatch(_forced_logits(engine, scheduler, tokens, [len(prompt)], placed))
        return mismatch and f"the engine's logits after an image differ from the model's own by {mismatch}"

    return run_probe(model, check)


def _forced_logits(
    engine: Engine, scheduler: Scheduler, tokens: Tensor, lengths: Sequence[int], placed: Placed = ()
) -> Tensor:
    stops = Stops(SamplingConfig(max_new_tokens=1), None)
    for number, (row, length) in enumerate(zip(tokens.tolist(), lengths, strict=True)):
        prefix = Prefix(number, row[: length - 1], row[length - 1], placed)
        scheduler.waiting.append(Request(prefix, 0, Transcript(row[:length], 0, 1, stops)))
    requests, prefixes = scheduler.admit()
    scheduler.reserve(dict.fromkeys(requests, sum(_WIDTHS)))
    engine.cache.grow(scheduler.pages.sizes)
    engine.cache.map_pages(scheduler.new_entries())
    for _ in range(2):  # The first goes through the model's modules, and the second is fused if it can be.
        engine.prefill(prefixes)
    engine.table.load([Row(one.slot, one.prefix.number, 0, one.transcript, one.prefix.shift) for one in requests])

    logits, first = [], 0
    for width in _WIDTHS:
        layout = lay_out([(request.slot, width) for request in requests], width * len(requests))
        slots, offsets, widths = upload(layout, engine.device)
        positions = engine.table[Field.SHARED][slots] + first + offsets
        given = tokens.gather(1, positions.view(len(requests), width)).flatten()
        step = Step(slots, offsets, widths, first + offsets, given, positions, wide=width > 1)
        first += width
        with engine.verifying(step) as found:  # A row's further tokens are drafts, and they hold.
            engine.table[Field.COUNT][slots] = engine.table[Field.FED][slots] = first
        logits.append(found.unflatten(0, (len(requests), width)))
    return torch.cat(logits, dim=1)


def safe_batching(model: Any) -> Batching:
    """The widest batching under which `generate` agrees with the model's forward.

    Some models read masked padding or count positions from it, and some recurrent ones mix the rows of a batch.
    """
    if all(run_probe(model, partial(_check_batch, model, length)) is None for length in _PADDED_LENGTHS):
        return Batching.PADDED
    if run_probe(model, partial(_check_batch, model, _BATCH_WIDTH)) is None:
        return Batching.EQUAL_LENGTHS
    return Batching.ONE_ROW


def _check_batch(model: Any, length: int) -> str | None:
    """Sample from a prompt of `length` tokens beside a longer or equal one."""
    tokens = probe_tokens(model, 2, _BATCH_WIDTH)
    first, second = tokens.tolist()
    settings = GenerationConfig(max_new_tokens=2, output_logits=True, return_dict_in_generate=True, pad_token_id=0)
    with without_generation_defaults(model):
        output = model.generate(**left_padded([first, second[:length]], tokens.device), generation_config=settings)
    unpadded = output.sequences[1:, -length - 2 : -1]
    reference = Reference.measure(model, lambda: _plain_logits(model, unpadded)[0, -2:])
    return reference.mismatch(torch.stack(output.logits)[:, 1])
