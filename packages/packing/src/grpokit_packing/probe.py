"""What the probe asks of packing: the model's own logits, no leak between rows, and positions from `position_ids`."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn

from grpokit_models import (
    Images,
    Reference,
    exact_attention,
    has_experts,
    logit_errors,
    probe_tokens,
    run_probe,
    stock_inputs,
    unwrap,
)
from grpokit_packing.interface import packed_attention
from grpokit_packing.packs import Pack, pack

_PROMPT_LENGTH = 5
_COMPLETION_LENGTH = 9
# How far two passes with the same arithmetic may differ, as a share of the effect of replacing the row's prompt.
_REPEATED = 1e-3


def probe_packing(model: nn.Module) -> str | None:
    """Return what went wrong, or None."""
    return run_probe(model, lambda: _check_packing(_Trial(model)))


def probe_images(model: nn.Module, images: Images) -> str | None:
    """Return how the logits after these images differ when packed, or None if only by rounding."""

    def check() -> str | None:
        tokens = probe_tokens(model, 1, _COMPLETION_LENGTH)
        placed, [row] = ((0, images),), tokens.tolist()
        ids = torch.tensor([[*images.token_ids, *row[:-1]]], device=tokens.device)

        def unpacked() -> Tensor:
            with exact_attention(model), stock_inputs(unwrap(model), ids, [placed]) as inputs:
                return model(**inputs, use_cache=False, logits_to_keep=len(row)).logits[0]

        reference = Reference.measure(model, unpacked, median=True)
        batch = pack([images.token_ids], [[row]], images=[[placed]])[0].to(tokens.device)
        with packed_attention(model):
            mismatch = reference.mismatch(model(**batch.model_inputs(), logits_to_keep=batch.predictors).logits[0])
        return mismatch and f"packed logits after an image differ from the model's own by {mismatch}"

    return run_probe(model, check)


def probe_change(model: nn.Module, change: Callable[[], AbstractContextManager[None]]) -> str | None:
    """Return how the model's packed logits differ inside `change()`, or None if only by rounding."""

    def check() -> str | None:
        trial = _Trial(model)
        reference = Reference.measure(model, trial.packed, median=True)
        with change():
            mismatch = reference.mismatch(trial.packed())
        return mismatch and f"they move the logits by {mismatch}"

    return run_probe(model, check)


class _Trial:
    """One completion, scored in different surroundings. Each method returns its logits."""

    def __init__(self, model: nn.Module) -> None:
        tokens = probe_tokens(model, 5, _PROMPT_LENGTH + _COMPLETION_LENGTH)
        self.model = model
        self.device = tokens.device
        self.prompts = tokens[:, :_PROMPT_LENGTH].tolist()
        self.row, *self.others = tokens[:, _PROMPT_LENGTH:].tolist()

    def unpacked(self) -> Tensor:
        ids = torch.tensor([self.prompts[0] + self.row[:-1]], device=self.device)
        with exact_attention(self.model):
            return self.model(input_ids=ids, use_cache=False).logits[0, -_COMPLETION_LENGTH:]

    def packed(self, *, prompt: int = 0, neighbours: int = 0) -> Tensor:
        prompts = [self.prompts[2 + neighbours], self.prompts[prompt]]
        completions = [[self.others[neighbours]], [self.others[2 + neighbours], self.row]]
        return self._score(pack(prompts, completions)[0].to(self.device))

    def alone(self, *, stride: int | None) -> Tensor:
        """Pack the row by itself, with its positions times `stride`, or with the positions left to the model."""
        batch = pack([self.prompts[0]], [[self.row]])[0].to(self.device)
        return self._score(batch, position_ids=None if stride is None else batch.position_ids * stride)

    def _score(self, batch: Pack, **overrides: Tensor | None) -> Tensor:
        with packed_attention(self.model):
            output = self.model(**batch.model_inputs() | overrides, logits_to_keep=batch.predictors)
        return output.logits[0, -_COMPLETION_LENGTH:]


def _check_packing(trial: _Trial) -> str | None:
    packed = trial.packed()
    if not packed.isfinite().all():
        return "its packed logits are not finite"
    reference = Reference.measure(trial.model, trial.unpacked, median=True)
    prompt_effect = logit_errors(trial.packed(prompt=1), packed).median()
    is_mixture = has_experts(trial.model)

    # Half-precision rounding can hide a leak or a wrong position, so these checks compare passes of equal shapes,
    # which repeat their arithmetic. Experts are the exception: their batches change with the neighbours.
    def differ(first: Tensor, second: Tensor) -> bool:
        errors = logit_errors(first, second)
        if is_mixture:
            return bool(errors.median() > reference.tolerance)
        return bool(errors.max() > _REPEATED * prompt_effect)

    if differ(trial.packed(neighbours=1), packed):
        return "a packed row's logits move with its neighbours"
    alone = trial.alone(stride=1)
    if torch.equal(trial.alone(stride=2), alone):
        return "it ignores position_ids"
    if differ(trial.alone(stride=None), alone):
        return "its own positions are not the position_ids 0, 1, 2 and so on"
    mismatch = reference.mismatch(packed)
    return mismatch and f"packed logits differ from the model's own by {mismatch}"
