"""What the probe asks of the engine, and of `generate` on a batch: the model's own logits."""

import warnings
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import GenerationConfig

from grpokit_generation.config import SamplingConfig
from grpokit_generation.engine import Engine
from grpokit_generation.fallback import Batching, left_padded
from grpokit_generation.model_state import without_generation_defaults
from grpokit_generation.rows import upload
from grpokit_generation.support import Unsupported
from grpokit_models import Reference, exact_attention, probe_tokens, run_probe, unwrap

_PROMPT_LENGTHS = (6, 3)
# The padding is odd, as it would not show in a model that pools keys in windows if it filled a whole number of them.
_BATCH_WIDTH = 11
_PADDED_LENGTHS = (2, 8)
_DECODED = 2


class _Attempt(NamedTuple):
    engine: Engine | None
    failure: str | None

    @property
    def lost_graphs(self) -> str | None:
        return self.engine.graphs.obstacle if self.engine and self.engine.graphs else None


def proven_engine(
    model: Any, config: SamplingConfig, dtype: torch.dtype, autocast_dtype: torch.dtype | None
) -> tuple[Engine | None, str | None]:
    """The fastest engine that passes its probe, or the reason why there is none."""

    def attempt(fuse: bool) -> _Attempt:
        engine = None

        def check() -> str | None:
            nonlocal engine
            engine = Engine(unwrap(model), config, dtype, autocast_dtype, fuse)
            try:
                return _check_engine(engine, model)
            except Unsupported as error:
                return str(error)

        failure = run_probe(model, check)
        return _Attempt(engine, failure)

    best = attempt(fuse=True)
    trouble = best.failure or best.lost_graphs
    if trouble and best.engine and best.engine.decoder.fused:
        plain = attempt(fuse=False)
        # Graphs are worth more than the fused step.
        if best.failure or not (plain.failure or plain.lost_graphs):
            warnings.warn(f"Decoding runs the model's own modules, not the faster fused step: {trouble}", stacklevel=4)
            best = plain
    return (None, best.failure) if best.failure else (best.engine, None)


def _check_engine(engine: Engine, model: Any) -> str | None:
    """Prefill two prompts, decode given tokens and try a graph."""
    tokens = probe_tokens(model, len(_PROMPT_LENGTHS), max(_PROMPT_LENGTHS) + _DECODED)

    def own_logits() -> Tensor:
        logits = _plain_logits(model, tokens)
        rows = torch.stack([logits[row, length - 1 : length + _DECODED] for row, length in enumerate(_PROMPT_LENGTHS)])
        return torch.cat([rows[:, :1], rows], dim=1)  # The engine prefills twice.

    with exact_attention(model):
        reference = Reference.measure(model, own_logits)
    if reference.logits.shape[-1] != len(engine.table.is_stop):
        return "the model's logits do not have the size that its config gives"
    with engine.decoder.installed() as fingerprint:
        with engine.cache.allocated(tokens.numel()):
            mismatch = reference.mismatch(_forced_logits(engine, tokens))
        if mismatch:
            return f"the engine's logits differ from the model's own by {mismatch}"
        engine.prepare_graphs(1, fingerprint)
    return None


def _plain_logits(model: Any, tokens: Tensor) -> Tensor:
    return model(input_ids=tokens, attention_mask=torch.ones_like(tokens), use_cache=False, return_dict=True).logits


def _forced_logits(engine: Engine, tokens: Tensor) -> Tensor:
    count, width = tokens.shape
    prompts = [row[:length] for row, length in zip(tokens.tolist(), _PROMPT_LENGTHS, strict=True)]
    starts = [(row * width, row * width + length) for row, length in enumerate(_PROMPT_LENGTHS)]
    # The first goes through the model's modules, and the second is fused if it can be.
    logits = [engine.decoder.prefill(prompts, [start for start, _ in starts]) for _ in range(2)]
    batch_slots = upload(range(count), engine.device)
    engine.table.start(batch_slots, prompts, starts, [0] * count)
    rows = engine.table.select(batch_slots)
    for _ in range(_DECODED):
        rows.position.add_(1)
        rows.token.copy_(tokens[batch_slots, rows.position])
        logits.append(engine.decoder.decode(rows))
    return torch.stack(logits, dim=1)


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
