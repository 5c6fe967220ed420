"""Compare a tiny packed forward pass with the model's own."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from random import Random

import torch
from torch import Tensor, nn

from grpokit_packing.interface import attention_implementation, packed_attention, transformers_model
from grpokit_packing.packs import Pack, pack

# Errors are judged against the effect of replacing the row's own prompt. That effect scales with the model,
# whether its weights are trained or random.
_ROUNDING_FULL_PRECISION = 0.02
_ROUNDING_HALF_PRECISION = 0.4
_REPEATED = 1e-3
_PROMPT, _COMPLETION = 5, 9


def probe(model: nn.Module) -> str | None:
    """Return what went wrong, or None. Modes and random generators are left as they were."""
    return _run(model, _compare)


def probe_change(model: nn.Module, change: Callable[[], AbstractContextManager[None]]) -> str | None:
    """Return how the model's packed logits differ inside `change()`, or None if only by rounding."""

    def compare(trial: _Trial) -> str | None:
        expected = trial.packed()
        effect = _distances(trial.packed(prompt=1), expected).median().item()
        with change():
            error = _distances(trial.packed(), expected).median().item()
        if error <= effect * trial.rounding:
            return None
        return f"they move the logits by {error:.2g} (another prompt moves them by {effect:.2g})"

    return _run(model, compare)


def _run(model: nn.Module, compare: Callable[["_Trial"], str | None]) -> str | None:
    try:
        with torch.no_grad(), _evaluating(model):
            return compare(_Trial(model))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return f"a trial forward pass raised {type(error).__name__}: {error}"
    finally:
        # Weights that autocast cast without gradients must not be reused by the caller's next pass.
        torch.clear_autocast_cache()


class _Trial:
    """One completion, scored in different surroundings. Each method returns its logits."""

    def __init__(self, model: nn.Module) -> None:
        inner = transformers_model(model)
        self.model, self.config = model, inner.config.get_text_config()
        weight = inner.get_input_embeddings().weight
        self.device = weight.device
        half = torch.finfo(weight.dtype).bits < 32 or torch.is_autocast_enabled(self.device.type)
        self.rounding = _ROUNDING_HALF_PRECISION if half else _ROUNDING_FULL_PRECISION
        self.has_experts = any(hasattr(module, "num_experts") for module in inner.modules())
        vocabulary, random = range(self.config.vocab_size), Random(0)
        self.prompts = [random.choices(vocabulary, k=_PROMPT) for _ in range(4)]
        self.row, *self.others = (random.choices(vocabulary, k=_COMPLETION) for _ in range(5))

    def unpacked(self) -> Tensor:
        ids = torch.tensor([self.prompts[0] + self.row[:-1]], device=self.device)
        # SDPA has no soft-cap. It is otherwise the better reference, as eager rounds large scores to half precision.
        name = "eager" if getattr(self.config, "attn_logit_softcapping", None) else "sdpa"
        with attention_implementation(self.model, name):
            return self.model(input_ids=ids, use_cache=False).logits[0, -_COMPLETION:].float()

    def packed(self, *, prompt: int = 0, neighbours: int = 0) -> Tensor:
        completions = [[self.others[neighbours]], [self.others[2 + neighbours], self.row]]
        return self._score(pack([self.prompts[2 + neighbours], self.prompts[prompt]], completions)[0].to(self.device))

    def alone(self, *, stride: int | None) -> Tensor:
        """Pack the row by itself, with its positions times `stride`, or with the positions left to the model."""
        batch = pack([self.prompts[0]], [[self.row]])[0].to(self.device)
        return self._score(batch, position_ids=None if stride is None else batch.position_ids * stride)

    def _score(self, batch: Pack, **overrides: Tensor | None) -> Tensor:
        with packed_attention(self.model):
            output = self.model(**batch.model_inputs() | overrides, logits_to_keep=batch.predictors)
        return output.logits[0, -_COMPLETION:].float()


def _compare(trial: _Trial) -> str | None:
    actual = trial.packed()
    if not actual.isfinite().all():
        return "its packed logits are not finite"
    effect = _distances(trial.packed(prompt=1), actual).median().item()
    scale = f"(another prompt moves them by {effect:.2g})"
    rounding = effect * trial.rounding

    # Half-precision rounding can hide a leak or a wrong position, so these checks compare passes of equal shapes,
    # which repeat their arithmetic. Experts are the exception: their batches change with the neighbours.
    moved = _distances(trial.packed(neighbours=1), actual)
    leak, allowed = (moved.median(), rounding) if trial.has_experts else (moved.max(), effect * _REPEATED)
    if leak > allowed:
        return f"a packed row's logits move by {leak.item():.2g} with its neighbours {scale}"
    alone = trial.alone(stride=1)
    if torch.equal(trial.alone(stride=2), alone):
        return "it ignores position_ids"
    if _distances(trial.alone(stride=None), alone).median() > (rounding if trial.has_experts else effect * _REPEATED):
        return "its own positions are not the position_ids 0, 1, 2 and so on"

    error = _distances(actual, trial.unpacked()).median().item()
    if not error <= rounding:
        return f"packed logits are {error:.2g} from the model's own {scale}"
    return None


def _distances(first: Tensor, second: Tensor) -> Tensor:
    """For each token, how far apart two sets of logits are, leaving out the shift that a softmax ignores."""
    return (first - second).std(-1)


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    for module, _ in modes:
        module.training = False
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training
