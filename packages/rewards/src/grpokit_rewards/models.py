"""Score completions with a sequence-classification model. torch and transformers load when one is built."""

import logging
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from .loading import load_classifier, load_tokenizer

logger = logging.getLogger("grpokit.rewards")

Encoded = dict[str, list[int]]  # what the tokenizer gives for one text

_ONE_AT_A_TIME = threading.Lock()  # Threads would multiply the memory, and tokenizers keep state.


class RewardModel:
    """A reward function whose score is a classifier's first logit on the prompt and the completion together.

    Args:
        model: A Hub id, a folder or a model. A model gets eval mode, the tokenizer's pad token and no Hub kernels.
        tokenizer: Default: the one stored with the model.
        device: Where to move the model, unless a device map has placed it.
        autocast_dtype: The dtype of mixed precision, if any.
        max_batch_tokens: The most tokens in a forward pass, padding included. A longer text goes alone.
        chat_template_kwargs: For the tokenizer's chat template.
        model_kwargs: For `from_pretrained`. Hub kernels are off unless these hold `use_kernels` or `kernel_config`.

    Attributes:
        tokenizer: The tokenizer in use, whether it was given or loaded with the model.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any = None,
        *,
        device: Any = None,
        autocast_dtype: Any = None,
        max_batch_tokens: int = 16_384,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        model_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        if isinstance(model, str | os.PathLike):
            model = load_classifier(os.fspath(model), model_kwargs or {})
        elif getattr(model, "use_kernels", False) and hasattr(model, "reset_kernels"):
            model.reset_kernels()  # On a GPU, any change of mode would make transformers fetch Hub kernels.
        if not hasattr(model, "config"):
            raise TypeError(
                f"{type(model).__name__} is not a transformers model. Load one with "
                "AutoModelForSequenceClassification, or call it inside a reward function."
            )
        self.__name__ = Path(model.config.name_or_path).name or type(model).__name__
        self.tokenizer = load_tokenizer(model.config.name_or_path, tokenizer, model_kwargs or {})
        self._model, self._autocast_dtype, self._max_batch_tokens = model, autocast_dtype, max_batch_tokens
        self._template_kwargs = dict(chat_template_kwargs or {})
        self._warned_of_length = False
        if device is not None and not getattr(model, "hf_device_map", None):
            model.to(device)

        # A decoder scores the last token that is not the config's pad token, so both must agree on which that is.
        config = model.config.get_text_config()
        pads = (self.tokenizer.pad_token_id, self.tokenizer.eos_token_id, getattr(config, "pad_token_id", None))
        self._pad = config.pad_token_id = next((token for token in pads if token is not None), None)
        config.use_cache = False
        self._positions, self._positions_end = _positions(model)
        self._can_pad = self._probe() and not _rescales_positions(config)

    def __call__(self, prompts: Sequence[Any], completions: Sequence[Any], **kwargs: Any) -> list[float | None]:
        scores: dict[int, float] = {}
        with _ONE_AT_A_TIME:
            rows = [self._encode(self._text(*pair)) for pair in zip(prompts, completions, strict=True)]
            for batch in self._batches([len(row["input_ids"]) for row in rows]):
                scores.update(zip(batch, self._logits([rows[i] for i in batch])[:, 0].tolist(), strict=True))
        return [scores.get(i) for i in range(len(rows))]

    def _text(self, prompt: Any, completion: Any) -> str:
        if isinstance(prompt, str):
            return prompt + completion
        if self.tokenizer.chat_template is None and "chat_template" not in self._template_kwargs:
            raise ValueError(
                f"The prompts are chat messages, but the reward model {self.__name__!r} has no chat template. "
                "Use text prompts, or give it a tokenizer that has one."
            )
        options = {**self._template_kwargs, "tokenize": False}
        return self.tokenizer.apply_chat_template(list(map(_text_only, [*prompt, *completion])), **options)

    def _encode(self, text: str) -> Encoded:
        row = dict(self.tokenizer(text, add_special_tokens=False, return_attention_mask=True, verbose=False))
        excess = len(row["input_ids"]) - self._positions if self._positions else 0
        if excess <= 0:
            return row
        if not self._warned_of_length:
            self._warned_of_length = True
            logger.warning(
                "A text of %d tokens exceeds the %d positions of the reward model %r, %s.",
                *(len(row["input_ids"]), self._positions, self.__name__),
                "so such texts lose their start" if self._positions_end else "whose scores there may be poor",
            )
        if not self._positions_end:
            return row
        kept = int(row["input_ids"][0] in self.tokenizer.all_special_ids)  # An encoder scores at its opening token.
        return {name: values[:kept] + values[kept + excess :] for name, values in row.items()}

    def _batches(self, lengths: Sequence[int]) -> Iterator[list[int]]:
        batch: list[int] = []
        for i in sorted((i for i, length in enumerate(lengths) if length), key=lambda i: -lengths[i]):
            width = lengths[batch[0] if batch else i]
            fits = (len(batch) + 1) * width <= self._max_batch_tokens and (self._can_pad or lengths[i] == width)
            if batch and (not fits or self._pad is None):
                yield batch
                batch = []
            batch.append(i)
        if batch:
            yield batch

    def _logits(self, rows: Sequence[Encoded]) -> Any:
        import torch

        device, width = self._model.device, max(len(row["input_ids"]) for row in rows)

        def padded(name: str) -> torch.Tensor:
            fill = self._pad if name == "input_ids" else 0
            return torch.tensor([row[name] + [fill] * (width - len(row[name])) for row in rows], device=device)

        mixed = self._autocast_dtype is not None
        with torch.no_grad(), torch.autocast(device.type, self._autocast_dtype, mixed, cache_enabled=False):
            return getattr(self._model.eval()(**{name: padded(name) for name in rows[0]}), "logits", None)

    def _probe(self) -> bool:
        """Check that the model is a classifier, and return whether padding leaves its score alone."""
        import torch

        length = min(24, self._positions or 24)
        ids = [i for i in range(length + len(self.tokenizer.all_special_ids)) if i != self._pad]
        ids = [i % len(self.tokenizer) for i in ids if i not in self.tokenizer.all_special_ids][:length]
        ending = [] if self.tokenizer.eos_token_id is None else [self.tokenizer.eos_token_id]  # BART scores there.
        short, long = (
            {"input_ids": row, "attention_mask": [1] * len(row)} for row in (ids[:3] + ending, ids[1:] + ending)
        )
        alone = self._logits([short])
        if alone is None or alone.ndim != 2:
            raise TypeError(
                f"The reward model {self.__name__!r} is a {type(self._model).__name__}, which gives no score for a "
                "whole text. Load it with AutoModelForSequenceClassification."
            )
        if alone.shape[1] > 1:
            logger.warning("The reward model %r has %d labels. The first is the reward.", self.__name__, alone.shape[1])
        if self._pad is None:
            return False
        tolerance = max(1e-5, 4 * torch.finfo(alone.dtype).eps)
        return torch.allclose(self._logits([short, long])[0], alone[0], rtol=tolerance, atol=tolerance)


def _positions(model: Any) -> tuple[int | None, bool]:
    """How many positions the model has, and whether they are a table that ends there."""
    config = model.config.get_text_config()
    count = getattr(config, "max_position_embeddings", None)
    if not count or count < 0:
        return None, False
    if getattr(config, "rope_parameters", None) or not getattr(config, "position_biased_input", True):
        return count, False
    for name, module in model.named_modules():
        if name.endswith("position_embeddings") and getattr(module, "padding_idx", None) is not None:
            return count - module.padding_idx - 1, True  # RoBERTa counts from after its padding index.
    return count, True


def _rescales_positions(config: Any) -> bool:
    """Such rotary embeddings change with the longest row of a batch, at lengths that no probe reaches."""
    rope = str(getattr(config, "rope_parameters", None))
    return "dynamic" in rope or "longrope" in rope


def _text_only(message: dict[str, Any]) -> dict[str, Any]:
    """A reward model reads no images, and its template may read no blocks."""
    if not isinstance(blocks := message.get("content"), list):
        return message
    return {**message, "content": "".join(block.get("text") or "" for block in blocks)}
