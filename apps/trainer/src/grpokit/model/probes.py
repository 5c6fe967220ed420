"""Start-up checks of fast paths against the model's own forward pass. The engine and the packer bring their own."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from grpokit.model.forward import completion_hidden, completion_logits, unwrapped
from grpokit.model.layer_kernels import LayerKernels, liger_gap, record_liger
from grpokit.model.padding import pad
from grpokit.model.places import Model
from grpokit.records import Padded
from grpokit_loss import Head, UnsupportedError, head_of, token_logprobs

# Far past any soft-cap in use, so that a cap which the head's description lacks cannot hide in its linear range.
_LARGE_LOGIT = 200.0


@torch.no_grad()
def proven_head(model: Model, backend: str) -> Head:
    """The model's head, if the fused operator reproduces its log-probs. Raises `UnsupportedError` with the reason."""
    head = head_of(model)
    inputs = _sample_inputs(model)
    try:
        hidden = completion_hidden(model, inputs)
    except (RuntimeError, IndexError, ValueError) as error:
        raise UnsupportedError(f"its hidden states cannot be intercepted ({error})") from error
    reach = float(torch.nn.functional.linear(hidden.to(head.weight.dtype), head.weight).abs().max()) * head.logit_scale
    for gain in (1.0, min(_LARGE_LOGIT / max(reach, 1e-6), 1e3)):
        with model.get_output_embeddings().register_forward_pre_hook(lambda _, args, gain=gain: (args[0] * gain,)):
            logits = completion_logits(model, inputs).float()
        token_ids = logits.argmin(-1)
        expected = logits.log_softmax(-1).amin(-1)
        actual = token_logprobs(hidden * gain, head, token_ids, backend=backend).logprobs
        error_size = float((actual - expected).abs().max())
        if not error_size <= 4 * _rounding(model) * float(logits.abs().max()) + 1e-4:
            raise UnsupportedError(f"its log-probs differ from the fused head's by {error_size:.2g}")
    return head


@torch.no_grad()
def proven_layer_kernels(model: Model, options: Mapping[str, Any]) -> LayerKernels:
    """Liger's layers, if the model's logits stay the same with them. Raises `UnsupportedError` with the reason."""
    if gap := liger_gap(unwrapped(model).config.model_type):
        raise UnsupportedError(gap)
    inputs = _sample_inputs(model)
    expected = completion_logits(model, inputs)
    try:
        kernels = record_liger(unwrapped(model), options)
        with kernels.active(), _quiet("liger_kernel.backends.registry"):  # It lists the backends of other hardware.
            actual = completion_logits(model, inputs)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Liger follows transformers at a distance, and a mismatch can raise anything.
        raise UnsupportedError(f"they fail on this model ({type(error).__name__}: {error})") from error
    # In bf16, rounding alone moves some trained models' logits by a tenth and others' by far less. So it is measured,
    # by changing the embeddings in their last bit.
    with model.get_input_embeddings().register_forward_hook(lambda _, __, output: _jittered(output, _rounding(model))):
        noise = _distance(completion_logits(model, inputs), expected)
    if not (distance := _distance(actual, expected)) <= min(3 * noise + _rounding(model), 0.5):
        raise UnsupportedError(f"they change this model's logits by {distance:.1%}")
    return kernels


@contextmanager
def _quiet(name: str) -> Iterator[None]:
    logger = logging.getLogger(name)
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def _sample_inputs(model: Model) -> Padded:
    vocabulary = model.get_input_embeddings().weight.shape[0]
    rows = torch.randint(vocabulary, (2, 12), generator=torch.Generator().manual_seed(0)).tolist()
    return pad([row[:4] for row in rows], [row[4:] for row in rows]).to(model.device)


def _jittered(values: Tensor, share: float) -> Tensor:
    signs = 1 - 2 * (torch.arange(values.shape[-1], device=values.device) % 2)
    return values + values * signs * share


def _distance(logits: Tensor, expected: Tensor) -> float:
    """In units of the expected logits' spread. A shift of all logits changes no probability, and does not count."""
    return float((logits.float() - expected.float()).std(-1).norm() / expected.float().std(-1).norm())


def _rounding(model: Model) -> float:
    """The relative rounding of the coarsest arithmetic in play. fp32 counts as TF32, which GPUs may substitute."""
    device = model.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else model.dtype
    return max(torch.finfo(dtype).eps, torch.finfo(model.dtype).eps, torch.finfo(torch.float16).eps)
