"""Step torch's fused AdamW and the master weights together, which halves the bytes that a step moves."""

import math
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from grpokit_models import reason_against_triton

_BLOCK = 2048


def step_in_one_pass(optimizer: Optimizer, weights: list[Tensor], master_key: str) -> set[Tensor]:
    """Step those of the weights that the kernel serves, and return them."""
    scaled = any(getattr(optimizer, name, None) is not None for name in ("grad_scale", "found_inf"))
    if type(optimizer) is not torch.optim.AdamW or scaled:
        return set()
    offered, stepped = set(weights), set()
    for group in filter(_is_usual, optimizer.param_groups):
        plain = [weight for weight in group["params"] if weight in offered and _is_plain(weight)]
        operands = [_operands(weight, optimizer.state[weight], master_key) for weight in plain]
        if served := [tensors for tensors in operands if all(map(_is_plain, tensors)) and _fit(tensors)]:
            _launch(served, group)
            stepped |= {weight for weight, *_ in served}
    return stepped


def _is_usual(group: dict[str, Any]) -> bool:
    numbers = all(isinstance(value, int | float) for value in (group["lr"], *group["betas"]))
    unusual = any(group.get(name) for name in ("amsgrad", "maximize", "capturable", "differentiable"))
    return bool(group.get("fused")) and numbers and not unusual and min(group["betas"]) > 0


def _operands(weight: Tensor, state: dict[str, Any], master_key: str) -> list[Any]:
    if not state:  # The entries that AdamW itself would make, so that either can take any step.
        master = weight.detach().float()
        state.update(step=master.new_zeros(()), exp_avg=torch.zeros_like(master), exp_avg_sq=torch.zeros_like(master))
        state[master_key] = master
    return [weight, weight.grad, *(state.get(name) for name in (master_key, "exp_avg", "exp_avg_sq", "step"))]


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
