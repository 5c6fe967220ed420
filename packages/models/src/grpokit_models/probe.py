"""Comparing a fast path with the model's own forward pass, on a few tokens."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from grpokit_models.describe import describe
from grpokit_models.linear import is_eight_bit
from grpokit_models.patching import attention_implementation, eval_mode, unwrap
from grpokit_models.spec import Attention
from grpokit_models.stock_fla import without_fla

# Tolerances are in the units of `logit_errors`.
_NOISE_MARGIN = 3
_MAX_TOLERANCE = 0.5
_MIN_CPU_TOLERANCE = 1e-3
_MIN_GPU_TOLERANCE = 0.01  # A GPU may be set to multiply float32 in TF32.
_INT8_STEP = 2**-7  # 8-bit layers round their inputs too, whatever the model's type.
_TRAINED_TOKENS = 2000  # The start of a vocabulary is trained text, and its end may be untrained padding.


def run_probe(model: nn.Module, check: Callable[[], str | None]) -> str | None:
    """Run `check` in eval mode without gradients. Returns its reason against a fast path, or the error it raised."""
    try:
        with torch.no_grad(), eval_mode(model), without_fla(model).active():
            return check()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Patched models and Triton's compiler fail in any way they like.
        return f"a trial forward pass raised {type(error).__name__}: {error!s:.300}"
    finally:
        # Weights that autocast cast without gradients must not be reused by the caller's next pass.
        torch.clear_autocast_cache()


def probe_tokens(model: nn.Module, rows: int, length: int) -> Tensor:
    """The same random ids at every call, on the model's device. The global generator is not used."""
    inner = unwrap(model)
    vocab_size = min(inner.config.get_text_config().vocab_size, _TRAINED_TOKENS)
    generator = torch.Generator().manual_seed(0)
    return torch.randint(vocab_size, (rows, length), generator=generator, device="cpu").to(inner.device)


def exact_attention(model: nn.Module) -> AbstractContextManager[None]:
    """The attention to compare with. Eager rounds large scores to half precision, but SDPA has no cap or sink."""
    mixers = [layer.mixer for layer in describe(unwrap(model).config).layers]
    beyond_sdpa = any(isinstance(mixer, Attention) and (mixer.softcap or mixer.sinks) for mixer in mixers)
    return attention_implementation(model, "eager" if beyond_sdpa else "sdpa")


@dataclass(frozen=True)
class Reference:
    """The model's own logits, and how far from them a right answer may lie."""

    logits: Tensor  # [..., vocabulary]
    tolerance: float
    median: bool  # Whether the median position counts, or else the worst.

    @classmethod
    def measure(cls, model: nn.Module, forward: Callable[[], Tensor], *, median: bool = False) -> "Reference":
        """Call `forward` for the logits, and again with the embeddings changed in their last bit.

        Rounding alone moves a trained model's bfloat16 logits by up to a tenth of their spread, and other models' by
        far less. So the tolerance follows the measured noise. With experts the median always counts, as rounding can
        send a token to other experts.
        """
        last_bit = rounding_of(model)

        def jitter(module: nn.Module, inputs: object, embeddings: Tensor) -> Tensor:
            signs = 1 - 2 * (torch.arange(embeddings.shape[-1], device=embeddings.device) % 2)
            return embeddings + embeddings * signs * last_bit

        logits = forward()
        with unwrap(model).get_input_embeddings().register_forward_hook(jitter):
            jittered = forward()
        median = median or any(hasattr(module, "num_experts") for module in model.modules())
        noise = _summary(logit_errors(jittered, logits), median)
        least = _MIN_CPU_TOLERANCE if logits.is_cpu else _MIN_GPU_TOLERANCE
        tolerance = max(least, min(_NOISE_MARGIN * noise, _MAX_TOLERANCE))
        return cls(logits, tolerance, median)

    def mismatch(self, logits: Tensor) -> str | None:
        """None if rounding explains the difference, or else words that can follow "they differ by"."""
        error = _summary(logit_errors(logits, self.logits), self.median)
        if error <= self.tolerance:
            return None
        return f"{error:.2g} of their spread, where rounding explains {self.tolerance:.2g}"


def _summary(errors: Tensor, median: bool) -> float:
    return float(errors.quantile(0.5) if median else errors.max())


def logit_errors(logits: Tensor, expected: Tensor) -> Tensor:
    """For each position, in units of the expected logits' spread. A shift, which the softmax ignores, counts as 0."""
    logits, expected = logits.float(), expected.float()
    return (logits - expected).std(-1) / expected.std(-1).clamp(min=1e-12)


def rounding_of(model: nn.Module) -> float:
    """The relative step of the coarsest arithmetic in a forward pass, under the present autocast."""
    inner = unwrap(model)
    steps = [torch.finfo(inner.dtype).eps]
    if inner.dtype != torch.float64 and torch.is_autocast_enabled(inner.device.type):
        steps.append(torch.finfo(torch.get_autocast_dtype(inner.device.type)).eps)
    for module in inner.modules():
        if is_eight_bit(module):
            steps.append(_INT8_STEP)
        elif isinstance(dtype := vars(module).get("compute_dtype"), torch.dtype):  # a 4-bit layer
            steps.append(torch.finfo(dtype).eps)
    return max(steps)
