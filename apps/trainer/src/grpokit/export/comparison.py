"""Compare what stock transformers loads from an export with the trained policy, and with the model before training."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig

from grpokit.export.blocks import computing_in_fp32
from grpokit.export.source import Source, initial_model
from grpokit.model.multimodal import auto_class
from grpokit.model.places import Model
from grpokit.model.tokenizer import load_tokenizer
from grpokit.reporting.html import log
from grpokit_models import unwrap

_TEXTS, _LENGTH = 8, 128
_CANDIDATES = 64  # at each position, the policy's likeliest tokens
_STAND_INS = [
    ("A train covers 180 km in 2 hours. How far does it go in 5?", "It goes 180 / 2 = 90 km an hour, so 450 km."),
    ("Write a Python function that reverses a string.", "def reverse(text):\n    return text[::-1]"),
    ("Why is the sky blue?", "Air scatters short wavelengths more than long ones, so blue light comes from all over."),
    ("Suggest a name for a bakery.", "How about The Early Crust? It is short, and says when to come."),
]


@dataclass(frozen=True)
class Survival:
    dtype: torch.dtype  # of the weights
    error: float  # the root mean square distance from the policy's log-probs
    kept: float | None  # the share of the training's shift, along its direction; None if there is no shift


@dataclass(frozen=True, kw_only=True)
class Comparison:
    tokens: int
    own_text: bool  # whether they are the run's
    baseline: str | None  # the name of the model that the shift is measured from
    shift: float | None  # the root mean square change of the log-probs
    rows: list[Survival]  # as written, and then in bf16


@dataclass(frozen=True)
class _Batch:
    ids: Tensor  # [texts, length]
    real: Tensor  # [texts, length], False on padding

    def logprobs(self, model: Model, rounding: torch.dtype = torch.float32) -> Tensor:
        """[tokens, vocabulary]. The padding is on the right, where no real token attends to it."""
        with computing_in_fp32(model, rounding):
            logits: Tensor = model(input_ids=self.ids, use_cache=False).logits[self.real]
        return logits.log_softmax(-1)


def compare(source: Source, folder: Path, dtype: torch.dtype) -> Comparison:
    """Each token counts by its probability under the policy, as it would in a sample."""
    policy, own = unwrap(source.loaded.model), _own_texts(source.folder)
    batch = _batch(source, own or _STAND_INS)
    scores = batch.logprobs(policy)
    policy_logprobs, candidates = scores.topk(min(_CANDIDATES, scores.shape[-1]))
    del scores
    weights = policy_logprobs.double().exp()

    def scored(model: Model, rounding: torch.dtype = torch.float32) -> Tensor:
        _share_constants(policy, model)
        return batch.logprobs(model, rounding).gather(1, candidates)

    def mean(values: Tensor) -> float:
        return float((weights * values).sum() / weights.sum())

    baseline, shift = None, None
    if source.start and (initial := initial_model(source)) is not None:
        baseline, shift = source.start.model.name, policy_logprobs - scored(unwrap(initial))
        del initial
    elif source.is_adapter:
        with source.loaded.model.disable_adapter():
            baseline, shift = source.loaded.origin.name, policy_logprobs - scored(policy)

    rows, written = [], _read_back(source, folder)
    for served in dict.fromkeys([dtype, torch.bfloat16]):
        error = scored(written, torch.float32 if served == dtype else served) - policy_logprobs
        kept = 1 + mean(error * shift) / mean(shift**2) if shift is not None and mean(shift**2) else None
        rows.append(Survival(served, mean(error**2) ** 0.5, kept))
    size = None if shift is None else mean(shift**2) ** 0.5
    return Comparison(tokens=len(weights), own_text=bool(own), baseline=baseline, shift=size, rows=rows)


def _own_texts(folder: Path) -> list[tuple[str, str]]:
    """The latest prompts in the run's log, each with a completion."""
    run = folder.resolve().parent if folder.resolve().name.startswith("checkpoint-") else folder
    with suppress(OSError, ValueError):
        records = [record for record in log.read(run / log.NAME).records if record["kind"] == "groups"]
        groups = [group for record in records for group in record["groups"]]
        return [(group["prompt"], member["text"]) for group in groups for member in group["members"][:1]][-_TEXTS:]
    return []


def _batch(source: Source, texts: list[tuple[str, str]]) -> _Batch:
    tokenizer = load_tokenizer(str(source.folder), source.args, None)
    positions = getattr(source.loaded.model.config.get_text_config(), "max_position_embeddings", None)
    length = min(_LENGTH, positions or _LENGTH)
    rows = []
    for prompt, completion in texts:
        if tokenizer.chat_template:
            chat = [{"role": "user", "content": prompt}]
            with suppress(Exception):  # A template may raise anything, and plain text serves too.
                prompt = str(tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True))
        ids = tokenizer.encode(prompt + completion, add_special_tokens=not tokenizer.chat_template)
        rows.append(torch.tensor(ids[:1] + ids[1:][1 - length :]))  # Models lean on their first token.
    real = pad_sequence([torch.ones_like(row, dtype=torch.bool) for row in rows], batch_first=True)
    return _Batch(pad_sequence(rows, batch_first=True), real)


def _read_back(source: Source, folder: Path) -> Model:
    trust = source.args.trust_remote_code
    config = AutoConfig.from_pretrained(folder, trust_remote_code=trust)
    attention = source.loaded.model.config.get_text_config()._attn_implementation
    model, report = auto_class(config).from_pretrained(
        folder, dtype="auto", trust_remote_code=trust, use_kernels=False, output_loading_info=True
    )
    if report["missing_keys"]:
        raise ValueError(
            f"transformers finds no {min(report['missing_keys'])} in the export, so none is kept. "
            f"Serve {source.folder} as it is."
        )
    if attention == "eager":
        model.set_attn_implementation(attention)
    return model


def _share_constants(policy: Model, model: Model) -> None:
    """Buffers that no file holds, such as Gemma's embedding scale, are rounded to the dtype of loading."""
    constants = dict(policy.named_non_persistent_buffers())
    for name, buffer in model.named_non_persistent_buffers():
        if name in constants and constants[name].shape == buffer.shape:
            buffer.data = constants[name]
