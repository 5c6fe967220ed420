"""Programmatic dependent launch: on Hopper and later, a kernel starts while the one before it is still running.

A decode step is hundreds of kernels of a few microseconds each, so the gaps between them add up. Such a kernel must
call `wait_for_inputs` before it writes anything, or reads what the kernel just before it writes.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl


@cache
def pdl_options(device: torch.device) -> dict[str, Any]:
    """The launch options of a kernel that calls `wait_for_inputs`."""
    if device.type == "cuda" and torch.version.hip is None and torch.cuda.get_device_capability(device) >= (9, 0):
        return {"PDL": True, "launch_pdl": True}
    return {"PDL": False}


@triton.jit
def wait_for_inputs(PDL: tl.constexpr):
    # Only the next kernel starts early. Those after it would take shared memory that this one's programs need.
    if PDL:
        # Not Triton's own `gdc_wait`: newer releases do not pipeline a loop that holds it.
        code: tl.constexpr = "griddepcontrol.wait; griddepcontrol.launch_dependents; mov.u32 $0, 0;"
        tl.inline_asm_elementwise(code, "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def let_next_start(PDL: tl.constexpr):
    """For a program that takes next to no resources."""
    if PDL:
        code: tl.constexpr = "griddepcontrol.launch_dependents; mov.u32 $0, 0;"
        tl.inline_asm_elementwise(code, "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def prefetch(pointer, count, stride, size):
    """Ask the L2 cache for `count` pieces of `size` bytes, `stride` bytes apart. All are multiples of 16 bytes.

    Each thread asks for one piece, so pieces beyond the number of threads are left out.
    """
    tl.inline_asm_elementwise(
        """{ .reg .pred mine; .reg .u32 thread; .reg .u64 piece;
        mov.u32 thread, %tid.x; setp.lt.s32 mine, thread, $2; mad.wide.u32 piece, thread, $3, $1;
        @mine cp.async.bulk.prefetch.L2.global [piece], $4; mov.u32 $0, 0; }""",
        "=r,l,r,r,r", [pointer.to(tl.int64), count, stride, size], tl.int32, is_pure=False, pack=1,
    )  # fmt: skip
