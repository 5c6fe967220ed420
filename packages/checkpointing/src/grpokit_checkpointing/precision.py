"""Autocast without its cache of weight casts."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def autocast(device: torch.device | str, dtype: torch.dtype | None) -> Iterator[None]:
    """`torch.autocast` that casts weights afresh at each use. None or float32 turns autocast off, a caller's too.

    A cached cast outlives an optimizer step. On old torch, one made under `no_grad` is also reused with gradients
    on, which cuts the weight out of the graph.
    """
    device_type = torch.device(device).type
    if dtype not in (None, torch.float32, torch.float16, torch.bfloat16):
        raise ValueError(f"dtype={dtype!r} cannot be autocast to: pass torch.bfloat16, torch.float16, or None for off.")
    if device_type == "cpu" and dtype is torch.float16 and _torch_release() < (2, 2):
        raise ValueError(f"torch {torch.__version__} has no float16 autocast on a CPU: use torch.bfloat16 or upgrade.")
    enabled = dtype in (torch.float16, torch.bfloat16)
    # torch empties the cache only when the outermost block ends. A caller's block around this one, or a cached block
    # inside it (accelerate wraps `forward` in one), would otherwise keep old casts alive.
    torch.clear_autocast_cache()
    try:
        with torch.autocast(device_type, dtype=dtype if enabled else None, enabled=enabled, cache_enabled=False):
            yield
    finally:
        torch.clear_autocast_cache()


def _torch_release() -> tuple[int, ...]:
    return tuple(int(part) for part in torch.__version__.split(".")[:2])
