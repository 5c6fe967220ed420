"""Settings of torch's CUDA allocator that last as long as a run."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

# A limit is checked against the bytes asked for, and an expandable segment then maps whole pages of 20 MiB.
OVERSHOOT = 40 * 2**20
_USERS_SETTINGS = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF")


@contextmanager
def held_to(limit: float, device: torch.device) -> Iterator[None]:
    """Allow this many bytes, idle blocks included."""
    before = torch.cuda.get_per_process_memory_fraction(device)
    _, total = torch.cuda.mem_get_info(device)
    torch.cuda.set_per_process_memory_fraction(min(before, limit / total), device)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(before, device)


@contextmanager
def expandable_segments() -> Iterator[None]:
    """Let the allocator join the gaps between live tensors, unless the user has configured it.

    Otherwise each pass that is larger than all before needs new blocks, until the card is full of idle ones. Gradients
    also pin the segments that they were cut from, so that no smaller plan frees a block for the head.
    """
    configure = getattr(torch._C, "_accelerator_setAllocatorSettings", None)
    if configure is None or any(map(os.environ.get, _USERS_SETTINGS)):
        yield
        return
    torch.cuda.empty_cache()
    configure("expandable_segments:True")
    try:
        yield
    finally:
        configure("expandable_segments:False")
