"""Compare a tiny packed forward pass with the model's own."""

from collections.abc import Iterator
from contextlib import contextmanager
from random import Random

import torch
from torch import Tensor, nn

from grpokit_packing.interface import attention_implementation, packed_attention, transformers_model
from grpokit_packing.packs import pack

# Errors are judged against the effect of replacing the row's own prompt. That effect is what a leak or a wrong
# position resembles, and it scales with the model, whether its weights are trained or random.
_AGREEMENT_FULL_PRECISION = 0.02
_AGREEMENT_HALF_PRECISION = 0.25
_LEAKAGE = 1e-3
_PROMPT, _COMPLETION = 5, 9


def probe(model: nn.Module) -> str | None:
    """Return what went wrong, or None. Modes and random generators are left as they were."""
    try:
        with torch.no_grad(), _evaluating(model):
            return _compare(model)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return f"a trial forward pass raised {type(error).__name__}: {error}"
    finally:
        # Weights that autocast cast without gradients must not be reused by the caller's next pass.
        torch.clear_autocast_cache()


def _compare(model: nn.Module) -> str | None:
    inner = transformers_model(model)
    embedding = inner.get_input_embeddings().weight
    vocabulary, random = range(inner.config.get_text_config().vocab_size), Random(0)
    prompts = [random.choices(vocabulary, k=_PROMPT) for _ in range(4)]
    row, *others = (random.choices(vocabulary, k=_COMPLETION) for _ in range(5))

    def packed(prompt: list[int], neighbours: int = 0, stride: int = 1) -> Tensor:
        completions = [[others[2 * neighbours]], [others[2 * neighbours + 1], row]]
        batch = pack([prompts[neighbours], prompt], completions)[0].to(embedding.device)
        inputs = batch.model_inputs() | {"position_ids": batch.position_ids * stride}
        with packed_attention(model):
            return model(**inputs, logits_to_keep=batch.predictors).logits[0, -_COMPLETION:].float()

    # Eager attention is the model's definition: SDPA drops a soft-cap in some transformers releases.
    with attention_implementation(model, "eager"):
        ids = torch.tensor([prompts[2] + row[:-1]], device=embedding.device)
        expected = model(input_ids=ids, use_cache=False).logits[0, -_COMPLETION:].float()
    actual = packed(prompts[2])
    # The first target is predicted by the prompt's own last token, so it says nothing about attention.
    effect = _distances(packed(prompts[3]), actual)[1:].median().item()

    # With the shapes unchanged, a dense model repeats its arithmetic exactly. Experts see other batch sizes when the
    # neighbours change, and the rounding that follows can reroute a token, so they are judged by the median.
    half = torch.finfo(embedding.dtype).bits < 32 or torch.is_autocast_enabled(embedding.device.type)
    agreement = _AGREEMENT_HALF_PRECISION if half else _AGREEMENT_FULL_PRECISION
    has_experts = any(hasattr(module, "num_experts") for module in inner.modules())
    moved = _distances(packed(prompts[2], neighbours=1), actual)
    leak, allowed = (moved.median().item(), agreement) if has_experts else (moved.max().item(), _LEAKAGE)
    if leak > allowed * effect:
        return f"a packed row's logits moved by {leak:.2g} with its neighbours (and by {effect:.2g} with its prompt)"
    if torch.equal(packed(prompts[2], stride=2), actual):
        return "it ignores position_ids"
    error = _distances(actual, expected).median().item()
    if not error <= agreement * effect:
        return f"packed logits are {error:.2g} from the model's own (another prompt moves them by {effect:.2g})"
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
