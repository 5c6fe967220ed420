"""The type that autocast gives a matmul, for code that stands in for one."""

import torch


def compute_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """For operands of `dtype`. Autocast leaves float64 alone."""
    if dtype != torch.float64 and torch.is_autocast_enabled(device.type):
        return torch.get_autocast_dtype(device.type)
    return dtype
