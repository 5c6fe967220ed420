"""What the probe asks of the grouped experts: the model's own logits, and the gradients of their torch twin."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn

from grpokit_models import (
    ExpertWeights,
    Lora,
    Reference,
    Stacked,
    map_tensors,
    mix_experts,
    probe_tokens,
    rounding_of,
    run_probe,
)
from grpokit_packing.experts.function import grouped_experts

_TOKENS = 24
_EXPERTS = 4
_MOST_WIDTH = 256
_MARGIN = 4  # steps of rounding. A gradient passes through about six roundings, of a quarter of a step each.
_TF32_ROUNDING = torch.finfo(torch.float16).eps  # A GPU may substitute it for float32.


def probe_experts(
    model: nn.Module, change: Callable[[], AbstractContextManager[None]], weights: ExpertWeights
) -> str | None:
    """Return what went wrong, or None. `weights` are those of any one layer."""
    tokens = probe_tokens(model, 2, _TOKENS // 2)

    def logits() -> Tensor:
        output = model(input_ids=tokens, use_cache=False, return_dict=True)
        return output.logits if "logits" in output else output.last_hidden_state

    def check() -> str | None:
        reference = Reference.measure(model, logits, median=True)
        with change():
            if mismatch := reference.mismatch(logits()):
                return f"they move the logits by {mismatch}"
        error = _gradient_error(weights)
        tolerance = _MARGIN * max(rounding_of(model), _TF32_ROUNDING)
        return None if error <= tolerance else f"their gradient is off by {error:.2g} of its size"

    return run_probe(model, check)


def _gradient_error(like: ExpertWeights) -> float:
    """The worst of any tensor, on a few random experts. Real ones would take gigabytes, and a new adapter is zero."""
    generator = torch.Generator().manual_seed(0)
    model_weight = like.down.weight
    width, inner = (min(size, _MOST_WIDTH) for size in model_weight.shape[1:])

    def random(*shape: int) -> Tensor:
        return (torch.randn(shape, generator=generator, device="cpu") * shape[-1] ** -0.5).to(model_weight)

    def stacked(own: Stacked, outputs: int, inputs: int) -> Stacked:
        weight = random(_EXPERTS, outputs, inputs)
        bias = None if own.bias is None else random(_EXPERTS, outputs)
        lora = own.lora and Lora(random(_EXPERTS, 8, inputs), random(_EXPERTS, outputs, 8), 0.5)
        return Stacked(weight if own.weight.is_contiguous() else weight.mT.contiguous().mT, bias, lora)

    weights = ExpertWeights(stacked(like.gate_up, 2 * inner, width), stacked(like.down, width, inner), like.gate)
    x, shares, grad = random(_TOKENS, width) * width**0.5, random(_TOKENS, 2), random(_TOKENS, width)
    routes = random(_TOKENS, _EXPERTS - 1).topk(2).indices  # The last expert has no token.

    def gradients(mix: Callable[..., Tensor], dtype: torch.dtype) -> tuple[Tensor, ...]:
        leaves: list[Tensor] = []

        def leaf(tensor: Tensor) -> Tensor:
            leaves.append(tensor.detach().to(dtype).requires_grad_())
            return leaves[-1]

        with torch.enable_grad():
            out = mix(leaf(x), routes, leaf(shares), map_tensors(weights, leaf))
        return torch.autograd.grad(out, leaves, grad.to(dtype))

    found = gradients(grouped_experts, model_weight.dtype)
    with torch.autocast(x.device.type, enabled=False):
        exact = gradients(mix_experts, torch.float32)
    errors = [(ours - theirs).norm() / theirs.norm() for ours, theirs in zip(found, exact, strict=True)]
    return float(torch.stack(errors).max())
