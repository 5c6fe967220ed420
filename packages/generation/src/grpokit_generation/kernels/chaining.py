"""Programmatic dependent launch: on Hopper and later, a kernel starts while the one before it is still running.

A decode step is hundreds of kernels of a few microseconds each, so the gaps between them add up. A chained kernel must
call `wait_for_inputs` before it reads or writes anything that another kernel touches.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@cache
def chaining(device: torch.device) -> dict[str, Any]:
    """The launch options of a chained kernel."""
    if device.type == "cuda" and torch.version.hip is None and torch.cuda.get_device_capability(device) >= (9, 0):
        return {"CHAINED": True, "launch_pdl": True}
    return {"CHAINED": False}


@triton.jit
def wait_for_inputs(CHAINED: tl.constexpr):
    # Only the next kernel starts early. Those after it would take shared memory that this one's programs need.
    if CHAINED:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def prefetch(pointers, size):
    """Ask for `size` bytes at each pointer to be brought into the L2 cache. Both must be multiples of 16."""
    tl.inline_asm_elementwise(
        "cp.async.bulk.prefetch.L2.global [$1], $2; // $0", "=r,l,r", [pointers, size], tl.int32, is_pure=False, pack=1
    )
