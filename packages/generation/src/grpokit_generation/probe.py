"""Tiny comparisons of a shortcut with the model's own forward."""

import warnings
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from grpokit_generation.config import SamplingConfig
from grpokit_generation.engine import Engine
from grpokit_generation.fallback import Batching, left_padded
from grpokit_generation.model_state import attention_set_to, language_model, without_generation_defaults
from grpokit_generation.rows import upload
from grpokit_generation.support import Unsupported, is_eight_bit

_PROMPT_LENGTHS = (6, 3)
_DECODED = 2
_NOISE_MARGIN = 3
_MOST_TOLERANCE = 0.5
_INT8_STEP = 2**-7  # 8-bit layers round their inputs too, whatever the model's type.
_LEAST_TOLERANCE = 1e-3
_LEAST_GPU_TOLERANCE = 0.01  # A GPU may be set to multiply float32 in TF32.


def _relative_error(logits: Tensor, expected: Tensor) -> float:
    """The largest over all positions, in units of the logits' spread there."""
    logits, expected = logits.float(), expected.float()
    spread = (expected - expected.mean(-1, keepdim=True)).norm(dim=-1).clamp(min=1e-12)
    return float(((logits - expected).norm(dim=-1) / spread).max())


def _tokens(model: Any, rows: int, length: int) -> Tensor:
    # The start of a vocabulary is trained text, and its end may be untrained padding.
    vocab = min(model.config.get_text_config().vocab_size, 2000)
    generator = torch.Generator().manual_seed(0)
    return torch.randint(vocab, (rows, length), generator=generator, device="cpu").to(model.device)


def _own_logits(model: Any, tokens: Tensor, dtype: torch.dtype) -> tuple[Tensor, float]:
    """The model's logits, and how far from them a right answer may lie.

    Rounding alone moves a trained model's bfloat16 logits by up to a tenth of their spread, and other models' by far
    less. So the noise is measured, by changing the embeddings in their last bit.
    """
    last_bit = torch.finfo(dtype).eps
    if any(map(is_eight_bit, model.modules())):
        last_bit = max(last_bit, _INT8_STEP)

    def run() -> Tensor:
        return model(input_ids=tokens, attention_mask=torch.ones_like(tokens), use_cache=False, return_dict=True).logits

    def jitter(module: Any, inputs: Any, embeddings: Tensor) -> Tensor:
        signs = 1 - 2 * (torch.arange(embeddings.shape[-1], device=embeddings.device) % 2)
        return embeddings + embeddings * signs * last_bit

    logits = run()
    with language_model(model).get_input_embeddings().register_forward_hook(jitter):
        noise = _relative_error(run(), logits)
    least = _LEAST_TOLERANCE if tokens.is_cpu else _LEAST_GPU_TOLERANCE
    return logits, max(least, min(_NOISE_MARGIN * noise, _MOST_TOLERANCE))


def proven_engine(
    model: Any, config: SamplingConfig, dtype: torch.dtype, autocast_dtype: torch.dtype | None
) -> tuple[Engine | None, str | None]:
    """The fastest engine that passes its probe, or the reason why there is none."""

    def attempt(fuse: bool) -> tuple[Engine | None, str | None]:
        engine = None
        try:
            engine = Engine(language_model(model), config, dtype, autocast_dtype, fuse)
            _check_engine(engine, model)
        except torch.OutOfMemoryError:
            raise
        except Unsupported as error:
            return engine, str(error)
        except Exception as error:  # Patched models and Triton's compiler fail in any way they like.
            return engine, f"the engine failed on this model: {error!r:.300}"
        return engine, None

    engine, reason = attempt(fuse=True)
    lost_graphs = engine.graphs.obstacle if engine and engine.graphs else None
    if engine and engine.decoder.fused and (reason or lost_graphs):
        plain, plain_reason = attempt(fuse=False)
        # Graphs are worth more than the fused step.
        if reason or (plain and not plain_reason and not plain.no_graphs_reason):
            message = f"Decoding runs the model's own modules, not the faster fused step: {reason or lost_graphs}"
            warnings.warn(message, stacklevel=4)
            engine, reason = plain, plain_reason
    return None if reason else engine, reason


