"""Start-up checks of the fused head and of Liger's layers. The engine and the packer bring their own."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec

import torch

from grpokit.model.forward import completion_hidden, completion_logits
from grpokit.model.padding import pad
from grpokit.model.places import Model
from grpokit.records import Padded
from grpokit_loss import Head, head_of, token_logprobs
from grpokit_models import (
    Images,
    Patches,
    Reference,
    UnsupportedError,
    experts_modules,
    probe_tokens,
    read_experts,
    rounding_of,
    run_probe,
    unwrap,
)

# Far past any soft-cap in use, so that a cap which the head's description lacks cannot hide in its linear range.
_LARGE_LOGIT = 200.0
_TF32_ROUNDING = torch.finfo(torch.float16).eps  # A GPU may substitute it for float32.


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
    rounding = max(rounding_of(model), _TF32_ROUNDING)
    for gain in (1.0, min(_LARGE_LOGIT / max(reach, 1e-6), 1e3)):
        with model.get_output_embeddings().register_forward_pre_hook(lambda _, args, gain=gain: (args[0] * gain,)):
            logits = completion_logits(model, inputs).float()
        expected = logits.log_softmax(-1).amin(-1)
        actual = token_logprobs(hidden * gain, head, logits.argmin(-1), backend=backend).logprobs
        error_size = float((actual - expected).abs().max())
        if not error_size <= 4 * rounding * float(logits.abs().max()) + 1e-4:
            raise UnsupportedError(f"its log-probs differ from the fused head's by {error_size:.2g}")
    return head


def proven_layer_kernels(model: Model, options: Mapping[str, object], images: Images | None = None) -> Patches:
    """Liger's layers, if the model's logits stay the same with them. Raises `UnsupportedError` with the reason.

    Liger patches a model's modules and the globals of its modeling file for good, which would break the same
    architecture on a CPU later in the process. So the patches are recorded, undone, and switched on when needed.
    """
    if find_spec("liger_kernel") is None or find_spec("triton") is None:
        raise UnsupportedError("liger-kernel and triton are not both installed")
    from liger_kernel.transformers import _apply_liger_kernel_to_instance, monkey_patch

    inner = unwrap(model)
    if inner.config.model_type not in monkey_patch.MODEL_TYPE_TO_APPLY_LIGER_FN:
        raise UnsupportedError(f"Liger has none for {inner.config.model_type!r} models")
    # Liger's losses would replace the model's forward, and the head is ours.
    options = {**options, "cross_entropy": False, "fused_linear_cross_entropy": False}
    if any(map(read_experts, experts_modules(model))):  # Liger's experts wait for the host, which no graph allows.
        options.setdefault("swiglu", False)
    logits = partial(completion_logits, model, _sample_inputs(model, images))
    patches = Patches()

    def compare() -> str | None:
        nonlocal patches
        reference = Reference.measure(model, logits, median=True)
        patches = Patches.record(inner, partial(_apply_liger_kernel_to_instance, inner, **options))
        with patches.active(), _quiet("liger_kernel.backends.registry"):  # It lists the backends of other hardware.
            mismatch = reference.mismatch(logits())
        return mismatch and f"they change this model's logits by {mismatch}"

    if reason := run_probe(model, compare):
        raise UnsupportedError(reason)
    return patches


@contextmanager
def _quiet(name: str) -> Iterator[None]:
    logger = logging.getLogger(name)
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def _sample_inputs(model: Model, images: Images | None = None) -> Padded:
    rows = probe_tokens(model, 2, 12).tolist()
    if images:
        return pad([images.token_ids], rows[:1], images=((0, images),)).to(model.device)
    return pad([row[:4] for row in rows], [row[4:] for row in rows]).to(model.device)
