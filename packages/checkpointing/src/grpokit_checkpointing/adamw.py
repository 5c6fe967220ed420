"""Step torch's fused AdamW and the master weights together, which halves the bytes that a step moves."""

import math
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from grpokit_checkpointing.remainders import MASTER, REMAINDER, remainder_of
from grpokit_models import reason_against_triton

_BLOCK = 2048


def step_in_one_pass(optimizer: Optimizer, weights: list[Tensor], compact: bool) -> set[Tensor]:
    """Step those of the weights that the kernel serves, and return them."""
    offered, stepped = set(weights), set()
    for group in _usual_groups(optimizer):
        plain = [weight for weight in group["params"] if weight in offered and _is_plain(weight)]
        operands = [_operands(weight, optimizer.state[weight], compact) for weight in plain]
        if served := [tensors for tensors in operands if all(map(_is_plain, tensors)) and _fit(tensors)]:
            _launch(served, group)
            stepped |= {weight for weight, *_ in served}
    return stepped


def compact_masters(optimizer: Optimizer) -> None:
    """Replace each master that the kernel will step by its remainder."""
    for group in _usual_groups(optimizer):
        for weight in group["params"]:
            state = optimizer.state.get(weight, {})
            if weight.dtype == torch.bfloat16 and _is_plain(weight) and MASTER in state:
                state[REMAINDER] = remainder_of(state.pop(MASTER))


def _usual_groups(optimizer: Optimizer) -> list[dict[str, Any]]:
    scaled = any(getattr(optimizer, name, None) is not None for name in ("grad_scale", "found_inf"))
    if type(optimizer) is not torch.optim.AdamW or scaled:
        return []
    return list(filter(_is_usual, optimizer.param_groups))


def _is_usual(group: dict[str, Any]) -> bool:
    numbers = all(isinstance(value, int | float) for value in (group["lr"], *group["betas"]))
    unusual = any(group.get(name) for name in ("amsgrad", "maximize", "capturable", "differentiable"))
    return bool(group.get("fused")) and numbers and not unusual and min(group["betas"]) > 0


def _operands(weight: Tensor, state: dict[str, Any], compact: bool) -> list[Any]:
    if not state:  # The entries that AdamW itself would make, so that either can take any step.
        zeros = torch.zeros_like(weight, dtype=torch.float32)
        if compact and weight.dtype == torch.bfloat16:
            master = {REMAINDER: torch.zeros_like(weight, dtype=torch.int16)}
        else:
            master = {MASTER: weight.detach().float()}
        state.update(step=zeros.new_zeros(()), exp_avg=zeros, exp_avg_sq=zeros.clone(), **master)
    is_remainder = REMAINDER in state and weight.dtype == torch.bfloat16
    names = REMAINDER if is_remainder else MASTER, "exp_avg", "exp_avg_sq", "step"
    return [weight, weight.grad, *map(state.get, names)]


def _fit(tensors: list[Any]) -> bool:
    """State outlives a resized weight, and torch loads it unchecked. The kernel would run past its end."""
    return all(tensor.shape == tensors[0].shape for tensor in tensors[1:-1])


def _is_plain(tensor: Any) -> bool:
    dense = type(tensor) in (Tensor, torch.nn.Parameter) and not tensor.is_sparse and tensor.is_contiguous()
    return dense and _has_triton(tensor.device)


@cache
def _has_triton(device: torch.device) -> bool:
    # Older releases of torch bring a Triton that lacks some of the kernel's operations.
    return torch.__version__ >= "2.11" and reason_against_triton(device) is None


def _launch(served: list[list[Any]], group: dict[str, Any]) -> None:
    from grpokit_checkpointing.adamw_kernel import adamw

    rate, (beta1, beta2) = float(group["lr"]), group["betas"]
    numbers = rate, rate * group["weight_decay"], 1 - beta1, 1 - beta2, math.log(beta1), math.log(beta2)
    torch._foreach_add_([tensors[-1] for tensors in served], 1)
    for tensors in served:
        count = tensors[0].numel()
        with torch.cuda.device_of(tensors[0]):
            adamw[(-(-count // _BLOCK),)](
                *tensors, count, *numbers, float(group["eps"]), BLOCK=_BLOCK, num_warps=8, enable_fp_fusion=True
            )
        torch.autograd.graph.increment_version(tensors[0])