def _check_engine(engine: Engine, model: Any) -> None:
    """Prefill two prompts, decode given tokens and try a graph. Raises `Unsupported` if the engine is off."""
    width = max(_PROMPT_LENGTHS) + _DECODED
    tokens = _tokens(language_model(model), len(_PROMPT_LENGTHS), width)
    # SDPA drops the soft-cap in some transformers releases. Without a cap it is the more exact of the two.
    capped = getattr(language_model(model).config.get_text_config(), "attn_logit_softcapping", None)
    with attention_set_to(model.modules(), "eager") if capped else nullcontext():
        own, tolerance = _own_logits(model, tokens, engine.cache.dtype)
    expected = torch.stack([own[row, length - 1 : length + _DECODED] for row, length in enumerate(_PROMPT_LENGTHS)])
    expected = torch.cat([expected[:, :1], expected], dim=1)
    if expected.shape[-1] != len(engine.table.is_stop):
        raise Unsupported("the model's logits do not have the size that its config gives")
    with engine.decoder.installed() as fingerprint:
        with engine.cache.allocated(tokens.numel()):
            logits = _forced_logits(engine, tokens)
        error = _relative_error(logits, expected)
        if not error <= tolerance:
            raise Unsupported(f"the engine's logits differ from the model's own by {error:.2g}, above {tolerance:.2g}")
        engine.prepare_graphs(1, fingerprint)


def _forced_logits(engine: Engine, tokens: Tensor) -> Tensor:
    count, width = tokens.shape
    prompts = [row[:length] for row, length in zip(tokens.tolist(), _PROMPT_LENGTHS, strict=True)]
    starts = [(row * width, row * width + length) for row, length in enumerate(_PROMPT_LENGTHS)]
    # The first goes through the model's modules, and the second is fused if it can be.
    logits = [engine.decoder.prefill(prompts, [start for start, _ in starts]) for _ in range(2)]
    seats = upload(range(count), engine.device)
    engine.table.seat(seats, prompts, starts, [0] * count)
    rows = engine.table.select(seats)
    for _ in range(_DECODED):
        rows.position.add_(1)
        rows.token.copy_(tokens[seats, rows.position])
        logits.append(engine.decoder.decode(rows))
    return torch.stack(logits, dim=1)


def safe_batching(model: Any, dtype: torch.dtype) -> Batching:
    """The widest batching under which `generate` agrees with the model's forward.

    Some models read masked padding or count positions from it, and some recurrent ones mix the rows of a batch.
    """
    for batching, length in ((Batching.PADDED, 2), (Batching.EQUAL_LENGTHS, max(_PROMPT_LENGTHS))):
        try:
            if _agrees_in_a_batch(model, length, dtype):
                return batching
        except torch.OutOfMemoryError:
            raise
        except Exception:  # A model that cannot run such a batch may still run a narrower one.
            continue
    return Batching.ONE_ROW


def _agrees_in_a_batch(model: Any, length: int, dtype: torch.dtype) -> bool:
    """Whether a prompt of `length` tokens gets the model's own logits beside one of the probe's longest."""
    inner = language_model(model)
    first, second = _tokens(inner, 2, max(_PROMPT_LENGTHS)).tolist()
    settings = GenerationConfig(max_new_tokens=2, output_logits=True, return_dict_in_generate=True, pad_token_id=0)
    with without_generation_defaults(model):
        output = model.generate(**left_padded([first, second[:length]], inner.device), generation_config=settings)
    own, tolerance = _own_logits(model, output.sequences[1:, -length - 2 : -1], dtype)
    return _relative_error(torch.stack(output.logits)[:, 1], own[0, -2:]) <= tolerance
