"""A gated MLP as one operation with a hand-written gradient."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from grpokit_models import Linear, MLPWeights
from grpokit_packing.layers import adapted_mlp, mlp
from grpokit_packing.layers.adapters import Joined, joined_of, tensors_of_joined
from grpokit_packing.layers.linear import constants_of, linears_of, project, tensors_of, total_of


def gated_mlp(x: Tensor, weights: MLPWeights, accumulate: bool) -> Tensor:
    assert weights.down
    linears = [weights.gate, weights.up, weights.down]
    placeholder, gated, *adapters = _GatedMLP.apply(linears, weights.activation, accumulate, x, *tensors_of(linears))
    return _LastMatmul.apply(placeholder, gated, weights.down, joined_of(adapters))


class _GatedMLP(torch.autograd.Function):
    """The forward pass leaves the last matmul to `_LastMatmul`. The backward pass includes it."""

    @staticmethod
    def forward(
        ctx: Any, linears: list[Linear], activation: str, accumulate: bool, x: Tensor, *tensors: Any
    ) -> tuple[Tensor | None, ...]:
        ctx.is_adapted = adapted_mlp.serves(linears, x.dtype)
        gated, last_adapters, saved = (adapted_mlp if ctx.is_adapted else mlp).forward(x, linears, activation)
        ctx.save_for_backward(x, *tensors, *saved)
        ctx.activation, ctx.constants = activation, constants_of(linears)
        # Under a checkpoint, a saved weight comes back as an alias that has no `grad`.
        ctx.accumulating = [linear.weight for linear in linears] if accumulate else []
        ctx.mark_non_differentiable(gated, *(last_adapters or ()))
        ctx.set_materialize_grads(False)
        return x.new_empty_strided(x.shape, (0, 0)), gated, *tensors_of_joined(last_adapters)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        x, *others = ctx.saved_tensors
        linears, saved = linears_of(others, ctx.constants), others[12:]
        if ctx.is_adapted:
            grad_x, gradients = adapted_mlp.backward(grad.contiguous(), x, linears, ctx.activation, saved)
        else:
            totals = [total_of(weight, x.dtype) for weight in ctx.accumulating] or [None] * 3
            grad_x, gradients = mlp.backward(grad.contiguous(), x, linears, ctx.activation, saved, totals)
        return None, None, None, grad_x, *gradients


class _LastMatmul(torch.autograd.Function):
    """It saves nothing, so a checkpoint's second run stops short of it. The placeholder carries its gradient."""

    @staticmethod
    def forward(ctx: Any, placeholder: Tensor, gated: Tensor, down: Linear, adapters: Joined | None) -> Tensor:
        return project(gated, [down], adapters)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, None, None, None
